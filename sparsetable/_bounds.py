"""What keeps an EmbeddingTable bounded: admission, eviction and expiry, above any local store."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from sparsetable._store.base import MAX_COUNT, MAX_STEP, MAX_TICK, Array, Gradient, Layout, Rule
from sparsetable._store.local import LocalStore
from sparsetable._store.whole import WORKING_BYTES, Step, retry, whole

SLACK = 32  # an eviction frees up to one row in this many, so that few calls need one
WAITING_PER_ROW = 4
WRITES_PER_HALVING = 10  # for each row of max_rows
# Between two steps, a write of max_rows / TICKS keys, or any one larger call, takes a tick. So a
# table that is only set and touched still knows which rows are recent.
TICKS = 16
_TICK = 2**32  # on the clock
_HALVED_CLOCK = (MAX_TICK + 1) // 2 * _TICK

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
        self.reports = False  # whether a call leaves the rows that it evicted in `gone`
        self.gone: Evicted | None = None

    # ---- Writes

    def apply(self, gradient: Gradient, rule: Rule) -> None:
        """Take a step, without the keys that have not yet been seen often enough."""
        if self.store.step == MAX_STEP:
            raise OverflowError(
                f"a table takes at most {MAX_STEP:,} steps; copy its rows to a new one"
            )
        taken, rest = (gradient, []) if self.admit_after == 1 else self._admit(gradient, rule)
        step = partial(self.store.apply, taken, rule)
        self._run(step, rest, gradient.keys, gradient.counts, is_step=True)

    def _admit(self, gradient: Gradient, rule: Rule) -> tuple[Gradient, list[Step]]:
        """The terms that take part in the step, and what then moves the counts."""
        store, waiting, xp = self.store, self.waiting, self.store.device.xp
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
        admitted = keys[ready]
        return gradient.take(xp.flatnonzero(takes_part)), [
            partial(store.write, admitted, None, earlier[ready]),
            partial(setattr, waiting, "step", store.step + 1),
            partial(waiting.erase, admitted),
            partial(waiting.write, keys[rest], None, counts[rest]),
        ]

    def write(self, write: Callable[[], _Result], keys: Array, counts: Array | None) -> _Result:
        """Run a write that gives `keys` rows without admission."""
        return self._run(write, self._forgetting(keys), keys, counts, is_step=False)

    def touch(self, keys: Array, counts: Array | None) -> None:
        found = self.store.has(keys)
        keys, counts = keys[found], None if counts is None else counts[found]
        self._run(partial(self.store.write, keys, None, counts), [], keys, counts, is_step=False)

    def _run(
        self,
        write: Callable[[], _Result],
        rest: list[Step],
        keys: Array,
        counts: Array | None,
        is_step: bool,
    ) -> _Result:
        """Run a write of `keys` and the `rest` of it, count it, and evict what is then too much."""
        store, limit = self.store, self.max_rows
        others, clock, writes = (
            self.admitted - len(store),
            0 if is_step else self.clock,
            self.writes,
        )
        store.set_tick(0 if is_step else min(1 + clock // _TICK, MAX_TICK))
        headroom = WORKING_BYTES * len(keys) if rest else 0

        def count() -> None:
            self.admitted, self.clock, self.writes = others + len(store), clock, writes

        rest.append(count)
        if limit is not None:
            occurrences = len(keys) if counts is None else int(counts.sum())
            clock += 0 if is_step else min(_TICK, _TICK * TICKS * occurrences // limit)
            writes += occurrences if self.order == "lfu" else 0
            rest += partial(self._enforce, limit, keys), partial(self._age, limit)
            headroom += self._headroom(limit, len(keys))
        return whole(store, write, *rest, headroom=headroom)

    def _age(self, limit: int) -> None:
        if self.clock >= MAX_TICK * _TICK:
            self.store.halve_ticks()
            self.clock = _HALVED_CLOCK
        if self.order == "lfu" and self.writes >= WRITES_PER_HALVING * limit:
            self.store.halve_counts()
            self.writes = 0

    # ---- Removals

    def erase(self, keys: Array) -> int:
        rest = self._forgetting(keys)
        headroom = WORKING_BYTES * len(keys) if rest else 0
        return len(whole(self.store, partial(self.store.erase, keys), *rest, headroom=headroom))

    def expire(self, older_than: int) -> int:
        step = self.store.step - older_than
        keys, waiting = self.store.older_than(step), self.waiting.older_than(step)
        rest = self._forgetting(waiting)
        whole(self.store, partial(self._evict, keys), *rest, headroom=WORKING_BYTES * len(waiting))
        return len(keys)

    def set_admit_after(self, count: int) -> None:
        self.store.require_writable()
        assign = partial(setattr, self, "admit_after", count)
        if count == 1:
            whole(self.waiting, self.waiting.clear, assign)
        else:
            assign()

    def set_max_rows(self, limit: int | None) -> None:
        self.store.require_writable()
        assign = partial(setattr, self, "max_rows", limit)
        if limit is None:
            assign()
        else:
            enforce = partial(self._enforce, limit, self.store.device.xp.empty(0, np.int64))
            whole(self.store, assign, enforce, headroom=self._headroom(limit, 0))

    def _forgetting(self, keys: Array) -> list[Step]:
        """What stops counting keys that were erased, or got a row by another way."""
        return [partial(self.waiting.erase, keys)] if len(self.waiting) else []

    def _headroom(self, limit: int, keys: int) -> int:
        """The bytes that eviction may need after a write of so many keys."""
        nbytes, layout = 0, self.store.layout
        row = layout.width * layout.read_dtype.itemsize * self.reports
        for store, most in (self.store, limit), (self.waiting, WAITING_PER_ROW * limit):
            if (excess := len(store) + keys - most) > 0:
                nbytes += (excess + most // SLACK + keys) * (WORKING_BYTES + row)
                nbytes += store.RANKING_BYTES * most
        return nbytes

    def _enforce(self, limit: int, batch: Array) -> None:
        """Evict down to the limits, the keys of `batch` last."""
        if len(self.waiting) > (most := WAITING_PER_ROW * limit):
            self.waiting.erase(_surplus(self.waiting, most, "lru", batch))
            self.waiting.trim(most)
        if len(self.store) > limit:
            self._evict(_surplus(self.store, limit, self.order, batch))
            self.store.trim(limit)

    def _evict(self, keys: Array) -> None:
        """`keys` are distinct, and all have rows."""
        gone = Evicted(keys, self.store.read(keys, "zeros")) if self.reports and len(keys) else None
        evicted = self.evicted + len(keys)
        retry(partial(self.store.erase, keys))
        self.evicted, self.gone = evicted, gone
