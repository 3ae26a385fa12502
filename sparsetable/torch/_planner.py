"""Loading tables with torch.distributed.checkpoint."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from sparsetable._checks import instance_of
from sparsetable.torch import _state_dicts
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._state import SETTINGS, is_entry
from sparsetable.torch._wrappers import layers_of


class LoadPlanner(DefaultLoadPlanner):
    """The `planner=` with which torch.distributed.checkpoint.load fills `model`'s tables.

    It gives their entries in the state_dict the sizes that the checkpoint has, and loads each table
    once its entries are read. `options` are DefaultLoadPlanner's.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(**options)
        layers = layers_of(instance_of("model", model, nn.Module))
        self._tables = {id(layer.table) for layer in layers.values()}

    def create_local_plan(self) -> LoadPlan:
        """As torch's, after resizing the tables' entries. :meta private:"""
        self._fills: dict[int, tuple[Anchor, dict[str, Tensor]]] = {}  # by the id of the table
        for key in [key for key in self.state_dict if key.rpartition(".")[2] == SETTINGS]:
            if (prefix := key.removesuffix(SETTINGS)) + "rows.keys" in self.state_dict:
                self._resize(prefix)
        plan = super().create_local_plan()
        self._reads_left = len(plan.items)
        return plan

    def _resize(self, prefix: str) -> None:
        assert self.metadata is not None
        stored: dict[str, Any] = self.metadata.state_dict_metadata
        state: dict[str, Any] = self.state_dict
        if prefix + SETTINGS not in stored:
            return
        if prefix + "anchor" not in stored:  # only a wrapped model's state_dict has it
            state.pop(prefix + "anchor", None)
        export, entries = _state_dicts.EXPORTS.get(state[prefix + SETTINGS]), {}
        for key in sorted({*state, *stored}):
            if not (key.startswith(prefix) and is_entry(name := key.removeprefix(prefix))):
                continue
            if key not in stored:  # the state of another kind of optimizer
                del state[key]
                continue
            empty = torch.empty(stored[key].size, dtype=stored[key].properties.dtype, device="cpu")
            if key in state:
                state[key].data = empty  # in place, since the caller's dict may have been copied
            else:
                state[key] = empty
                self._add(prefix, name, export)
            entries[name] = state[key]
        anchor = export and export.anchor()
        if anchor is not None and id(anchor.table) in self._tables:
            self._fills[id(anchor.table)] = anchor, entries

    def _add(self, prefix: str, name: str, export: _state_dicts.Export | None) -> None:
        """Put a column that the model's table lacks where load_state_dict will find it."""
        tensor: Any = self.state_dict[prefix + name]
        if export is not None:
            export.added[name] = tensor
        *parents, last = self.mappings.get(prefix + SETTINGS, (prefix + SETTINGS,))
        holder: Any = self.original_state_dict
        for parent in parents:
            holder = holder[parent]
        holder[str(last).removesuffix(SETTINGS) + name] = tensor

    def load_bytes(self, read_item: ReadItem, value: Any) -> None:
        """As torch's; the last read fills the tables. :meta private:"""
        super().load_bytes(read_item, value)
        self._count_read()

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        """As torch's; the last read fills the tables. :meta private:"""
        super().commit_tensor(read_item, tensor)
        self._count_read()

    def _count_read(self) -> None:
        self._reads_left -= 1
        while self._fills and not self._reads_left:
            _state_dicts.fill(*self._fills.popitem()[1])
