"""One table's entry in an optimizer's param_groups."""

import warnings
from typing import Any

from sparsetable._backend.interface import Outcome
from sparsetable._store.base import Gradient
from sparsetable.optim import SGD
from sparsetable.torch._bridge import active
from sparsetable.torch._pending import Pending
from sparsetable.torch.modules import TableModule

_PATIENCE = 128  # a table that has a SparseOptimizer may be meant to step less often than the rest


class TableGroup:
    """`settings` is the dict that schedulers edit. It and `table.optimizer` follow each other."""

    def __init__(self, name: str, modules: list[TableModule]) -> None:
        self.name, self._modules, self.anchor = name, modules, modules[0].anchor
        self.table = self.anchor.table
        self._began_without_rate = self.table.optimizer is None
        self.is_local = not self.table._backend.is_shared
        self._agreed = self._fields()
        self._seen = dict(self._attributes())
        self.settings: dict[str, Any] = {"params": [self.anchor], "lr": 0.0, **self._agreed}
        self.anchor.lineage = None
        self.claim()

    def claim(self) -> None:
        anchor = self.anchor
        anchor.is_unstepped, anchor.patience = False, _PATIENCE
        if anchor.is_lent and not anchor.requires_grad:
            anchor.is_lent = False
            warnings.warn(
                f"{self.name} is frozen, and shares its table with a copy: freezing either freezes "
                "both. If its rows should train, freeze the copy before it gets the table.",
                stacklevel=2,
            )

    @property
    def is_awaited(self) -> bool:
        """Whether other trainers' steps wait for this one's, even if it has no gradient."""
        has_trainers = getattr(self.table, "trainers", None) is not None
        return has_trainers and self.anchor.requires_grad

    def _fields(self) -> dict[str, Any]:
        optimizer = self.table.optimizer
        return {} if optimizer is None else optimizer.__getstate__()

    def _attributes(self) -> dict[str, Any]:
        """The fields and a little more, but quicker to get."""
        return getattr(self.table._backend.config.optimizer, "__dict__", {})

    def agree(self) -> None:
        """Give each side what the other has changed. Where both have, `settings` wins."""
        if self._attributes() == self._seen and self._agreed.items() <= self.settings.items():
            return
        fields = self._fields()
        edits = {
            name: self.settings[name]
            for name, agreed in self._agreed.items()
            if name in fields and self.settings[name] != agreed
        }
        if self._began_without_rate and edits.get("lr") == self.settings.get("initial_lr") == 0:
            raise RuntimeError(
                f"{self.name} had no optimizer when the scheduler was made, which took its rate "
                "for 0; give it the optimizer first, even while it is frozen, or make a new "
                "SparseOptimizer and scheduler"
            )
        if "momentum" in edits and not (edits["momentum"] and fields["momentum"]):
            self.table.optimizer = SGD(**fields | edits)  # its rows gain or lose their state
        else:
            for name, value in edits.items():
                setattr(self.table.optimizer, name, value)
        self._agreed, self._seen = self._fields(), dict(self._attributes())
        self.settings |= self._agreed

    def state_dict(self) -> dict[str, Any]:
        self.agree()
        settings = {name: value for name, value in self.settings.items() if name != "params"}
        return {"kind": self._kind(), **settings}

    def _kind(self) -> str | None:
        return None if self.table.optimizer is None else type(self.table.optimizer).__name__

    def check_state_dict(self, state: dict[str, Any]) -> None:
        if state["kind"] != self._kind():
            raise ValueError(
                f"the optimizer of {self.name} is {self._kind()}, but the state is for "
                f"{state['kind']}; give the module that kind, or load only the model's state"
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agree()  # or an earlier change to the table's optimizer would outlive the load
        self.settings |= {name: value for name, value in state.items() if name != "kind"}
        self.agree()

    def pending(self) -> Pending | None:
        for module in self._modules:
            if module._parameters["anchor"] is not self.anchor:
                raise RuntimeError(f"{self.name} has another table now; make a new SparseOptimizer")
        return self.anchor.pending

    def prepare(self, gradient: Gradient) -> Any:
        """Raise if the table would refuse `gradient`."""
        try:
            with active(self.table._backend.device):
                return self.table._backend.prepare(gradient)
        except FloatingPointError as error:
            error.add_note(f"The table is that of {self.name}.")
            raise

    def apply(self, gradient: Gradient, prepared: Any) -> Outcome:
        """Step the table. Unless it refuses the gradient, that is used up, whatever else fails."""
        anchor, backend = self.anchor, self.table._backend
        pending, anchor.pending = anchor.pending, None
        try:
            with active(backend.device):
                outcome = backend.update(gradient) if prepared is None else backend.commit(prepared)
        except FloatingPointError:
            anchor.pending = pending
            raise
        anchor.progress.steps += 1
        return outcome

    def no_gradient(self) -> Gradient:
        xp, layout = self.table._backend.device.xp, self.table._backend.config.layout
        keys = xp.empty(0, "int64")
        return Gradient(keys, xp.empty((0, layout.width), layout.read_dtype), counts=keys)
