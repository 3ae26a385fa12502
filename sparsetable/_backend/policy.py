"""Admission, eviction and expiry, as plans for a store and for its keys that wait for a row.

Everything here needs the store's write lock. A `Change` is planned in full before any of it is
committed, so running out of memory leaves the table as it was.
"""

from dataclasses import dataclass

import numpy as np

from sparsetable._backend import eviction
from sparsetable._backend.changes import ChangeLog
from sparsetable._backend.config import Counters, TableConfig
from sparsetable._store import CPU
from sparsetable._store.base import (
    MAX_TICK,
    Array,
    Chunk,
    Gradient,
    Plan,
    Rule,
    counts_of,
    join_chunks,
)

SLACK = 32  # an eviction frees up to one row in this many, so that few calls need one
WAITING_PER_ROW = 4
WRITES_PER_HALVING = 10  # for each row of max_rows
# Between two steps, a write of max_rows / TICKS keys, or any one larger call, takes a tick. So a
# table that is only set and touched still knows which rows are recent.
TICKS = 16
FIRST_TICK = 1  # a step's is 0
_TICK = 2**32  # one tick, in the units of `Counters.clock`
_LAST_CLOCK = MAX_TICK * _TICK
_HALVED_CLOCK = (MAX_TICK + 1) // 2 * _TICK


def tick_of(counters: Counters) -> int:
    """What a write that is not a step records in its rows' usage."""
    return min(FIRST_TICK + counters.clock // _TICK, MAX_TICK)


def is_idle(config: TableConfig, counters: Counters, rows: int) -> bool:
    """Whether a step that leaves at most `rows` has nothing to admit, evict or count."""
    has_room = config.max_rows is None or rows <= config.max_rows
    return has_room and config.admit_after == 1 and config.evict == "lru" and not counters.clock


def after_idle_write(
    config: TableConfig, counters: Counters, rows: int, keys: Array, counts: Array | None
) -> Counters | None:
    """The counters after a write that leaves at most `rows`; None if it must evict or age rows."""
    after, limit = _counted(config, counters, keys, counts, False), config.max_rows
    if limit is None:
        return after
    is_due = after.clock >= _LAST_CLOCK or after.writes >= WRITES_PER_HALVING * limit
    return None if is_due or rows > limit else after


def _counted(
    config: TableConfig, counters: Counters, keys: Array, counts: Array | None, is_step: bool
) -> Counters:
    limit, writes, clock = config.max_rows, counters.writes, 0 if is_step else counters.clock
    if limit is not None and (not is_step or config.evict == "lfu"):
        occurrences = len(keys) if counts is None else int(counts.sum())
        if not is_step:
            clock += min(_TICK, _TICK * TICKS * occurrences // limit)
        if config.evict == "lfu":
            writes += occurrences
    if clock == counters.clock and writes == counters.writes:
        return counters
    return Counters._make((*counters[:-2], writes, clock))


@dataclass(slots=True)
class Edit:
    """What a change does to one store: a write, and then an erasure."""

    log: ChangeLog
    write: Plan | None = None
    erase: Plan | None = None
    trim_to: int | None = None

    @property
    def is_current(self) -> bool:
        first = self.erase if self.write is None else self.write
        return first is None or self.log.store.is_current(first)

    @property
    def size(self) -> int:
        """The store's rows after the write."""
        return len(self.log.store) if self.write is None else self.write.size

    def plan_erase(self, keys: Array) -> None:
        self.erase = self.log.store.plan_erase(keys, self.write)

    def plan_removal(self, keys: Array) -> None:
        """`plan_erase` of distinct keys that are all there."""
        self.erase = self.log.store.plan_removal(keys, self.write)

    def commit(self) -> None:
        if self.write is not None:
            self.log.store.run(self.write)
        if self.erase is not None:
            self.log.note_erased(self.log.store.run(self.erase))


@dataclass(slots=True)
class Change:
    """One call's change to a table: build it with the `plan_` methods, and then `commit` it."""

    config: TableConfig
    counters: Counters
    rows: Edit
    waiting: Edit
    evicted: Chunk | None = None

    @property
    def is_current(self) -> bool:
        return self.rows.is_current and self.waiting.is_current

    def plan_step(self, gradient: Gradient, rule: Rule) -> None:
        """A step, without the keys that have not yet been seen often enough."""
        store = self.rows.log.store
        if self.config.admit_after == 1:
            self.rows.write = store.plan_step(gradient, rule)
        else:
            checked = store.check(gradient, rule)  # refused even where it would be dropped
            if store.device is CPU:
                self.rows.write = store.plan_step(self._plan_admission(checked), rule)
            else:
                admitted, absent = self._plan_summed_admission(checked)
                self.rows.write = store.plan_checked_step(admitted, rule, absent)
        self._plan_bounds(gradient.keys, gradient.counts, is_step=True)

    def _plan_admission(self, gradient: Gradient) -> Gradient:
        """Returns the terms that take part in the step."""
        store, waiting = self.rows.log.store, self.waiting.log.store
        xp, counts = store.device.xp, gradient.counts
        takes_part = store.has(gradient.keys)
        absent = xp.flatnonzero(~takes_part)
        keys, inverse, now = store.device.distinct(
            gradient.keys[absent], None if counts is None else counts[absent]
        )
        earlier = counts_of(waiting.gather(keys, ["usage"])["usage"]).astype(np.int64)
        is_ready = earlier + now >= self.config.admit_after
        takes_part[absent] = is_ready[inverse]
        ready, rest = xp.flatnonzero(is_ready & (earlier > 0)), xp.flatnonzero(~is_ready)
        waiting.step = store.step + 1
        self.waiting.write = waiting.plan_write(keys[rest], None, now[rest])
        self._plan_waiting_erasure(keys[ready], keys)
        if len(ready):  # one term of each such key also stands for its earlier occurrences
            lasts = xp.empty((len(keys), 1), np.int64)
            store.device.copy_rows(absent[:, None], inverse, lasts, gather=False)
            counts = xp.ones(len(takes_part), np.int64) if counts is None else counts.copy()
            counts[lasts[ready, 0]] += earlier[ready]
        return gradient._replace(counts=counts).take(xp.flatnonzero(takes_part))

    def _plan_summed_admission(self, summed: Gradient) -> tuple[Gradient, int]:
        """The same in one wait for a GPU, and how many of those keys get a row.

        It looks for every key among the waiting, which on the CPU would cost more than it saves.
        """
        store, waiting = self.rows.log.store, self.waiting.log.store
        device, keys = store.device, summed.keys
        now: Array = summed.counts
        is_absent = ~store.has(keys)
        earlier = counts_of(waiting.gather(keys, ["usage"])["usage"]).astype(np.int64) * is_absent
        totals = earlier + now
        waits = is_absent & (totals < self.config.admit_after)
        is_ready = ~waits & (earlier > 0)
        masks = waits, is_ready, is_absent, waits & ~waiting.has(keys)
        left, ready, absent, unseen = map(int, device.fetch(*map(device.xp.count_nonzero, masks)))
        rest, waiting.step = device.positions(waits, left), store.step + 1
        self.waiting.write = waiting.plan_insert(keys[rest], now[rest], unseen)
        self._plan_waiting_erasure(keys[device.positions(is_ready, ready)], keys)
        admitted = summed._replace(counts=totals).take(device.positions(~waits, len(keys) - left))
        return admitted, absent - left

    def plan_write(self, write: Plan, keys: Array, counts: Array | None) -> None:
        """A write that gives `keys` rows without admission."""
        self.rows.write = write
        self._plan_forgetting(keys)
        self._plan_bounds(keys, counts, is_step=False)

    def plan_expiry(self, older_than: int) -> None:
        store = self.rows.log.store
        step = store.step - older_than
        if len(waiting := self.waiting.log.store):
            self.waiting.plan_erase(eviction.older_than(waiting, step))
        keys = eviction.older_than(store, step)
        self._plan_eviction(store.find(keys) if self.config.returns_evicted else None, keys)

    def plan_limits(self) -> None:
        """Bring the rows and the waiting keys within the limits of a new config."""
        waiting = self.waiting.log.store
        if self.config.admit_after == 1:
            self._plan_forgetting(waiting.column("keys").copy())
            self.waiting.trim_to = 0
        else:
            self._plan_waiting_erasure(waiting.column("keys")[:0], None)
        self._plan_surplus(None)

    def _plan_forgetting(self, keys: Array) -> None:
        """Stop counting keys that are erased, or get a row by another way."""
        if len(self.waiting.log.store):
            self.waiting.plan_erase(keys)

    def _plan_waiting_erasure(self, admitted: Array, spared: Array | None) -> None:
        """The keys that stop waiting: those `admitted`, and the oldest if too many are left."""
        store, keys = self.waiting.log.store, admitted
        if self.config.max_rows is not None:
            most = WAITING_PER_ROW * self.config.max_rows
            if (excess := self.waiting.size - len(admitted) - most) > 0:
                oldest = store.take(
                    "keys", eviction.lowest(store, excess + most // SLACK, "lru", spared)
                )
                keys, self.waiting.trim_to = store.device.xp.concatenate([admitted, oldest]), most
        if len(keys):
            self.waiting.plan_removal(keys)

    def _plan_bounds(self, keys: Array, counts: Array | None, is_step: bool) -> None:
        """Count a write of `keys`, and evict what is then too much."""
        self.counters = _counted(self.config, self.counters, keys, counts, is_step)
        self._plan_surplus(keys)

    def _plan_surplus(self, spared: Array | None) -> None:
        limit, store = self.config.max_rows, self.rows.log.store
        if limit is not None and (excess := self.rows.size - limit) > 0:
            slots = eviction.lowest(store, excess + limit // SLACK, self.config.evict, spared)
            self._plan_eviction(slots, store.take("keys", slots))
            self.rows.trim_to = limit

    def _plan_eviction(self, slots: Array, keys: Array) -> None:
        store = self.rows.log.store
        if self.config.returns_evicted and len(keys):
            self.evicted = store.rows_at(store.columns, slots)
        self.rows.plan_removal(keys)
        self.counters = self.counters._replace(evicted=self.counters.evicted + len(keys))

    # ---- Committing

    def commit(self) -> None:
        self.rows.commit()
        self.waiting.commit()
        try:
            if self.rows.trim_to is not None:
                self._trim(self.rows, self.rows.trim_to, self.config.evict)
            if self.waiting.trim_to is not None:
                self._trim(self.waiting, self.waiting.trim_to, "lru")
            if self.config.max_rows is not None and self.rows.write is not None:
                self._age(self.config.max_rows)
        except (MemoryError, OSError):
            pass  # the call has taken effect, and the next write does what is left

    def _trim(self, edit: Edit, limit: int, order: str) -> None:
        """A call with more keys than the limit loses some of its own, by the ranks it gave them."""
        store = edit.log.store
        if len(store) > limit:
            slots = eviction.lowest(store, len(store) - limit, order)
            keys, is_rows = store.take("keys", slots), edit is self.rows
            evicted = self.evicted
            if is_rows and self.config.returns_evicted:
                own = store.rows_at(store.columns, slots)
                evicted = join_chunks([evicted, own], store.device.xp)
            edit.log.note_erased(store.run(store.plan_removal(keys)))
            if is_rows:
                self.evicted = evicted
                self.counters = self.counters._replace(evicted=self.counters.evicted + len(keys))
        store.trim(limit)

    def _age(self, limit: int) -> None:
        store = self.rows.log.store
        if self.counters.clock >= _LAST_CLOCK:
            eviction.halve_ticks(store)
            self.counters = self.counters._replace(clock=_HALVED_CLOCK)
        if self.config.evict == "lfu" and self.counters.writes >= WRITES_PER_HALVING * limit:
            eviction.halve_counts(store)
            self.counters = self.counters._replace(writes=0)
