"""Where each row of a spilled store is, and its moves. None of them changes what the store holds.

The directory is a store that has every key and its usage. A step of cached rows does not touch it:
the cache's "usage" is what the directory has yet to hear of.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from sparsetable._store.base import COUNT_BITS, MAX_COUNT, Array, Chunk, Device, Layout, counts_of
from sparsetable._store.futures import Background, at_once
from sparsetable._store.spill.backing import Backing
from sparsetable._store.spill.cache import Cache
from sparsetable._store.spill.log import Log
from sparsetable._store.spill.media import Medium

_SLACK = 32  # up to this part of the cache is freed at once, so that few small calls write
_MOST_SLACK = 1024


class Absent(NamedTuple):
    """The distinct keys of a batch that are not in the cache."""

    spilled: Array
    slots: Array  # theirs, in the directory
    new: Array


class Tiers:
    """The caller holds the lock: for writing, wherever rows may move."""

    def __init__(self, layout: Layout, device: Device, cache_rows: int, medium: Medium) -> None:
        self.directory = device.new_store(Layout((), np.dtype(np.uint32), counted=layout.counted))
        self.cache, self._device = Cache(layout, device, cache_rows), device
        self.backing = Backing(self.directory, Log(medium, layout.columns))
        self.hits = self.misses = 0
        self.is_settled = True  # whether the directory has all the usage

    # ---- Moving rows

    def use(self, keys: Array, is_counted: bool = True) -> Absent:
        """Until the next use, these keys' rows stay in the cache."""
        positions = self.cache.use(keys)
        self.hits += is_counted * (len(keys) - len(positions))
        if not len(positions):
            return Absent(positions, positions, positions)
        keys = self._device.distinct(keys[positions])[0]
        is_listed = (slots := self.directory.find(keys)) >= 0
        return Absent(keys[is_listed], slots[is_listed], keys[~is_listed])

    def fetch(self, absent: Absent, is_counted: bool = True) -> Callable[[], Chunk]:
        """As `Backing.fetch`. While it lives, other fetches borrow its records."""
        self.misses += is_counted * len(absent.spilled)
        return self.backing.fetch(absent.spilled, absent.slots, is_shared=True)

    def bring(self, absent: Absent, others: int = 0, is_counted: bool = True) -> None:
        """Put the spilled rows in the cache, with room for `others`."""
        # First, since making room may move their records, which an earlier fetch has read.
        fetch = self.fetch(absent, is_counted) if len(absent.spilled) else None
        self.make_room(len(absent.spilled) + others)
        if fetch is not None:
            self.cache.admit(fetch())

    def make_room(self, rows: int) -> None:
        cache = self.cache
        if (excess := len(cache.store) + rows - cache.limit) > 0:
            self._spill(max(excess, min(cache.limit // _SLACK, _MOST_SLACK)))
        if rows or excess > 0:
            cache.expect(rows)

    def _spill(self, count: int) -> None:
        cached, backing = self.cache.store, self.backing
        while count and len(slots := self.cache.least_recent(min(count, backing.chunk_rows))):
            listed = self.directory.find(keys := cached.take("keys", slots))
            self._settle(slots, listed)
            if len(dirty := self._device.xp.flatnonzero(cached.changed()[slots])):
                backing.compact(len(dirty))
                backing.write(
                    cached.rows_at(backing.log.format.columns, slots[dirty]), listed[dirty]
                )
            self.cache.remove(keys)
            count -= len(slots)

    # ---- Usage

    def _settle(self, slots: Array, listed: Array) -> None:
        """Move the usage of some cached rows to the directory, where they are at `listed`."""
        if not self.is_settled:
            news, usage = self.cache.store.column("usage"), self.directory.column("usage")
            merged = self._merged(self.directory.take("usage", listed), own := news[slots])
            self.cache.store.changed()[slots[own != 0]] = 1
            usage[listed], news[slots] = merged, 0

    def settle_all(self) -> None:
        """It takes the lock itself, so the caller may be only frozen."""
        if self.is_settled:
            return
        with self.directory.lock.writing:
            cached = self.cache.store
            for at in range(0, len(cached), cached.SCAN_ROWS):
                news = cached.column("usage")[at : at + cached.SCAN_ROWS]
                slots = at + self._device.xp.flatnonzero(news)
                self._settle(slots, self.directory.find(cached.take("keys", slots)))
            self.is_settled = True

    def _merged(self, usage: Array, news: Array) -> Array:
        xp = self._device.xp
        count = xp.minimum(counts_of(usage) + counts_of(news), MAX_COUNT)
        return xp.maximum(usage, news) >> COUNT_BITS << COUNT_BITS | count

    # ---- Reading rows where they are

    def gather(self, keys: Array, names: Iterable[str]) -> Chunk:
        """As `Store.gather`."""
        names, cached, chunk = list(names), self.cache.store, {"keys": keys}
        if "usage" in names:
            usage, news = (s.gather(keys, ["usage"])["usage"] for s in (self.directory, cached))
            chunk["usage"] = self._merged(usage, news)
        if stored := [name for name in names if name not in chunk]:
            slots = self.directory.find(keys)
            at = self._device.xp.flatnonzero((slots >= 0) & ~cached.has(keys))
            fetched = self.backing.fetch(keys[at], slots[at])()
            chunk |= cached.gather(keys, stored)
            for name in stored:
                chunk[name][at] = self._device.asarray(fetched[name])
        return {name: chunk[name] for name in names}

    def stream(
        self, names: Sequence[str], size: int, where: Callable[[Any], Array] | None
    ) -> Iterator[Chunk]:
        """As `Store.stream`: the log from end to end, a chunk ahead, and then the cache."""
        directory, cached, coming = self.directory, self.cache.store, deque[Future[Chunk]]()
        for slots in self.backing.slots_in_order():
            slots = slots if where is None else slots[where(slots)]
            is_spilled = ~cached.has(keys := directory.take("keys", slots))
            keys, slots = keys[is_spilled], slots[is_spilled]
            for at in range(0, len(keys), size):
                coming.append(
                    self._start_reading(keys[at : at + size], slots[at : at + size], names)
                )
                if len(coming) > 1:
                    yield coming.popleft().result()
        if coming:
            yield coming.pop().result()
        for at in range(0, len(cached), size):
            keys = cached.span("keys", at, min(at + size, len(cached)), copy=True)
            if len(keys := keys if where is None else keys[where(directory.find(keys))]):
                yield self.gather(keys, names)

    def _start_reading(self, keys: Array, slots: Array, names: Sequence[str]) -> Future[Chunk]:
        """`gather`, for keys that are spilled."""
        known, asarray = {"keys": keys}, self._device.asarray
        if "usage" in names:
            known["usage"] = self.directory.take("usage", slots)

        def finish(fetched: Chunk) -> Chunk:
            return {n: known[n] if n in known else asarray(fetched[n]) for n in names}

        if known.keys() >= set(names):
            return at_once(finish, {})
        return Background(self.backing.fetch(keys, slots), finish)
