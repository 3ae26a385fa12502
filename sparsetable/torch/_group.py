"""One table's entry in an optimizer's param_groups."""

from typing import Any

from sparsetable._store.base import Gradient
from sparsetable._store.local import LocalStore
from sparsetable.optim import SGD
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._pending import Pending


class TableGroup:
    """`settings` is the dict that schedulers edit. It and `table.optimizer` follow each other."""

    def __init__(self, name: str, anchors: list[Anchor]) -> None:
        self.name, self.anchors, self.table = name, anchors, anchors[0].table
        self.is_local = isinstance(self.table._store, LocalStore)
        self._agreed = self._fields()
        self.settings: dict[str, Any] = {"params": anchors, "lr": 0.0, **self._agreed}
        self.claim()

    def claim(self) -> None:
        for anchor in self.anchors:
            anchor.is_unstepped = False
            anchor.peers = self.anchors if len(self.anchors) > 1 else ()

    @property
    def is_awaited(self) -> bool:
        """Whether other trainers' steps wait for this one's, even if it has no gradient."""
        has_trainers = getattr(self.table, "trainers", None) is not None
        return has_trainers and any(anchor.requires_grad for anchor in self.anchors)

    def _fields(self) -> dict[str, Any]:
        optimizer = self.table.optimizer
        return {} if optimizer is None else optimizer.__getstate__()

    def agree(self) -> None:
        """Give each side what the other has changed. Where both have, `settings` wins."""
        fields = self._fields()
        if fields == self._agreed and fields.items() <= self.settings.items():
            return
        edits = {
            name: self.settings[name]
            for name, agreed in self._agreed.items()
            if name in fields and self.settings[name] != agreed
        }
        if "momentum" in edits and not (edits["momentum"] and fields["momentum"]):
            self.table.optimizer = SGD(**fields | edits)  # its rows gain or lose their state
        else:
            for name, value in edits.items():
                setattr(self.table.optimizer, name, value)
        self._agreed = self._fields()
        self.settings |= self._agreed

    def state_dict(self) -> dict[str, Any]:
        self.agree()
        return {name: value for name, value in self.settings.items() if name != "params"}

    def load_state_dict(self, settings: dict[str, Any]) -> None:
        self.settings |= settings
        self.agree()

    def pending(self) -> Pending | None:
        """The gradient from all of the table's modules, which the first trainable one now holds."""
        holder = self.holder()
        for anchor in self.anchors:
            if anchor.table is not self.table:
                raise RuntimeError(f"{self.name} has another table now; make a new SparseOptimizer")
            if anchor is not holder and anchor.pending is not None:
                terms, anchor.pending = anchor.pending.terms, None
                for term in terms:
                    holder.accumulate(term)
        return holder.pending

    def holder(self) -> Anchor:
        return self.anchors[0].holder()

    def no_gradient(self) -> Gradient:
        xp, layout = self.table._store.device.xp, self.table._store.layout
        keys = xp.empty(0, "int64")
        return Gradient(keys, xp.empty((0, layout.width), layout.read_dtype), counts=keys)
