"""One table's entry in a SparseOptimizer's param_groups."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparsetable.optim import SGD, Optimizer
from sparsetable.torch._private import own_parameters
from sparsetable.torch._step import Update
from sparsetable.torch.modules import TableModule


class TableGroup:
    """Keeps `settings`, the dict that schedulers edit and steps read, in line with the table.

    Assignments to `table.optimizer` are copied into it. Its own changes do not reach the table,
    unless they turn momentum on or off, since the rows then gain or lose their state.
    """

    def __init__(self, name: str, modules: list[TableModule]) -> None:
        self.name, self._modules = name, modules
        self._given = [(own_parameters(module), module.anchor) for module in modules]
        self.anchors = list(dict.fromkeys(module.anchor for module in modules))
        self.table = self.anchors[0].table
        self.settings: dict[str, Any] = {"params": list(self.anchors), "kind": None}
        self.settings["lr"] = self.settings["table_lr"] = 0.0
        self._began_without_rate = self.table.optimizer is None
        self._own: Optimizer | None = None  # the table's optimizer, as last seen
        self._assignments: Mapping[str, object] = {}  # to its settings, as last seen
        self._update = Update(name, self.anchors, None)
        self._rates: dict[str, Any] = {}  # the settings that `_update` was made with
        self.agree()

    def __getstate__(self) -> dict[str, Any]:
        self.agree()
        return {"name": self.name, "_modules": self._modules, "settings": self.settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TableGroup.__init__(self, state["name"], state["_modules"])
        self.settings |= state["settings"]

    def agree(self) -> None:
        """Take over what was assigned to the table's optimizer."""
        own, settings = self.table._backend.config.optimizer, self.settings
        if own is not self._own or (own is not None and own.assignments is not self._assignments):
            self._take_over(own)
        if own is None:
            return
        if self._began_without_rate and settings["lr"] == settings.get("initial_lr") == 0:
            raise RuntimeError(
                f"{self.name} had no optimizer when the scheduler was made, which took its rate "
                "for 0; give it the optimizer first, even while it is frozen, or make a new "
                "SparseOptimizer and scheduler"
            )
        if type(own) is SGD and bool(settings["momentum"]) != bool(own.momentum):
            momentum = {name: settings[name] for name in ("momentum", "nesterov")}
            self.table.optimizer = replace(own, **momentum)  # its rows gain or lose their state
            self._see(self.table._backend.config.optimizer)

    def _take_over(self, own: Optimizer | None) -> None:
        fields = {} if own is None else own.__getstate__()
        if own is not None and own is self._own:
            changes = own.assignments.items() - self._assignments.items()
            fields = {name: fields[name] for name, _ in changes}
        elif own == self._own and self.table._backend.is_shared:  # news from the shards
            fields = {}
        kind, rate = (None, 0.0) if own is None else (type(own).__name__, own.lr)
        self.settings |= fields | {"kind": kind, "table_lr": rate}
        self._see(own)

    def _see(self, own: Optimizer | None) -> None:
        self._own, self._assignments, self._rates = own, own.assignments if own else {}, {}

    def update(self) -> Update:
        """The next step, which uses the table's kind of optimizer with the group's settings."""
        for parameters, anchor in self._given:
            if parameters["anchor"] is not anchor:
                raise RuntimeError(f"{self.name} has another table now; make a new SparseOptimizer")
        self.agree()
        if not (self._rates and self._rates.items() <= self.settings.items()):
            own = self._own
            rates = {name: self.settings[name] for name in (own.__getstate__() if own else ())}
            rule = own and replace(own, **rates)
            self._update = Update(self.name, self.anchors, None if rule == own else rule)
            self._rates = rates
        return self._update

    def check_state(self, state: dict[str, Any]) -> None:
        if state["kind"] != self.settings["kind"]:
            raise ValueError(
                f"the optimizer of {self.name} is {self.settings['kind']}, but the state is for "
                f"{state['kind']}; give the module that kind, or load only the model's state"
            )

    def load_state(self, state: dict[str, Any]) -> None:
        self.agree()  # or an earlier assignment to the table's optimizer would outlive the load
        self.settings |= {name: value for name, value in state.items() if name != "params"}
        if self._own is not None:
            self._own.lr = self.settings["table_lr"]
            self._see(self._own)
        self.agree()
