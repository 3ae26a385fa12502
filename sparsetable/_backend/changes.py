"""The record of a store's changes since each of a few marks, from which deltas are written.

A row that took a step shows that in its usage. Any other write sets all eight bits of a byte that
goes with the row, and a mark owns one of them.

Erased keys are in one log. A place in it is a value of the store's `removals`, so rows that went
without being logged, as in `clear`, leave a gap, and no mark before the gap is trusted.
"""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from sparsetable._backend.snapshot import Section, chunk_rows
from sparsetable._store import CPU
from sparsetable._store.base import Array, Store, TableChangedError, usage_at

_BITS = tuple(1 << bit for bit in range(8))
_LEAST_ALLOWANCE = 4096
_SCAN_ROWS = 1 << 19


class Mark(NamedTuple):
    bit: int
    step: int
    start: int  # in the log
    allowance: int  # with more erasures than this, a full save is the smaller one


class ChangeLog:
    """The caller keeps other writers out."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.marks: dict[str, Mark] = {}  # oldest first
        self._erased = np.empty(0, np.int64)
        self._start = self._end = 0  # the places of the log's first key, and after its last

    @property
    def nbytes(self) -> int:
        return self._erased.nbytes

    def mark(self, name: str, rows: int, instead_of: str | None) -> None:
        """Record changes from now on, until more keys were erased than `rows`, or than are left.

        If no bit is free, `instead_of` or else the oldest mark gives one up.
        """
        store = self.store
        store.cancel_plans()  # an erasure that was planned without the lock would not be logged
        self._skip_to(store.removals)
        if len(self.marks) == len(_BITS):
            self.unmark(instead_of if instead_of in self.marks else next(iter(self.marks)))
        bit = min(set(_BITS) - {mark.bit for mark in self.marks.values()})
        if (changed := store.changed()) is None:
            store.changed(add=True)
        else:
            changed &= 0xFF ^ bit
        self.marks[name] = Mark(bit, store.step, store.removals, max(rows, _LEAST_ALLOWANCE))

    def unmark(self, name: str) -> None:
        self.marks.pop(name, None)
        if all(mark.start == self._end for mark in self.marks.values()):
            self._erased, self._start = np.empty(0, np.int64), self._end

    def unmark_all(self) -> None:
        for name in list(self.marks):
            self.unmark(name)

    def note_erased(self, keys: Array) -> None:
        """`keys` have just gone."""
        if not self.marks or not len(keys):
            return
        removals = self.store.removals
        with suppress(MemoryError):  # which leaves a gap, so that the next save is a full one
            self._skip_to(removals - len(keys))
            for name, mark in list(self.marks.items()):
                if removals - mark.start > max(mark.allowance, len(self.store)):
                    self.unmark(name)
            if self.marks:
                self._make_room(removals)
                self._erased[self._end - self._start : removals - self._start] = CPU.asarray(keys)
                self._end = removals

    def _skip_to(self, removals: int) -> None:
        if removals != self._end:
            self.unmark_all()
            self._start = self._end = removals

    def _make_room(self, end: int) -> None:
        if end - self._start > len(self._erased):
            start = min(mark.start for mark in self.marks.values())
            log = np.empty((end - start) * 3 // 2, np.int64)
            log[: self._end - start] = self._erased[start - self._start : self._end - self._start]
            self._erased, self._start = log, start

    def knows(self, name: str | None) -> bool:
        return name in self.marks and self.store.removals == self._end

    def since(self, name: str) -> Section:
        """The rows that were written, and the keys that were erased, since a mark that it knows."""
        store, mark = self.store, self.marks[name]
        xp, starts = store.device.xp, range(0, len(store), _SCAN_ROWS)
        size, changed = chunk_rows(store.columns.values()), store.changed
        erased = self._erased[mark.start - self._start : self._end - self._start]

        def written(rows: Array | slice) -> Array:
            if self.marks.get(name) is not mark:  # a signal handler's save has taken its bit
                raise TableChangedError
            result = (changed()[rows] & mark.bit) != 0
            if store.layout.counted and store.step > mark.step:
                result |= store.column("usage")[rows] >= usage_at(mark.step + 1)
            return result

        rows = sum(int(xp.count_nonzero(written(slice(at, at + _SCAN_ROWS)))) for at in starts)
        chunks = partial(store.stream, size=size, where=written)
        return Section(store.columns, rows, chunks, lambda: erased, len(store))
