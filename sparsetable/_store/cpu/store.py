"""The store that keeps its rows in this process's memory."""

import math
from collections.abc import Callable, Iterable
from typing import Self

import numpy as np

from sparsetable._store.base import (
    STEP_SHIFT,
    Array,
    Chunk,
    Column,
    Device,
    Gradient,
    Layout,
    Rule,
    matrix,
)
from sparsetable._store.changes import Changes
from sparsetable._store.cpu import recycle
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.local import CHANGED, LocalStore, fixed_columns
from sparsetable._store.overflow import largest_finite, overflow_error, surely_fits

_SPARE_INDEX_BYTES = 48 << 20  # the most that an export spends on an index without spare room


class CpuStore(kernels.Core, LocalStore):
    """`Core` has the reads and the memory."""

    INDEX_VERSION = 1  # of what `export_index` gives and `borrow` takes

    def __init__(self, layout: Layout, device: Device) -> None:
        self.layout, self.device, self.columns = layout, device, fixed_columns(layout)
        self._states: dict[str, int] = {}  # each one's column number
        self._stand_ins: Chunk = {}  # for columns that a borrowed store was not given
        self.changes = Changes(np)
        if layout.counted:
            self._set_columns({kernels.COLUMN_NUMBERS["usage"]: (8, 0.0)})
        self._reset_bounds()

    def _reset_bounds(self) -> None:
        first = self.layout.first
        self._value_bound = 0.0 if first is None else 1.01 * first.largest
        self._state_bound = max((self.columns[name].first for name in self._states), default=0.0)

    def column(self, name: str) -> Array:
        if name in self._stand_ins:
            return self._stand_ins[name]
        return self._view(name, self.columns[name])

    def _number(self, name: str) -> int:
        return self._states.get(name) or kernels.COLUMN_NUMBERS[name]

    def _view(self, name: str, column: Column) -> Array:
        shape, dtype, _ = column
        memory = self._memory(self._number(name))
        count = len(self) * math.prod(shape)
        flat = np.frombuffer(memory, dtype, count) if count else np.empty(0, dtype)
        return flat.reshape(len(self), *shape)

    def _add_changed(self) -> None:
        self._set_columns({self._number("changed"): (1, 0.0)})

    def _changed(self) -> Array:
        return self._view("changed", CHANGED)

    def _ranked_up_to(self, bits: int, rank: int, lot: int) -> tuple[Array, Array]:
        return kernels.ranked_up_to(self.column("usage"), self.column("keys"), bits, rank, lot)

    # ---- Writing

    def write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Array:
        if rows is not None and self.layout.first is not None:
            self._value_bound = max(self._value_bound, kernels.largest(rows))
        return self._set(self._group(keys, None, counts), rows)

    def add(self, keys: Array, rows: Array, counts: Array | None = None) -> None:
        self._update(self._group(keys, None, counts), rows, None, None)

    def erase(self, keys: Array) -> Array:
        erased = self._erase(keys)
        self.changes.note_erased(erased, self.removals, len(self))
        return erased

    def restore(self, chunk: Chunk) -> None:
        self._raise_state_bound(chunk)
        super().restore(chunk)

    def load(self, rows: int, chunks: Iterable[Chunk]) -> bool:
        def write(columns: Chunk) -> None:
            at = 0
            for chunk in chunks:
                for name, column in chunk.items():
                    columns[name][at : at + len(column)] = self.device.asarray(column)
                at += len(chunk["keys"])

        return self.fill(rows, self.columns, write)

    def fill(self, rows: int, names: Iterable[str], write: Callable[[Chunk], object]) -> bool:
        """`load` without a copy: `write` fills these columns in place."""
        self._expose(rows)
        chunk = {name: self.column(name) for name in names}
        write(chunk)
        if self.layout.counted and "usage" not in chunk:
            self.column("usage")[:] = self._first_usage()
        if self.layout.first is not None:
            self._value_bound = max(self._value_bound, kernels.largest(self._matrix("values")))
        self._raise_state_bound(chunk)
        return self._reindex(rows)

    def _raise_state_bound(self, chunk: Chunk) -> None:
        for name in chunk.keys() & self._states.keys():
            self._state_bound = max(self._state_bound, kernels.largest(matrix(chunk[name])))

    def _first_usage(self) -> np.uint64:
        """That of a row which was written once, now."""
        return np.uint64(self.step << STEP_SHIFT | 1)

    def check(self, gradient: Gradient, rule: Rule) -> None:
        self.require_writable()
        if not self._surely_fits(gradient, rule, len(gradient.keys)):
            self._try_step(self._group(gradient.keys, gradient.sources, None), gradient, rule)

    def apply(self, gradient: Gradient, rule: Rule) -> None:
        batch = self._group(gradient.keys, gradient.sources, gradient.counts)
        if not self._surely_fits(gradient, rule, len(gradient.keys)):
            self._try_step(batch, gradient, rule)
        self._update(batch, gradient.rows, gradient.weights, rule)

    def _surely_fits(self, gradient: Gradient, rule: Rule, repeats: int) -> bool:
        if gradient.largest is None:
            weight = 1.0 if gradient.weights is None else kernels.largest(gradient.weights[None])
            gradient.largest = weight * kernels.largest(gradient.rows)
        largest = gradient.largest * repeats
        return surely_fits(rule, self.layout, largest, self._value_bound, self._state_bound)

    def _try_step(self, batch: kernels.Batch, gradient: Gradient, rule: Rule) -> None:
        if self._surely_fits(gradient, rule, batch.most):
            return
        limit = largest_finite(self.layout.dtype)
        position = self._try(batch, gradient.rows, gradient.weights, rule, limit)
        if position is not None:
            raise overflow_error(gradient.keys[position])

    def set_states(self, states: dict[str, Column], keep: bool) -> None:
        self.require_writable()
        numbers = dict(zip(states, kernels.STATE_NUMBERS, strict=False))
        columns = dict.fromkeys(kernels.STATE_NUMBERS, (0, 0.0))
        for name, (shape, dtype, first) in states.items():
            columns[numbers[name]] = math.prod(shape) * dtype.itemsize, first
        keep = keep and numbers == self._states
        kinds = {**fixed_columns(self.layout), **states}
        bound = max([self._state_bound if keep else 0.0, *(c.first for c in states.values())])
        self._set_columns(columns, keep)  # nothing is allocated from here on
        self._states, self.columns, self._state_bound = numbers, kinds, bound
        if not keep:
            self.changes.forget_all()

    # ---- Memory

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._nbytes() + self.changes.nbytes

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

    def export_index(self) -> tuple[Array, dict[str, int]]:
        """The index as rows of 64 bytes, and the numbers that go with it."""
        buckets, numbers = self._index(_SPARE_INDEX_BYTES)
        return np.frombuffer(buckets, np.uint8).reshape(-1, 64), {
            "version": self.INDEX_VERSION,
            **numbers,
        }

    def borrow(self, columns: Chunk, index: tuple[Array, dict[str, int]] | None) -> None:
        """Make an empty store read-only, over these arrays. Without an index it finds no key."""
        size = len(columns.get("keys", ()))
        if index is not None:
            buckets, numbers = index
            self._borrow_index(buckets, numbers["seed"], numbers["old_size"], numbers["cursor"])
        self._borrow(size, {self._number(name): array for name, array in columns.items()})
        if self.layout.counted and "usage" not in columns:
            self._stand_ins = {"usage": np.broadcast_to(self._first_usage(), size)}

    def share(self, keys: Array, values: Array, index: Self) -> None:
        self.borrow({"keys": keys, "values": values}, index.export_index())

    def swap(self, other: Self) -> None:
        self._swap(other)
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
        self.changes.forget_all()
