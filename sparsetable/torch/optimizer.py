"""SparseOptimizer: one torch optimizer for a model's tables and, if given, its dense parameters."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain, count
from types import SimpleNamespace
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from sparsetable._checks import instance_of
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._bridge import uncompiled
from sparsetable.torch._following import TAKEN, OwnsTables
from sparsetable.torch._group import TableGroup
from sparsetable.torch._private import is_observed
from sparsetable.torch._replicas import Replicas, catch_up, replicas_of
from sparsetable.torch._step import has_step, take_step
from sparsetable.torch._training import CLOCK, RuleSource
from sparsetable.torch.modules import TableModule

_Group = dict[str, Any]


class SparseOptimizer(Optimizer, OwnsTables):
    """Steps each table in `model` by that table's own optimizer, together with `dense`.

    `param_groups` has the groups of `dense`, one for each table, and then any that were added, so
    a scheduler drives all.

    Args:
        model: a module that is or holds an Embedding or EmbeddingBag.
        dense: the optimizer of the other parameters. It may have been given all of the model's:
            those of the tables are then taken out of it, but for tables that have no optimizer.
    """

    def __init__(self, model: nn.Module, *, dense: Optimizer | None = None) -> None:
        instance_of("model", model, nn.Module)
        if dense is not None and isinstance(instance_of("dense", dense, Optimizer), LBFGS):
            raise TypeError("dense cannot be LBFGS, which moves many times in one step")
        groups = _table_groups(model, dense)
        # Cyclic schedulers look here for the name of the momentum, and set it in every group.
        defaults = dict(dense.defaults if dense else groups[0].settings)
        for name in "params", "kind", "table_lr":
            defaults.pop(name, None)
        for group in groups:
            for name in defaults.keys() & {"betas", "momentum"}:
                group.settings.setdefault(name, defaults[name])
        self._start(defaults, dense, groups)  # Optimizer.__init__ would own the groups
        wrappers = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
        self._ranks = [replicas_of(wrapper) for wrapper in wrappers]
        for replicas in self._ranks:
            replicas.broadcast()  # rank 0 may have filled a table since the model was wrapped

    def _start(
        self, defaults: _Group, dense: Optimizer | None, groups: list[TableGroup], **rest: Any
    ) -> None:
        self.dense, self._groups, self._ranks = dense, groups, list[Replicas]()
        self._anchors = [anchor for group in groups for anchor in group.anchors]
        dense_groups = dense.param_groups if dense else []
        for group in dense_groups:
            self._check_group(group, len(dense_groups) > 1)
        self._taken = [self._take_anchors(group) for group in dense_groups]
        self._tables_at = len(dense_groups)
        super().__setstate__({"defaults": defaults, **rest})
        for anchor in self._anchors:
            anchor.lineage = None
            anchor.training.claim(self)
        if dense is not None:
            TAKEN[dense] = self._anchors
            vars(dense)["zero_grad"] = partial(_zero_with_rows, ref(dense))

    def _check_group(self, group: _Group, is_one_of_many: bool) -> None:
        """A rate that was plainly meant for a table must not be ignored."""
        assert self.dense is not None
        rate = group.get("initial_lr", group.get("lr"))
        if rate != 0 and not (is_one_of_many and rate != self.dense.defaults.get("lr")):
            return
        ours = {id(anchor): table for table in self._groups for anchor in table.anchors}
        tables = [ours.get(id(parameter)) for parameter in group["params"]]
        for table in tables if all(tables) else ():
            if table and table.settings["kind"] and table.settings["table_lr"] != rate:
                raise ValueError(
                    f"a group of the dense optimizer gives {table.name} lr={rate}, but that has "
                    "its own optimizer. Set the rate there, freeze the module with "
                    "requires_grad_(False), or make it without optimizer=."
                )

    def _take_anchors(self, group: _Group) -> list[int]:
        """Take our anchors out of a dense group. Returns the positions that they had."""
        assert self.dense is not None
        ours = set(map(id, self._anchors))
        positions = [at for at, parameter in enumerate(group["params"]) if id(parameter) in ours]
        for at in positions:
            self.dense.state.pop(group["params"][at], None)
        group.update(_without(group, positions))
        return positions

    @property
    @uncompiled
    def param_groups(self) -> list[_Group]:
        """Those that `dense` began with, one for each table, and those that were added."""
        for group in self._groups:
            group.agree()  # schedulers come here before they read a rate, and after they set one
        dense = self.dense.param_groups if self.dense else []
        tables = [group.settings for group in self._groups]
        return dense[: self._tables_at] + tables + dense[self._tables_at :]

    @param_groups.setter
    def param_groups(self, groups: list[_Group]) -> None:
        dense = self._take_table_groups(groups)
        if self.dense is not None:
            self.dense.param_groups = dense

    def _take_table_groups(self, groups: list[_Group]) -> list[_Group]:
        """Give the tables their groups' settings. Returns the other groups."""
        tables = [group for group in groups if "table_lr" in group]
        for group, settings in zip(self._groups, tables, strict=True):
            group.load_state(settings)
        self._tables_at = next((at for at, each in enumerate(groups) if "table_lr" in each), 0)
        return [group for group in groups if "table_lr" not in group]

    @property
    def state(self) -> Any:  # type: ignore[override]
        """That of `dense`. The rows' state is in their tables."""
        return self.dense.state if self.dense else defaultdict(dict)

    def add_param_group(self, param_group: _Group) -> None:
        """Give `dense` more parameters, in a group that goes last."""
        if self.dense is None:
            raise TypeError("only a dense optimizer can take parameters; pass one as dense=")
        self.dense.add_param_group(param_group)
        group = self.dense.param_groups.pop()
        self._check_group(group, True)
        self._taken.append(self._take_anchors(group))
        self.dense.param_groups.append(group)

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the rows' gradients, and clear the dense ones."""
        for anchor in self._anchors:
            anchor.pending = None
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    def _catch_up(self) -> list[Replicas]:
        for replicas in self._ranks:  # with the wrapper itself, every step is one of all ranks
            replicas.is_training = True
        return catch_up(self._anchors)

    @uncompiled
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> Tensor:
        """Clip by one norm over the dense gradients and the rows', and return that norm."""
        self._catch_up()
        groups = self.dense.param_groups if self.dense else []
        parameters = chain(*(group["params"] for group in groups), self._anchors)
        # As plain tensors, which torch takes together and without calling back into Python.
        grads = [g.as_subclass(Tensor) for p in parameters if (g := p.grad) is not None]
        holders = [SimpleNamespace(grad=grad) for grad in grads]
        return nn.utils.clip_grad_norm_(holders, max_norm, norm_type, error_if_nonfinite)  # type: ignore[arg-type]

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every table once, and the dense parameters.

        If a table refuses its gradient, with FloatingPointError, nothing has moved. If the step of
        `dense` raises, no table with an optimizer of its own has.
        """
        return self._observed_step(closure) if is_observed(self) else self._step(closure)

    vars(step)["hooked"] = True  # which tells torch not to wrap it

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        CLOCK.steps += 1
        ranks, updates = self._catch_up(), []
        for group in self._groups:
            update, is_due = group.update(), False
            for anchor in group.anchors:
                anchor.training.claim(self)
                is_due = is_due or has_step(anchor)
            if is_due:
                updates.append(update)
        take_step(updates, ranks, None if self.dense is None else self.dense.step)
        return loss

    _observed_step = Optimizer.profile_hook_step(_step)

    def state_dict(self) -> dict[str, Any]:
        """That of `dense`, with each table's group. The rows' state is in the model's."""
        with self.register_state_dict_post_hook(self._with_dense, prepend=True):
            return super().state_dict()

    def _with_dense(self, _: Optimizer, own: dict[str, Any]) -> dict[str, Any]:
        """`dense` knows best how to save its state; its parameters are then numbered as ours."""
        if self.dense is None:
            return own
        dense, numbers = self.dense.state_dict(), dict[int, int]()
        theirs, groups = iter(dense["param_groups"]), []
        for group in own["param_groups"]:
            saved = group if "table_lr" in group else next(theirs)
            groups.append({**saved, "params": group["params"]})
            if saved is not group:
                numbers.update(zip(saved["params"], group["params"], strict=True))
        state = {numbers.get(key, key): value for key, value in dense["state"].items()}
        # torch.distributed.checkpoint wants a state for every parameter, or for none.
        tables = [group["params"] for group in groups if state and "table_lr" in group]
        state |= {number: {} for number in chain(*tables)}
        return {**dense, "state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take what `state_dict` gave. If it is for another model, nothing changes."""
        with self.register_load_state_dict_pre_hook(self._load):
            super().load_state_dict(state_dict)

    def _load(self, _: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        """The last hook before loading, which leaves torch nothing to load."""
        state = self._upgraded(state) if "tables" in state else state
        tables = [group for group in state["param_groups"] if "table_lr" in group]
        dense = [group for group in state["param_groups"] if "table_lr" not in group]
        own_dense = len(self.param_groups) - len(self._groups)
        if len(tables) != len(self._groups) or bool(dense) != bool(own_dense):
            raise ValueError(
                f"the state is for {len(tables)} tables and {len(dense)} dense groups, but this "
                f"optimizer has {len(self._groups)} and {own_dense}"
            )
        for group, settings in zip(self._groups, tables, strict=True):
            group.check_state(settings)
        if self.dense is not None:
            self.dense.load_state_dict(_renumbered(state, dense))
        self._take_table_groups(state["param_groups"])
        outline = [{"params": [0] * len(group["params"])} for group in self.param_groups]
        return {"state": {}, "param_groups": outline}

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        """Version 0.1 left the anchors in the dense groups, and had the tables' groups apart."""
        groups, own = list(state["param_groups"]), self.dense.param_groups if self.dense else []
        for at, (saved, group, taken) in enumerate(zip(groups, own, self._taken, strict=False)):
            if len(saved["params"]) == len(group["params"]) + len(taken):
                groups[at] = saved | _without(saved, taken)
        for saved, table in zip(state["tables"], self._groups, strict=False):
            groups.append({**saved, "params": [], "table_lr": table.settings["table_lr"]})
        groups += [{"table_lr": 0}] * (len(state["tables"]) - len(self._groups))
        rest = {name: value for name, value in state.items() if name != "tables"}
        known = {number for group in groups for number in group.get("params", ())}
        dense = {n: v for n, v in state["state"].items() if n in known or not isinstance(n, int)}
        return rest | {"state": dense, "param_groups": groups}

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks:
            raise TypeError("an optimizer of a distributed model cannot be copied; use state_dict")
        names = "defaults", "dense", "_groups", "_taken", "_tables_at"
        return {name: vars(self)[name] for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_groups" in state:  # and not what torch's load_state_dict ends with
            rest = {name: state[name] for name in ("_taken", "_tables_at") if name in state}
            self._start(state["defaults"], state["dense"], state["_groups"], **rest)


def _zero_with_rows(optimizer: ref[Any], *args: Any, **kwargs: Any) -> None:
    """A dense optimizer's zero_grad, which must still reach the anchors that it was given."""
    dense: Any = optimizer()
    for anchor in TAKEN[dense]:
        anchor.clear()
    type(dense).zero_grad(dense, *args, **kwargs)


def _without(group: _Group, positions: list[int]) -> _Group:
    """A group's lists of parameters, less some."""
    lists = {name: group[name] for name in ("params", "param_names") if name in group}
    return {
        name: [each for at, each in enumerate(values) if at not in positions]
        for name, values in lists.items()
    }


def _renumbered(state: dict[str, Any], groups: list[_Group]) -> dict[str, Any]:
    """The state_dict of an optimizer that has only `groups`."""
    numbers = dict(zip(chain(*(group["params"] for group in groups)), count(), strict=False))
    groups = [{**group, "params": [numbers[n] for n in group["params"]]} for group in groups]
    kept = {numbers.get(n, n): v for n, v in state["state"].items() if n in numbers or v != {}}
    return {**state, "state": kept, "param_groups": groups}


def _table_groups(model: nn.Module, dense: Optimizer | None) -> list[TableGroup]:
    """One for each table, but for those that learn with no optimizer of their own."""
    found: dict[int, tuple[str, list[TableModule]]] = {}
    for path, module in model.named_modules():
        if isinstance(module, TableModule):
            name = f"the module {path or type(model).__name__!r}"
            found.setdefault(id(module.table), (name, []))[1].append(module)
    if not found:
        raise ValueError("the model has no sparsetable.torch.Embedding or EmbeddingBag")
    held = {id(p) for group in (dense.param_groups if dense else []) for p in group["params"]}

    def follows(anchor: Anchor) -> bool:
        is_lent = anchor.training.source is RuleSource.TORCH and id(anchor) in held
        return anchor.requires_grad and (anchor.table.optimizer is None or is_lent)

    own = [each for each in found.values() if not any(follows(m.anchor) for m in each[1])]
    if not own and not any(id(m.anchor) in held for _, modules in found.values() for m in modules):
        raise ValueError(
            f"{next(iter(found.values()))[0]} has no optimizer; make it with one, such as "
            "optimizer=sparsetable.optim.Adagrad(lr=0.05), or let a torch optimizer train it"
        )
    return [TableGroup(name, modules) for name, modules in own]
