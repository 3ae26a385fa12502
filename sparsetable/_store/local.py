"""What every store in one process shares, written in array operations on its columns."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np

from sparsetable._store.base import (
    COUNT_BITS,
    MAX_COUNT,
    MAX_STEP,
    MAX_TICK,
    SCRAMBLE,
    STEP_SHIFT,
    Array,
    Chunk,
    Column,
    Layout,
    Store,
    matrix,
)
from sparsetable._store.changes import Changes
from sparsetable._store.whole import retry

USAGE = Column((), np.dtype(np.uint64))
CHANGED = Column((), np.dtype(np.uint8))
_DELTA_SCAN_ROWS = 1 << 19
_SAMPLE_ROWS = 4096
# A row's rank is its usage rotated right: (recency, count) for LRU, (count, recency) for LFU.
_ROTATIONS = {"lru": 0, "lfu": COUNT_BITS}


def fixed_columns(layout: Layout) -> dict[str, Column]:
    """The columns that do not depend on the optimizer."""
    columns = {"keys": Column((), np.dtype(np.int64)), "values": Column(layout.shape, layout.dtype)}
    return {**columns, "usage": USAGE} if layout.counted else columns


class LocalStore(Store):
    RANKING_BYTES = 2  # what `lowest` needs for each row of the store
    _SCAN_ROWS = 1 << 16  # a scan's temporaries stay in cache

    changes: Changes
    version: int  # grows with every write
    is_borrowed: bool
    _has_changed = False

    @abstractmethod
    def column(self, name: str) -> Array:
        """A view of one column, an entry for each row. It is good until the store next changes."""

    @abstractmethod
    def trim(self, rows: int) -> None:
        """Give back memory held for more than `rows`, where that is cheap or there is much."""

    @abstractmethod
    def set_tick(self, tick: int) -> None:
        """The tick that writes record from now on."""

    @abstractmethod
    def _ranked_up_to(self, bits: int, rank: int, lot: int) -> tuple[Array, Array]:
        """The slots and ranks where (usage rotated by `bits`, key * SCRAMBLE) <= (rank, lot)."""

    @abstractmethod
    def _add_changed(self) -> None:
        """Add a byte to each row, zero at first. Any write but a step sets it to 0xFF."""

    @abstractmethod
    def _changed(self) -> Array:
        """A view of those bytes."""

    @abstractmethod
    def share(self, keys: Array, values: Array, index: Self) -> None:
        """Make an empty store read-only, over contiguous arrays. `index` has just those keys."""

    @abstractmethod
    def swap(self, other: Self) -> None:
        """Take the contents and layout of a store of the same shape and dtype, but not its lock.

        `other`, which no other thread may have, gets the old rows. Every mark is forgotten.
        """

    def _matrix(self, name: str) -> Array:
        """A column with its rows flat: an array, or whatever else `copy_rows` takes."""
        return matrix(self.column(name))

    def gather(self, keys: Array, names: Sequence[str]) -> Chunk:
        slots, chunk = self.find(keys), {}
        for name in names:
            shape, dtype, first = self.columns[name]
            rows = self.device.xp.full((len(keys), math.prod(shape)), first, dtype)
            self.device.copy_rows(self._matrix(name), slots, rows, gather=True)
            chunk[name] = rows.reshape(len(keys), *shape)
        return chunk

    def export(self, names: Sequence[str], size: int, start: int = 0) -> Iterator[Chunk]:
        for at in range(start, len(self), size):
            yield {name: self._span(name, at, min(at + size, len(self))) for name in names}

    def _span(self, name: str, start: int, stop: int) -> Array:
        return self.column(name)[start:stop]

    def restore(self, chunk: Chunk) -> None:
        keys, start = chunk["keys"], len(self)
        self.write(keys, matrix(chunk["values"]) if self.layout.width else None)
        slots = None if len(self) - start == len(keys) else self.find(keys)
        for name in chunk.keys() - {"keys", "values"}:
            if slots is None:
                self._set_span(name, start, chunk[name])
            else:
                self.device.copy_rows(matrix(chunk[name]), slots, self._matrix(name), gather=False)

    def _set_span(self, name: str, start: int, rows: Array) -> None:
        self.column(name)[start : start + len(rows)] = rows

    # ---- Changes since a mark

    def mark(self, name: str, rows: int, instead_of: str | None = None) -> None:
        """Record changes from now on, until more keys were erased than `rows`, or than are left."""
        is_first = not self._has_changed
        if is_first:
            self._add_changed()
            self._has_changed = True
        bit = self.changes.mark(name, self.step, self.removals, rows, instead_of)
        if not is_first:
            self._changed()[:] &= 0xFF ^ bit

    def tracks(self, name: str | None) -> bool:
        return self.changes.tracks(name, self.removals)

    def export_changed(
        self, mark: str, names: Sequence[str], size: int
    ) -> tuple[int, Iterator[Chunk]]:
        """How many rows were written since `mark`, and copies of them, up to `size` at a time."""
        xp, since = self.device.xp, self.changes[mark]
        starts = range(0, len(self), _DELTA_SCAN_ROWS)

        def written(start: int) -> Array:
            rows = slice(start, start + _DELTA_SCAN_ROWS)
            result = (self._changed()[rows] & since.bit) != 0
            if self.layout.counted and self.step > since.step:
                result |= self.column("usage")[rows] >= since.step + 1 << STEP_SHIFT
            return result

        def chunks() -> Iterator[Chunk]:
            for start in starts:
                slots = xp.flatnonzero(written(start))
                for at in range(0, len(slots), size):
                    yield {name: self._take(name, start + slots[at : at + size]) for name in names}

        return sum(int(xp.count_nonzero(written(start))) for start in starts), chunks()

    def _take(self, name: str, slots: Array) -> Array:
        rows = self.device.copy_rows(self._matrix(name), slots, None, gather=True)
        return rows.reshape(len(slots), *self.columns[name].shape)

    # ---- Choosing rows by usage

    def older_than(self, step: int) -> Array:
        """The keys last written before `step`."""
        return self.column("keys")[self.column("usage") < max(step, 0) << STEP_SHIFT]

    def halve_counts(self) -> None:
        """Halve every count, rounding up."""
        self._lower_usage(lambda usage: (usage & MAX_COUNT) >> 1)

    def halve_ticks(self) -> None:
        """Halve the ticks of this step, rounding up."""

        def loss(usage: Array) -> Array:
            halves = (usage >> COUNT_BITS & MAX_TICK) >> 1
            return (halves << COUNT_BITS) * (usage >> STEP_SHIFT == self.step)

        self._lower_usage(loss)

    def _lower_usage(self, loss_of: Callable[[Array], Array]) -> None:
        usage = self.column("usage")
        changed = self._changed() if self._has_changed else None

        def lower(at: int) -> None:
            rows = slice(at, at + self._SCAN_ROWS)
            loss = loss_of(part := usage[rows])
            if changed is not None:
                changed[rows] |= (loss > 0) * np.uint8(0xFF)
            part -= loss

        for step in [partial(lower, at) for at in range(0, len(usage), self._SCAN_ROWS)]:
            retry(step)  # from the start, the earlier rows would be lowered twice

    def lowest(self, least: int, most: int, order: str, spared: Array) -> Array:
        """The keys of the `most` lowest-ranked rows, without `spared` unless `least` needs them.

        `spared` keys were written in this step. Ties go by key, never by slot, so a store that was
        restored in another order chooses the same.
        """
        xp, bits = self.device.xp, _ROTATIONS[order]
        slots, ranks = self._lowest(most, bits, None)
        recency = ranks >> COUNT_BITS if order == "lru" else ranks
        if len(spared) and (recency >> STEP_SHIFT - COUNT_BITS & MAX_STEP).max() == self.step:
            eligible, found = xp.ones(len(self), bool), self.find(spared)
            eligible[found[found >= 0]] = False
            slots, _ = self._lowest(most, bits, eligible)
            if len(slots) < least:
                more, _ = self._lowest(least - len(slots), bits, ~eligible)
                slots = xp.concatenate([slots, more])
        return self._take("keys", slots)

    def _lowest(self, count: int, bits: int, eligible: Array | None) -> tuple[Array, Array]:
        xp = self.device.xp
        slots, ranks = self._candidates(count, bits, eligible)
        if len(slots) <= count:
            return slots, ranks
        edge = xp.partition(ranks, count - 1)[count - 1]
        chosen, tied = ranks < edge, xp.flatnonzero(ranks == edge)
        room = count - int(xp.count_nonzero(chosen))
        lots = self._take("keys", slots[tied]) * SCRAMBLE
        chosen[tied] = lots <= xp.partition(lots, room - 1)[room - 1]
        positions = xp.flatnonzero(chosen)
        return slots[positions], ranks[positions]

    def _candidates(self, count: int, bits: int, eligible: Array | None) -> tuple[Array, Array]:
        """All eligible rows up to a rank that a sample suggests: `count` or more, if there are."""
        xp, spaced = self.device.xp, slice(None, None, len(self) // _SAMPLE_ROWS | 1)
        sample, lots = self.column("usage")[spaced], self.column("keys")[spaced] * SCRAMBLE
        sample = sample >> bits | sample << (-bits % 64)
        expected = count * len(sample) / len(self)
        at = int(expected + 3 * math.sqrt(expected)) + 1
        while True:
            rank, lot = 2**64 - 1, 2**63 - 1
            if at < len(sample):
                rank = int(xp.partition(sample, at)[at])
                lot = int(xp.sort(lots[sample == rank])[at - int(xp.count_nonzero(sample < rank))])
            slots, ranks = self._ranked_up_to(bits, rank, lot)
            if eligible is not None:
                slots, ranks = slots[eligible[slots]], ranks[eligible[slots]]
            if len(slots) >= count or at >= len(sample):
                return slots, ranks
            at *= 4
