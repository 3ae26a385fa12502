"""What keeps an EmbeddingTable bounded: admission, eviction and expiry, above any local store."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from sparsetable._store.base import MAX_COUNT, MAX_STEP, MAX_TICK, Array, Gradient, Layout, Rule
from sparsetable._store.local import LocalStore

SLACK = 32  # an eviction frees up to one row in this many, so that few calls need one
WAITING_PER_ROW = 4
WRITES_PER_HALVING = 10  # for each row of max_rows
# Between two steps, a write of max_rows / TICKS keys, or any one larger call, takes a tick. So a
# table that is only set and touched still knows which rows are recent.
TICKS = 16
_TICK = 2**32  # on the clock
_WORKING_BYTES = 200  # for each key that is ranked and erased

_Result = TypeVar("_Result")


class Evicted(NamedTuple):
    keys: Array
    rows: Array


def _surplus(store: LocalStore, limit: int, order: str, batch: Array) -> Array:
    """The keys to erase, from a store that is over its limit."""
    excess = len(store) - limit
    return store.lowest(excess, excess + limit // SLACK, order, batch)


class Bounds:
    """The policies and their state. Every method needs the store's write lock."""

    COUNTERS = ("admitted", "evicted", "writes", "clock")

    def __init__(self, store: LocalStore) -> None:
        self.store = store
        # Keys that have no row yet: only their usage is kept.
        self.waiting = store.device.new_store(Layout((0,), np.dtype(np.uint8), counted=True))
        self.admit_after = 1
        self.max_rows: int | None = None
        self.order = "lru"
        self.admitted = self.evicted = 0
        self.writes = 0  # since counts were last halved
        self.clock = 0  # since the last step

    def apply(self, gradient: Gradient, rule: Rule) -> None:
        """Take a step, without the keys that have not yet been seen often enough."""
        store, waiting, xp = self.store, self.waiting, self.store.device.xp
        if store.step == MAX_STEP:
            raise OverflowError(
                f"a table takes at most {MAX_STEP:,} steps; copy its rows to a new one"
            )
        store.set_tick(0)
        if self.admit_after == 1:
            return store.apply(gradient, rule)
        store.check(gradient, rule)  # a bad gradient is refused even where it would be dropped
        takes_part = store.has(gradient.keys)
        absent = xp.flatnonzero(~takes_part)
        keys, inverse, counts = store.device.distinct(
            gradient.keys[absent], None if gradient.counts is None else gradient.counts[absent]
        )
        earlier = (waiting.gather(keys, ["usage"])["usage"] & MAX_COUNT).astype(np.int64)
        is_ready = earlier + counts >= self.admit_after
        takes_part[absent] = is_ready[inverse]
        ready, rest = xp.flatnonzero(is_ready & (earlier > 0)), xp.flatnonzero(~is_ready)
        waiting.reserve(len(waiting) + int(xp.count_nonzero(earlier[rest] == 0)))

        store.apply(gradient.take(xp.flatnonzero(takes_part)), rule)
        store.write(keys[ready], None, earlier[ready])
        waiting.step = store.step
        waiting.erase(keys[ready])
        waiting.write(keys[rest], None, counts[rest])

    def run(
        self, write: Callable[[], _Result], keys: Array, counts: Array | None, report: bool
    ) -> tuple[_Result, Evicted | None]:
        """Run a write of `keys`, count it, and evict what is then too much."""
        store = self.store
        rows, step, version = len(store), store.step, store.version
        store.set_tick(min(1 + self.clock // _TICK, MAX_TICK))
        try:
            # Held during the write and free after it, so memory runs out first or not at all.
            headroom = self._headroom(len(keys), report)
            result = write()
            del headroom
            self.admitted += len(store) - rows
            evicted = self.enforce(keys, report)
            self._age(keys, counts, store.step > step)
        except MemoryError as error:
            if store.version == version:
                raise
            raise MemoryError(
                "the call took effect, so do not repeat it, but memory ran out while evicting; "
                "the next write evicts what is left over"
            ) from error
        return result, evicted

    def _headroom(self, keys: int, report: bool) -> Array | None:
        """Untouched memory, as much as admission and eviction need after a write."""
        nbytes = _WORKING_BYTES * keys * (self.admit_after > 1)
        if self.max_rows is not None:
            row = self.store.layout.width * self.store.layout.read_dtype.itemsize * report
            for store, limit in (self.store, self.max_rows), (self.waiting, self._waiting_limit):
                if (excess := len(store) + keys - limit) > 0:
                    nbytes += (excess + limit // SLACK + keys) * (_WORKING_BYTES + row)
                    nbytes += store.RANKING_BYTES * limit
        return self.store.device.xp.empty(nbytes, np.uint8) if nbytes else None

    @property
    def _waiting_limit(self) -> int:
        return WAITING_PER_ROW * (self.max_rows or 0)

    def _age(self, keys: Array, counts: Array | None, stepped: bool) -> None:
        if stepped:
            self.clock = 0
        if self.max_rows is None:
            return
        writes = len(keys) if counts is None else int(counts.sum())
        if not stepped:
            self.clock += min(_TICK, _TICK * TICKS * writes // self.max_rows)
        if self.clock >= MAX_TICK * _TICK:
            self.store.halve_ticks()
            self.clock = (MAX_TICK + 1) // 2 * _TICK
        if self.order == "lfu":
            self.writes += writes
            if self.writes >= WRITES_PER_HALVING * self.max_rows:
                self.store.halve_counts()
                self.writes = 0

    def enforce(self, batch: Array, report: bool) -> Evicted | None:
        """Evict down to the limits, the keys of `batch` last."""
        if self.max_rows is None:
            return None
        if len(self.waiting) > (limit := self._waiting_limit):
            self.waiting.erase(_surplus(self.waiting, limit, "lru", batch))
            self.waiting.trim(limit)
        if len(self.store) <= self.max_rows:
            return None
        evicted = self._evict(_surplus(self.store, self.max_rows, self.order, batch), report)
        self.store.trim(self.max_rows)
        return evicted

    def expire(self, older_than: int, report: bool) -> tuple[int, Evicted | None]:
        step = self.store.step - older_than
        keys, waiting = self.store.older_than(step), self.waiting.older_than(step)
        evicted = self._evict(keys, report)
        self.waiting.erase(waiting)
        return len(keys), evicted

    def forget(self, keys: Array) -> None:
        """Stop counting keys that were erased, or got a row by another way."""
        if len(self.waiting):
            self.waiting.erase(keys)

    def _evict(self, keys: Array, report: bool) -> Evicted | None:
        evicted = Evicted(keys, self.store.read(keys, "zeros")) if report and len(keys) else None
        self.evicted += len(self.store.erase(keys))
        return evicted
