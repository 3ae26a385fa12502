"""The store that keeps its rows in this process's memory."""

from typing import Self

import numpy as np

from sparsetable._store.base import (
    CHANGED,
    INDEX_VERSION,
    Array,
    Chunk,
    Column,
    Device,
    Index,
    Layout,
    PackedIndex,
    RowSource,
    Store,
    matrix,
    row_bytes,
    usage_at,
)
from sparsetable._store.cpu import recycle
from sparsetable._store.cpu.runtime import kernels


class CpuStore(kernels.Core, Store):
    """`Core` is the compiled half: the memory, the reads and the plans."""

    def __init__(self, layout: Layout, device: Device) -> None:
        self.layout, self.device, self.columns = layout, device, layout.columns
        self._states: dict[str, int] = {}  # each one's column number
        self._defaults: Chunk = {}  # for columns that a borrowed store was not given
        self._has_changed = False
        if layout.counted:
            self._set_columns({kernels.COLUMN_NUMBERS["usage"]: (8, 0.0)})
        self._reset_bounds()

    def _reset_bounds(self) -> None:
        first = self.layout.first
        self.value_bound = 0.0 if first is None else 1.01 * first.largest
        self.state_bound = max((self.columns[name].first for name in self._states), default=0.0)

    def _raise_state_bound(self, chunk: Chunk) -> None:
        for name in chunk.keys() & self._states.keys():
            self.state_bound = max(self.state_bound, kernels.largest(matrix(chunk[name])))

    # ---- Columns

    def column(self, name: str) -> Array:
        if name in self._defaults:
            return self._defaults[name]
        return self._view(name, self.columns[name])

    def _number(self, name: str) -> int:
        return self._states.get(name) or kernels.COLUMN_NUMBERS[name]

    def _view(self, name: str, column: Column) -> Array:
        return self._rows(self._number(name), column.shape, column.dtype)

    def changed(self, add: bool = False) -> Array:
        if add and not self._has_changed:
            self._set_columns({self._number("changed"): (1, 0.0)})
            self._has_changed = True
        return self._view("changed", CHANGED) if self._has_changed else None

    def ranked_up_to(self, bits: int, rank: int, tie_break: int) -> tuple[Array, Array]:
        usage, keys = self.column("usage"), self.column("keys")
        return kernels.ranked_up_to(usage, keys, bits, rank, tie_break)

    def export_index(self) -> PackedIndex:
        buckets, pieces, settings = self._packed_index()
        return PackedIndex(buckets, pieces, {"version": INDEX_VERSION, **settings})

    def live_index(self) -> Index:
        """The index where it is. It is good until the store next changes."""
        buckets, settings = self._index()
        return Index(np.frombuffer(buckets, np.uint8).reshape(-1, 64), settings)

    # ---- Writing

    def plan_put(self, chunk: Chunk) -> kernels.Plan:
        self._raise_state_bound(chunk)
        others = {self._number(n): matrix(chunk[n]) for n in chunk.keys() - {"keys", "values"}}
        values = matrix(chunk["values"]) if self.layout.width else None
        return self._plan_put(np.ascontiguousarray(chunk["keys"]), values, others)

    # ---- Filling

    def load(self, source: RowSource) -> bool:
        self._expose(source.rows)
        columns = {name: self.column(name) for name in source.names}
        source.copy_into(columns, self.device)
        if self.layout.counted and "usage" not in columns:
            self.column("usage")[:] = usage_at(self.step, count=1)
        if self.layout.learns:
            self.value_bound = max(self.value_bound, kernels.largest(self._matrix("values")))
        self._raise_state_bound(columns)
        return self._reindex(source.rows)

    def borrow(self, columns: Chunk, index: Index | None) -> None:
        size = len(columns.get("keys", ()))
        if index is not None:
            buckets, settings = index
            self._borrow_index(buckets, settings["seed"], settings["old_size"], settings["cursor"])
        self._borrow(size, {self._number(name): array for name, array in columns.items()})
        if self.layout.counted and "usage" not in columns:
            usage = np.uint64(usage_at(self.step, count=1))
            self._defaults = {"usage": np.broadcast_to(usage, size)}

    def share(self, keys: Array, values: Array, index: Self) -> None:
        self.borrow({"keys": keys, "values": values}, index.live_index())

    # ---- Memory

    def set_states(self, states: dict[str, Column], keep: bool) -> None:
        self.require_writable()
        numbers = dict(zip(states, kernels.STATE_NUMBERS, strict=False))
        strides = dict.fromkeys(kernels.STATE_NUMBERS, (0, 0.0))
        for name, column in states.items():
            strides[numbers[name]] = row_bytes(column), column.first
        columns = {**self.layout.columns, **states}
        bound = max([self.state_bound if keep else 0.0, *(c.first for c in states.values())])
        self._set_columns(strides, keep)  # nothing is allocated from here on
        self._states, self.columns, self.state_bound = numbers, columns, bound

    def reserve(self, rows: int) -> None:
        self._resize(max(rows, self.capacity), rows)

    def trim(self, rows: int) -> None:
        self._resize(min(max(rows, len(self)), self.capacity), 0)
        self._fit_index(max(rows, len(self)), 4)

    def shrink(self) -> None:
        self._fit_index(len(self), 1)
        self._resize(len(self), 0)
        recycle.release()

    def clear(self) -> None:
        self._empty()
        self._reset_bounds()
        recycle.release()
