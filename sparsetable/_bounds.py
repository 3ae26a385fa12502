"""What keeps an EmbeddingTable bounded: admission, eviction and expiry, above any local store."""

from typing import NamedTuple

import numpy as np

from sparsetable._store.base import MAX_COUNT, Array, Gradient, Layout, Rule
from sparsetable._store.local import LocalStore

SLACK = 32  # an eviction frees up to one row in this many, so that few calls need one
WAITING_PER_ROW = 4
WRITES_PER_HALVING = 10  # for each row of max_rows


class Evicted(NamedTuple):
    keys: Array
    rows: Array


def _surplus(store: LocalStore, limit: int, order: str, batch: Array) -> Array:
    """The keys to erase, from a store that is over its limit."""
    excess = len(store) - limit
    return store.lowest(excess, excess + limit // SLACK, order, batch)


class Bounds:
    """The policies and their state. Every method needs the store's write lock."""

    COUNTERS = ("admitted", "evicted", "writes")

    def __init__(self, store: LocalStore) -> None:
        self.store = store
        # Keys that have no row yet: only their usage is kept.
        self.waiting = store.device.new_store(Layout((0,), np.dtype(np.uint8), counted=True))
        self.admit_after = 1
        self.max_rows: int | None = None
        self.order = "lru"
        self.admitted = self.evicted = 0
        self.writes = 0  # since counts were last halved

    def apply(self, gradient: Gradient, rule: Rule) -> None:
        """Take a step, without the keys that have not yet been seen often enough."""
        store, waiting, xp = self.store, self.waiting, self.store.device.xp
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

    def after_write(
        self, keys: Array, counts: Array | None, rows_before: int, report: bool
    ) -> Evicted | None:
        """Count a write of `keys`, and evict what is then too much."""
        self.admitted += len(self.store) - rows_before
        if self.max_rows is None:
            return None
        evicted = self.enforce(keys, report)
        if self.order == "lfu":
            self.writes += len(keys) if counts is None else int(counts.sum())
            if self.writes >= WRITES_PER_HALVING * self.max_rows:
                self.store.halve_counts()
                self.writes = 0
        return evicted

    def enforce(self, batch: Array, report: bool) -> Evicted | None:
        """Evict down to the limits, the keys of `batch` last."""
        if self.max_rows is None:
            return None
        if len(self.waiting) > (limit := WAITING_PER_ROW * self.max_rows):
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
