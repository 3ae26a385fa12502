"""Other optimizers get anchors with model.parameters(). These hooks make them skip the anchors."""

import warnings
from collections.abc import Callable
from typing import Any

from torch._C._autograd import _profiler_enabled
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from sparsetable.torch._anchor import CLOCK, Anchor


def install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(lambda optimizer, *_: _hide(_anchors(optimizer), False))


def is_observed(optimizer: Optimizer) -> bool:
    """Whether a profiler, or any hook but those two, wants to see this optimizer's step."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks) > 2
        or _profiler_enabled()
    )


def _anchors(optimizer: Optimizer) -> list[Anchor]:
    if getattr(optimizer, "_steps_tables", False):
        return []
    return [p for group in optimizer.param_groups for p in group["params"] if type(p) is Anchor]


def _hide(anchors: list[Anchor], hidden: bool) -> None:
    for anchor in anchors:
        anchor.is_hidden = hidden


def _skip(anchors: list[Anchor], optimizer: Optimizer) -> None:
    _hide(anchors, True)
    if getattr(optimizer, "found_inf", False):  # GradScaler leaves it to a fused one to skip
        return
    for anchor in anchors:
        if anchor.pending is None:
            continue
        if not anchor.is_unstepped:
            anchor.pending.is_due = True
        else:
            anchor.patience = 0  # one warning will do
            warnings.warn(
                f"{type(optimizer).__name__}.step() does not train the rows of a sparsetable "
                "module. Step SparseOptimizer(model, dense=optimizer) in its place, or freeze the "
                "module with requires_grad_(False).",
                stacklevel=4,
            )
        anchor.is_unstepped = True


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if not is_compiling():  # a number that changes would have each step compiled anew
        CLOCK.steps += 1
    if not (anchors := _anchors(optimizer)):
        return None
    if not any(map(callable, (*args[1:], *kwargs.values()))):
        return _skip(anchors, optimizer)

    def wrapped(closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            _hide(anchors, False)  # the closure clears and clips gradients
            loss = closure()
            _skip(anchors, optimizer)
            return loss

        return run if callable(closure) else closure

    return (args[0], *map(wrapped, args[1:])), {name: wrapped(v) for name, v in kwargs.items()}
