"""The store that keeps its rows in this process's memory."""

import math

import numpy as np

from sparsetable._store.base import Array, Chunk, Column, Device, Gradient, Layout, Rule
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.local import LocalStore, fixed_columns
from sparsetable._store.overflow import largest_finite, overflow_error, surely_fits


class CpuStore(kernels.Core, LocalStore):
    """`Core` has the reads, `erase` and the memory."""

    def __init__(self, layout: Layout, device: Device) -> None:
        self.layout, self.device, self.columns = layout, device, fixed_columns(layout)
        self._states: dict[str, int] = {}  # each one's column number
        if layout.counted:
            self._set_columns({kernels.COLUMN_NUMBERS["usage"]: (8, 0.0)})
        self._reset_bounds()

    def _reset_bounds(self) -> None:
        first = self.layout.first
        self._value_bound = 0.0 if first is None else 1.01 * first.largest
        self._state_bound = max((self.columns[name].first for name in self._states), default=0.0)

    def column(self, name: str) -> Array:
        shape, dtype, _ = self.columns[name]
        memory = self._memory(self._states.get(name) or kernels.COLUMN_NUMBERS[name])
        count = len(self) * math.prod(shape)
        flat = np.frombuffer(memory, dtype, count) if count else np.empty(0, dtype)
        return flat.reshape(len(self), *shape)

    def _ranked_up_to(self, bits: int, ceiling: int) -> tuple[Array, Array]:
        return kernels.ranked_up_to(self.column("usage"), bits, ceiling)

    # ---- Writing

    def write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Array:
        if rows is not None and self.layout.first is not None:
            self._value_bound = max(self._value_bound, kernels.largest(rows))
        return self._set(self._group(keys, None, counts), rows)

    def add(self, keys: Array, rows: Array, counts: Array | None = None) -> None:
        self._update(self._group(keys, None, counts), rows, None, None)

    def restore(self, chunk: Chunk) -> None:
        for name in chunk.keys() & self._states.keys():
            largest = kernels.largest(chunk[name].reshape(1, chunk[name].size))
            self._state_bound = max(self._state_bound, largest)
        super().restore(chunk)

    def check(self, gradient: Gradient, rule: Rule) -> None:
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
        numbers = dict(zip(states, kernels.STATE_NUMBERS, strict=False))
        columns = dict.fromkeys(kernels.STATE_NUMBERS, (0, 0.0))
        for name, (shape, dtype, first) in states.items():
            columns[numbers[name]] = math.prod(shape) * dtype.itemsize, first
        keep = keep and numbers == self._states
        self._set_columns(columns, keep)
        self._states, self.columns = numbers, {**fixed_columns(self.layout), **states}
        firsts = [column.first for column in states.values()]
        self._state_bound = max([self._state_bound if keep else 0.0, *firsts])

    # ---- Memory

    def reserve(self, rows: int) -> None:
        self._resize(max(rows, self.capacity), rows)

    def trim(self, rows: int) -> None:
        self._resize(min(max(rows, len(self)), self.capacity), 0)
        self._fit_index(max(rows, len(self)), 4)

    def shrink(self) -> None:
        self._fit_index(len(self), 1)
        self._resize(len(self), 0)

    def clear(self) -> None:
        self._empty()
        self._reset_bounds()
