"""The index from key to slot: open addressing, in entries of (key, slot)."""

import secrets
from functools import cache
from typing import Any

import cupy
import numpy as np

from sparsetable._store.base import Array
from sparsetable._store.cuda.kernels import KEYS

EMPTY, ERASED = -1, -2  # as slots; see keys.cu


@cache
def _none(device: int) -> Array:
    """The entries of every empty table, so that clearing one needs no memory."""
    entries = cupy.full((1, 2), EMPTY, np.int64)
    cupy.cuda.get_current_stream().synchronize()
    return entries


class Index:
    """At most half of its entries have rows, and at most 5/8 are not empty."""

    def __init__(self, rows: int, keys: Array) -> None:
        """Room for `rows`, with keys[i] at slot i."""
        self.capacity, self.erased = rows, 0  # no more entries than `erased` are marked so
        self._entries = (
            cupy.empty((2 * rows, 2), np.int64) if rows else _none(cupy.cuda.runtime.getDevice())
        )
        self.nbytes: int = self._entries.nbytes
        self.struct: tuple[Any, ...] = self._entries, len(self._entries), secrets.randbits(64)
        if rows:
            self._rebuild(keys)

    def _rebuild(self, keys: Array) -> None:
        insert = KEYS.bind("index_keys", len(keys), self.struct, keys)
        self._entries.fill(EMPTY)
        insert()
        self.erased = 0

    def tidy(self, keys: Array) -> None:
        """Before an insert: empty the erased entries if they are many, since searches pass them."""
        if self.erased > self.capacity // 4:
            self._rebuild(keys)

    def find(self, keys: Array, out: Array | None = None) -> Array:
        slots = cupy.empty(keys.shape, np.int64) if out is None else out
        KEYS.run("find_keys", keys.size, self.struct, cupy.ascontiguousarray(keys), slots)
        return slots
