"""SparseOptimizer: one torch optimizer for a model's tables and, if given, its dense parameters."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from sparsetable._checks import instance_of
from sparsetable._store.base import Gradient
from sparsetable._store.signals import uninterrupted
from sparsetable.torch._anchor import CLOCK
from sparsetable.torch._bridge import uncompiled
from sparsetable.torch._foreign import install_hooks, is_observed
from sparsetable.torch._group import TableGroup
from sparsetable.torch._replicas import Replicas
from sparsetable.torch.modules import TableModule

install_hooks()


class SparseOptimizer(Optimizer):
    """Steps each table in `model` by that table's own optimizer, together with `dense`.

    `param_groups` has the groups of `dense` and then one for each table, so a scheduler drives all.

    Args:
        model: a module that is or holds an Embedding or EmbeddingBag. If it is wrapped in
            DistributedDataParallel, every rank gets rank 0's tables, and they stay equal.
        dense: the optimizer of the other parameters. It may have been given all of the model's.
    """

    _steps_tables = True

    def __init__(self, model: nn.Module, *, dense: Optimizer | None = None) -> None:
        instance_of("model", model, nn.Module)
        if dense is not None and isinstance(instance_of("dense", dense, Optimizer), LBFGS):
            raise TypeError("dense cannot be LBFGS, which moves many times in one step")
        self.dense, self._groups = dense, _table_groups(model)
        self._replicas = _replicas(model, self._groups)
        # Cyclic schedulers look here for the name of the momentum, and set it in every group.
        defaults = dict(dense.defaults if dense else self._groups[0].settings)
        defaults.pop("params", None)
        for group in self._groups:
            for name in defaults.keys() & {"betas", "momentum"}:
                group.settings.setdefault(name, defaults[name])
        self.__setstate__({"defaults": defaults})  # Optimizer.__init__ would own the groups

    @property
    @uncompiled
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """Those of `dense`, and then one for each table."""
        for group in self._groups:
            group.agree()  # schedulers come here before they read a rate, and after they set one
        return self._param_groups()

    def _param_groups(self) -> list[dict[str, Any]]:
        dense = self.dense.param_groups if self.dense else []
        return dense + [group.settings for group in self._groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        """That of `dense`. The rows' state is in their tables."""
        return self.dense.state if self.dense else defaultdict(dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Give `dense` more parameters."""
        if self.dense is None:
            raise TypeError("only a dense optimizer can take parameters; pass one as dense=")
        self.dense.add_param_group(param_group)

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the rows' gradients, and clear the dense ones."""
        for group in self._groups:
            group.anchor.pending = None
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)

    @uncompiled
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> Tensor:
        """Clip by one norm over the dense gradients and the rows', and return that norm."""
        if self._replicas is not None:
            self._replicas.catch_up()
        parameters = dict.fromkeys(p for group in self._param_groups() for p in group["params"])
        return nn.utils.clip_grad_norm_(list(parameters), max_norm, norm_type, error_if_nonfinite)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every table once, and the dense parameters.

        If a table refuses its gradient, with FloatingPointError, nothing has moved. If the step of
        `dense` raises, no row has.
        """
        # Torch's wrapper, for hooks and the profiler, costs as much as a small batch's update.
        return _observed_step(self, closure) if is_observed(self) else self._step(closure)

    vars(step)["hooked"] = True  # which tells torch not to wrap it

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        CLOCK.steps += 1
        replicas = self._replicas
        if replicas is not None:
            replicas.catch_up()
        steps = self._gradients()
        is_joint = self.dense is not None or replicas is not None or len(steps) > 1
        prepared = [group.prepare(gradient) if is_joint else None for group, gradient in steps]
        reports: list[Callable[[], object]] = []
        try:
            with uninterrupted():  # a checkpoint that is saved on Ctrl-C is then of one step
                if self.dense is not None:
                    self._step_dense(self.dense)  # first, since it cannot be checked beforehand
                if replicas is not None:
                    replicas.wait()
                for (group, gradient), step in zip(steps, prepared, strict=True):
                    if replicas is not None and not group.is_local:
                        gradient, step = replicas.share(group, gradient), None
                    if (outcome := group.apply(gradient, step)).evicted is not None:
                        reports.append(partial(group.table.report, outcome))
            if replicas is not None:
                replicas.wait()
        finally:
            if reports:
                with ExitStack() as stack:  # which runs them all, whatever one raises
                    for report in reversed(reports):
                        stack.callback(report)
        return loss

    def _step_dense(self, dense: Optimizer) -> None:
        """Out of its sight, the rows' gradients are as they were even if it fails."""
        held = [(group.anchor, group.anchor.pending) for group in self._groups]
        try:
            for anchor, _ in held:
                anchor.pending = None
            dense.step()
        finally:
            for anchor, pending in held:
                anchor.pending, anchor.is_hidden = pending, False

    def _gradients(self) -> list[tuple[TableGroup, Gradient]]:
        steps = []
        for group in self._groups:
            if self._replicas is None and group.anchor.is_replicated:
                raise RuntimeError(
                    f"{group.name} runs under DistributedDataParallel, and its replicas would "
                    "drift apart; give SparseOptimizer the wrapped model, not the one inside it"
                )
            group.claim()
            group.agree()
            if (pending := group.pending()) is not None:
                steps.append((group, pending.for_step()))
            elif group.is_awaited:
                steps.append((group, group.no_gradient()))
        return steps

    def state_dict(self) -> dict[str, Any]:
        """That of `dense`, and each table's settings. The rows' state is in the model's."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        dense = self.dense.state_dict() if self.dense else {"state": {}, "param_groups": []}
        state = {**dense, "tables": [group.state_dict() for group in self._groups]}
        return self._through(self._optimizer_state_dict_post_hooks, state)

    def _through(self, hooks: Mapping[int, Any], state: dict[str, Any]) -> dict[str, Any]:
        for hook in hooks.values():
            if (result := hook(self, state)) is not None:
                state = result
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take what `state_dict` gave. If it is for another model, nothing changes."""
        dense = dict(self._through(self._optimizer_load_state_dict_pre_hooks, dict(state_dict)))
        tables = dense.pop("tables", [])
        if len(tables) != len(self._groups) or bool(dense["param_groups"]) != bool(self.dense):
            raise ValueError(
                f"the state is for {len(tables)} tables and {len(dense['param_groups'])} dense "
                f"groups, but this optimizer has {len(self._groups)} and "
                f"{len(self.param_groups) - len(self._groups)}"
            )
        for group, settings in zip(self._groups, tables, strict=True):
            group.check_state_dict(settings)
        if self.dense is not None:
            self.dense.load_state_dict(dense)
        for group, settings in zip(self._groups, tables, strict=True):
            group.load_state_dict(settings)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        if self._replicas is not None:
            raise TypeError("an optimizer of a distributed model cannot be copied; use state_dict")
        return {name: vars(self)[name] for name in ("defaults", "dense", "_groups", "_replicas")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self._groups:
            group.claim()


_observed_step = Optimizer.profile_hook_step(SparseOptimizer._step)


def _table_groups(model: nn.Module) -> list[TableGroup]:
    found: dict[int, tuple[str, list[TableModule]]] = {}
    for path, module in model.named_modules():
        if isinstance(module, TableModule):
            name = f"the module {path or type(model).__name__!r}"
            if module.anchor.requires_grad and module.table.optimizer is None:
                raise ValueError(
                    f"{name} has no optimizer; make it with one, such as optimizer="
                    "sparsetable.optim.Adagrad(lr=0.05), or freeze it with requires_grad_(False)"
                )
            found.setdefault(id(module.table), (name, []))[1].append(module)
    if not found:
        raise ValueError("the model has no sparsetable.torch.Embedding or EmbeddingBag")
    return [TableGroup(name, modules) for name, modules in found.values()]


def _replicas(model: nn.Module, groups: list[TableGroup]) -> Replicas | None:
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    return Replicas(wrappers, groups) if wrappers else None
