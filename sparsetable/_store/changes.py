"""The record of a store's changes since each of a few marks, from which deltas are written.

A row that took a step shows that in its usage. Any other write sets all eight bits of a byte that
goes with the row, and a mark owns one of them.

Erased keys are in one log. A place in it is a value of the store's `removals`, so rows that went
without being logged, as in `clear`, leave a gap, and no mark before the gap is trusted.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from sparsetable._store.base import Array

_BITS = tuple(1 << bit for bit in range(8))
_LEAST_ALLOWANCE = 4096


class Mark(NamedTuple):
    bit: int
    step: int
    start: int  # in the log
    allowance: int  # with more erasures than this, a full save is the smaller one


class Changes:
    def __init__(self, xp: ModuleType) -> None:
        self._xp = xp
        self._marks: dict[str | None, Mark] = {}  # oldest first
        self._log: Array = None
        self._start = self._end = 0  # the places of the log's first key, and after its last

    @property
    def nbytes(self) -> int:
        return 0 if self._log is None else int(self._log.nbytes)

    def names(self) -> list[str]:
        return [name for name in self._marks if name is not None]

    def tracks(self, name: str | None, removals: int) -> bool:
        return name in self._marks and removals == self._end

    def __getitem__(self, name: str) -> Mark:
        return self._marks[name]

    def erased_since(self, name: str) -> Array:
        if self._log is None:
            return self._xp.empty(0, np.int64)
        return self._log[self._marks[name].start - self._start : self._end - self._start]

    def mark(self, name: str, step: int, removals: int, rows: int, instead_of: str | None) -> int:
        """Returns its bit. If none is free, `instead_of` or else the oldest mark gives one up."""
        self._skip_to(removals)
        if len(self._marks) == len(_BITS):
            self.forget(instead_of if instead_of in self._marks else next(iter(self._marks)))
        bit = min(set(_BITS) - {mark.bit for mark in self._marks.values()})
        self._marks[name] = Mark(bit, step, removals, max(rows, _LEAST_ALLOWANCE))
        return bit

    def forget(self, name: str | None) -> None:
        self._marks.pop(name, None)
        if all(mark.start == self._end for mark in self._marks.values()):
            self._log, self._start = None, self._end

    def forget_all(self) -> None:
        self._marks.clear()
        self._log, self._start = None, self._end

    def note_erased(self, keys: Array, removals: int, rows: int) -> None:
        """`keys` have just gone, which brought the store to `removals` and `rows`."""
        if not self._marks or not len(keys):
            return
        self._skip_to(removals - len(keys))
        for name, mark in list(self._marks.items()):
            if removals - mark.start > max(mark.allowance, rows):
                self.forget(name)
        if self._marks and self._has_room(removals):
            self._log[self._end - self._start : removals - self._start] = keys
            self._end = removals

    def _skip_to(self, removals: int) -> None:
        if removals != self._end:
            self.forget_all()
            self._start = self._end = removals

    def _has_room(self, end: int) -> bool:
        if self._log is not None and end - self._start <= len(self._log):
            return True
        start = min(mark.start for mark in self._marks.values())
        try:
            log = self._xp.empty((end - start) * 3 // 2, np.int64)
        except MemoryError:  # the erasure has happened, and a full save can still record it
            return False
        if self._log is not None:
            log[: self._end - start] = self._log[start - self._start : self._end - self._start]
        self._log, self._start = log, start
        return True
