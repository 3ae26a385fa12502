"""What every store in one process shares, written in array operations on its columns."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from sparsetable._store.base import COUNT_BITS, MAX_COUNT, Array, Chunk, Column, Layout, Store

USAGE = Column((), np.dtype(np.uint64))
_SCAN_ROWS = 1 << 16  # a scan's temporaries stay in cache
_SAMPLE_ROWS = 4096
# A row's rank is its usage rotated right: (last step, count) for LRU, (count, last step) for LFU.
_ROTATIONS = {"lru": 0, "lfu": COUNT_BITS}


def fixed_columns(layout: Layout) -> dict[str, Column]:
    """The columns that do not depend on the optimizer."""
    columns = {"keys": Column((), np.dtype(np.int64)), "values": Column(layout.shape, layout.dtype)}
    return {**columns, "usage": USAGE} if layout.counted else columns


class LocalStore(Store):
    @abstractmethod
    def column(self, name: str) -> Array:
        """A view of one column, an entry for each row. It is good until the store next changes."""

    @abstractmethod
    def trim(self, rows: int) -> None:
        """Give back memory held for more than `rows`, where that is cheap or there is much."""

    @abstractmethod
    def _ranked_up_to(self, bits: int, ceiling: int) -> tuple[Array, Array]:
        """The slots whose usage, rotated right by `bits`, is at most `ceiling`; and those ranks."""

    def _matrix(self, name: str) -> Array:
        return self.column(name).reshape(len(self), math.prod(self.columns[name].shape))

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
            yield {name: self.column(name)[at : at + size] for name in names}

    def restore(self, chunk: Chunk) -> None:
        keys, start = chunk["keys"], len(self)
        self.write(keys, chunk["values"].reshape(len(keys), self.layout.width))
        slots = None if len(self) - start == len(keys) else self.find(keys)
        for name in chunk.keys() - {"keys", "values"}:
            target = self._matrix(name)
            rows = chunk[name].reshape(len(keys), target.shape[1])
            if slots is None:
                target[start:] = rows
            else:
                self.device.copy_rows(rows, slots, target, gather=False)

    # ---- Choosing rows by usage

    def older_than(self, step: int) -> Array:
        """The keys last written before `step`."""
        return self.column("keys")[self.column("usage") < max(step, 0) << COUNT_BITS]

    def halve_counts(self) -> None:
        """Halve every count, rounding up."""
        usage = self.column("usage")
        for at in range(0, len(usage), _SCAN_ROWS):
            part = usage[at : at + _SCAN_ROWS]
            part -= (part & MAX_COUNT) >> 1

    def lowest(self, least: int, most: int, order: str, spared: Array) -> Array:
        """The keys of the `most` lowest-ranked rows, without `spared` unless `least` needs them.

        `spared` keys were written in this step. Ties go by key, never by slot, so a store that was
        restored in another order chooses the same.
        """
        xp, bits = self.device.xp, _ROTATIONS[order]
        slots, ranks = self._lowest(most, bits, None)
        newest = ranks.max() >> COUNT_BITS if order == "lru" else (ranks << bits).max() >> bits
        if len(spared) and newest == self.step:
            eligible, found = xp.ones(len(self), bool), self.find(spared)
            eligible[found[found >= 0]] = False
            slots, _ = self._lowest(most, bits, eligible)
            if len(slots) < least:
                more, _ = self._lowest(least - len(slots), bits, ~eligible)
                slots = xp.concatenate([slots, more])
        return self._keys_at(slots)

    def _keys_at(self, slots: Array) -> Array:
        return self.device.copy_rows(self._matrix("keys"), slots, None, gather=True)[:, 0]

    def _lowest(self, count: int, bits: int, eligible: Array | None) -> tuple[Array, Array]:
        xp = self.device.xp
        slots, ranks = self._candidates(count, bits, eligible)
        if len(slots) <= count:
            return slots, ranks
        edge = xp.partition(ranks, count - 1)[count - 1]
        chosen, tied = ranks < edge, xp.flatnonzero(ranks == edge)
        room = count - int(xp.count_nonzero(chosen))
        # Scrambled, since small ids are often the popular ones. An odd factor keeps them distinct.
        lots = self._keys_at(slots[tied]) * -0x61C8864680B583EB
        chosen[tied] = lots <= xp.partition(lots, room - 1)[room - 1]
        positions = xp.flatnonzero(chosen)
        return slots[positions], ranks[positions]

    def _candidates(self, count: int, bits: int, eligible: Array | None) -> tuple[Array, Array]:
        """All eligible rows up to a rank that a sample suggests: `count` or more, if there are."""
        sample = self.column("usage")[:: len(self) // _SAMPLE_ROWS | 1]
        sample = self.device.xp.sort(sample >> bits | sample << (-bits % 64))
        expected = count * len(sample) / len(self)
        at = int(expected + 3 * math.sqrt(expected)) + 1
        while True:
            ceiling = int(sample[at]) if at < len(sample) else 2**64 - 1
            slots, ranks = self._ranked_up_to(bits, ceiling)
            if eligible is not None:
                slots, ranks = slots[eligible[slots]], ranks[eligible[slots]]
            if len(slots) >= count or at >= len(sample):
                return slots, ranks
            at *= 4
