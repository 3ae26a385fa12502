"""Training rows by the torch optimizer that holds their anchor, through torch's step hooks.

The rows step just before the optimizer reads the other gradients. That uses their gradient up, so
it finds none on the anchor. The gradient of rows that a SparseOptimizer steps is hidden instead.
"""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from sparsetable import optim
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._bridge import uncompiled
from sparsetable.torch._pending import State
from sparsetable.torch._replicas import catch_up
from sparsetable.torch._rules import OWN_RULE, as_dense_adam, kind_of, lazy_rule
from sparsetable.torch._step import Update, has_step, take_step
from sparsetable.torch._training import CLOCK, RuleSource

_Group = dict[str, Any]
# The anchors that a SparseOptimizer took out of its dense optimizer's groups.
TAKEN = WeakKeyDictionary[Optimizer, list[Anchor]]()
_HIDING: set[int] = set()  # the optimizers that gradients are hidden from, by id


class OwnsTables:
    """SparseOptimizer's base class. The hooks here recognise it by this, and leave it alone."""


def install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _held(optimizer: Optimizer) -> list[tuple[Anchor, _Group]]:
    if isinstance(optimizer, OwnsTables):
        return []
    groups = optimizer.param_groups
    return [(p, group) for group in groups for p in group["params"] if type(p) is Anchor]


@uncompiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    CLOCK.steps += 1
    for anchor in TAKEN.get(optimizer, ()):
        _count_skip(anchor, optimizer)
    if not _held(optimizer):
        return None

    def wrapped(value: Any) -> Any:
        return partial(_run_closure, optimizer, value) if callable(value) else value

    if any(map(callable, (*args[1:], *kwargs.values()))):
        return (args[0], *map(wrapped, args[1:])), {name: wrapped(v) for name, v in kwargs.items()}
    if kind_of(optimizer) is None:
        return _follow(optimizer)
    # A closure runs after the optimizer's own hooks, which may clip gradients or set the rate.
    return args[:1], {"closure": wrapped(lambda: None)}


@uncompiled
def _run_closure(optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    if _HIDING:  # LBFGS runs it many times, and a step that failed may be tried again
        _unhide(optimizer, State.OPEN)
    loss = closure()
    _follow(optimizer)
    return loss


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _HIDING:
        _unhide(optimizer, State.OPEN if _is_skipped(optimizer) else State.DUE)


@uncompiled
def _unhide(optimizer: Optimizer, state: State) -> None:
    _HIDING.discard(id(optimizer))
    for anchor, _ in _held(optimizer):
        if anchor.pending is not None and anchor.pending.state is State.HIDDEN:
            anchor.pending.state = state


def _is_skipped(optimizer: Optimizer) -> bool:
    """GradScaler leaves it to a fused optimizer to unscale, and to skip a step that overflowed."""
    return bool(getattr(optimizer, "found_inf", False))


def _count_skip(anchor: Anchor, optimizer: Optimizer) -> None:
    """Raise if `optimizer` keeps stepping while the rows' SparseOptimizer does not."""
    if anchor.pending is None or anchor.training.owner is None or _is_skipped(optimizer):
        return
    anchor.training.skipped += 1
    if anchor.training.skipped > 2:
        raise RuntimeError(
            f"{type(optimizer).__name__}.step() does not train the rows of {anchor.table!r}, "
            "which belong to a SparseOptimizer. Step that one too, or delete it."
        )


def _follow(optimizer: Optimizer) -> None:
    """Step the rows that are this optimizer's to train, and hide the gradients of the rest."""
    held, own = _held(optimizer), []
    for anchor, group in held:
        training = anchor.training
        if optimizer not in training.holders:
            training.holders.add(optimizer)
            if training.owner is not None and training.source is not RuleSource.LAYER:
                gc.collect()  # a SparseOptimizer that was dropped may linger in a cycle
        if training.owner is not None:
            _count_skip(anchor, optimizer)
        elif anchor.requires_grad or anchor.pending is not None:
            anchor.lineage = None
            training.note_step()
            own.append((anchor, group))
    if own and not _is_skipped(optimizer):
        _step(optimizer, own)
    for anchor, _ in held:
        anchor.hide_gradient()
        if anchor.pending is not None:
            _HIDING.add(id(optimizer))


def _step(optimizer: Optimizer, own: list[tuple[Anchor, _Group]]) -> None:
    ranks = catch_up([anchor for anchor, _ in own])
    # Every rule is checked before any table takes one on, so that an error changes none.
    due = [(anchor, group) for anchor, group in own if has_step(anchor)]
    groups = {id(group): group for _, group in due}
    by_group = {number: lazy_rule(optimizer, group) for number, group in groups.items()}
    rules = [(anchor, group, by_group[id(group)]) for anchor, group in due]
    for anchor, _, rule in rules:
        _check_rule(optimizer, anchor, rule)
    counts = {id(anchor): _step_count(optimizer, anchor, group) for anchor, group in own}
    updates: dict[int, Update] = {}
    for anchor, group, rule in rules:
        if id(anchor.table) not in updates:
            _adopt(optimizer, anchor, group, rule, counts[id(anchor)])
            if isinstance(rule, optim.Adam) and kind_of(optimizer) is torch.optim.Adam:
                rule = as_dense_adam(rule, int(counts[id(anchor)]) + 1)
            updates[id(anchor.table)] = Update(None, [], rule)
        updates[id(anchor.table)].anchors.append(anchor)
        scale = getattr(optimizer, "grad_scale", None)  # which a fused one is to divide by
        if scale is not None and (grad := anchor.grad) is not None:
            grad.div_(scale.to(grad.device))
    take_step(list(updates.values()), ranks)
    for anchor, _, _ in rules:
        if (count := counts[id(anchor)]) is not None:
            count.add_(1)


def _step_count(optimizer: Optimizer, anchor: Anchor, group: _Group) -> Any:
    """How often this optimizer has stepped the rows. It is kept in its state, to be saved with it.

    Plain SGD has no state, and torch.distributed.checkpoint wants some for all parameters or none.
    """
    kind = kind_of(optimizer)
    if kind is None or (kind is torch.optim.SGD and not group["momentum"]):
        return None
    state = optimizer.state[anchor]
    if "step" not in state:
        state["step"] = torch.zeros((), device="cpu")
    return state["step"]


def _check_rule(optimizer: Optimizer, anchor: Anchor, rule: optim.Optimizer) -> None:
    training, table, name = anchor.training, anchor.table, type(optimizer).__name__
    present = table._backend.config.optimizer
    if training.source is RuleSource.LAYER and present is not None:
        raise RuntimeError(
            f"{name}.step() does not train the rows of {table!r}, whose layer was given its own "
            "optimizer=. Leave that out, or step SparseOptimizer(model, dense=optimizer) instead."
        )
    if training.source is RuleSource.TABLE and present and type(present) is not type(rule):
        raise RuntimeError(
            f"{name} cannot train {table!r}, which has the state of another kind of optimizer. "
            "Set table.optimizer = None to start afresh, or step a SparseOptimizer instead."
        )
    if ref(optimizer) in training.followed[:-1]:
        raise RuntimeError(
            f"{table!r} is stepped by two optimizers in turn, but a row has the state of only one. "
            f"Leave the layer's parameter out of one of them; or {OWN_RULE}."
        )


def _adopt(
    optimizer: Optimizer, anchor: Anchor, group: _Group, rule: optim.Optimizer, count: Any
) -> None:
    """Give the table the state that `rule` needs. As in torch, a new optimizer resets the state."""
    backend, training = anchor.table._backend, anchor.training
    present = backend.config.optimizer
    follows_torch = training.source is not RuleSource.TABLE
    if present is not None and count is not None and not count:
        if follows_torch and not backend.is_shared:
            present = anchor.table.optimizer = None
        elif rule.keeps_state_of(present):
            counters = backend.snapshot().counters
            count.fill_(counters.step - counters.optimizer_from)
    if not rule.keeps_state_of(present):
        # The table keeps the rate as it was given, and not as a scheduler has left it.
        anchor.table.optimizer = replace(rule, lr=float(group.get("initial_lr", rule.lr)))
    if follows_torch:
        training.source = RuleSource.TORCH
    if (count is not None or training.followed) and training.followed[-1:] != [ref(optimizer)]:
        training.followed.append(ref(optimizer))
