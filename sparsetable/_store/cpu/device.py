"""The CPU as a device."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from sparsetable._store.base import Array, Device, Gradient, Layout, widened
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.cpu.store import CpuStore
from sparsetable._store.interop import to_numpy

_ALWAYS = nullcontext()


class Cpu(Device):
    name = "cpu"
    xp = np

    def new_store(self, layout: Layout) -> CpuStore:
        return CpuStore(layout, self)

    def active(self, stream: Any = None) -> nullcontext[None]:
        return _ALWAYS

    def asarray(self, array: Any) -> Array:
        return array if type(array) is np.ndarray else to_numpy(array)

    def may_overlap(self, one: Array, other: Array) -> bool:
        return np.may_share_memory(one, other)

    def bincount(self, numbers: Array, weights: Array, length: int) -> Array:
        return np.bincount(numbers, weights, length)

    def distinct(self, keys: Array, counts: Array | None = None) -> tuple[Array, Array, Array]:
        return kernels.distinct(keys, counts)

    def reduce_by_key(self, terms: Gradient, sort: bool = False) -> Gradient:
        rows = terms.rows.astype(widened(terms.rows.dtype), copy=False)
        keys, sums, counts = kernels.reduce_by_key(
            terms.keys, rows, terms.sources, terms.weights, terms.counts, sort
        )
        return Gradient(keys, sums, counts=counts)

    def copy_rows(self, source: Array, index: Array, target: Array | None, gather: bool) -> Array:
        return kernels.copy_rows(source, index, target, gather)

    def bag_numbers(self, offsets: Array, size: int) -> Array:
        return kernels.bag_numbers(offsets)


CPU = Cpu()
