"""The rows that are on the device, and the choice of those that leave."""

from contextlib import suppress

import numpy as np

from sparsetable._store.base import Array, Chunk, Device, Layout

_CANDIDATES = 8  # rows that are looked at for each that leaves
_LEAST_WINDOW = 4096
_MOST_REMEMBERED = 1 << 20  # keys


class Cache:
    """An ordinary store, in which a row's "changed" says that the log lacks it as it is now.

    It is close to LRU: a hand goes round the slots, and takes the least recent of those it passes.
    """

    def __init__(self, layout: Layout, device: Device, limit: int) -> None:
        self.store, self.limit, self._xp = device.new_store(layout), limit, device.xp
        with device.active():
            self.store.changed(add=True)
            self._stamps = self._xp.zeros(1, np.uint32)  # each row's last call, and one for slot -1
        self._now = self._hand = 0
        # The last call's keys, if it found them all, since an update mostly has those of a lookup.
        self._last_hit: tuple[Array, object] = None, None

    @property
    def nbytes(self) -> int:
        return int(self.store.nbytes + self._stamps.nbytes)

    def use(self, keys: Array) -> Array:
        """Note a call's use of these keys. Returns the positions of those that are absent."""
        xp, (last, when) = self._xp, self._last_hit
        if when == (self._now, self.store.removals) and xp.array_equal(last, keys):
            return xp.empty(0, np.int64)
        self._now = now = (self._now + 1) % 2**32
        self._stamps[slots := self.store.find(keys)] = now
        absent = xp.flatnonzero(slots < 0)
        if not len(absent) and len(keys) <= _MOST_REMEMBERED:
            self._last_hit = keys.copy(), (now, self.store.removals)
        return absent

    def least_recent(self, count: int) -> Array:
        """Up to `count` slots that the last call did not use."""
        xp, size = self._xp, len(self.store)
        window = min(max(_CANDIDATES * count, _LEAST_WINDOW), size)
        while True:
            start = min(self._hand, size - window)
            ages = np.uint32(self._now) - self._stamps[start : start + window]
            if (unused := int(xp.count_nonzero(ages))) >= count or window == size:
                break
            window = min(4 * window, size)
        self._hand = (start + window) % max(size, 1)
        if unused <= count:
            return start + xp.flatnonzero(ages)
        edge = xp.partition(ages, window - count)[window - count]
        older = xp.flatnonzero(ages > edge)
        return start + xp.concatenate([older, xp.flatnonzero(ages == edge)[: count - len(older)]])

    def remove(self, keys: Array) -> None:
        """They are distinct and present."""
        store, size = self.store, len(self.store) - len(keys)
        movers, stamps = store.span("keys", size, len(store), copy=True), self._stamps
        store.run(store.plan_erase(keys))
        moved = self._xp.flatnonzero((slots := store.find(movers)) >= 0)
        stamps[slots[moved]] = stamps[size + moved]

    def expect(self, count: int) -> None:
        """This many rows are about to be added, by the last call."""
        size, needed = len(self.store), len(self.store) + count + 1
        if not needed <= len(self._stamps) <= 2 * max(needed, self.limit):
            stamps = self._xp.zeros(max(needed, min(2 * needed, self.limit + 1)), np.uint32)
            stamps[:size], self._stamps = self._stamps[:size], stamps
        self._stamps[size : needed - 1] = self._now
        if self.store.capacity > 2 * max(needed, self.limit, _LEAST_WINDOW):  # after a large batch
            with suppress(MemoryError):
                self.store.trim(max(needed, self.limit))

    def clear(self) -> None:
        stamps = self._xp.zeros(1, np.uint32)
        self.store.clear()
        self._stamps = stamps

    def admit(self, chunk: Chunk) -> None:
        """Add rows from the log."""
        store, size = self.store, len(self.store)
        chunk = {name: store.device.asarray(rows) for name, rows in chunk.items()}
        if store.layout.counted:
            chunk["usage"] = self._xp.zeros(len(chunk["keys"]), np.uint64)
        store.put(chunk)
        store.changed()[size:] = 0
