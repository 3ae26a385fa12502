"""The backend whose rows are in this process, on one device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from sparsetable._backend.config import LIMITS, Counters, TableConfig, next_rule
from sparsetable._backend.interface import Outcome, Stats, empty_error, removed_error
from sparsetable._backend.policy import Change, Edit, after_idle_write, is_idle, tick_of
from sparsetable._backend.snapshot import Snapshot
from sparsetable._backend.stores import Stores
from sparsetable._checks import whole_number
from sparsetable._store import CPU, get_device
from sparsetable._store.base import (
    MAX_ROWS,
    Array,
    Chunk,
    Device,
    Gradient,
    Plan,
    Rule,
    Store,
    TableChangedError,
    absent_error,
)
from sparsetable._store.quantized import decoded
from sparsetable._store.signals import uninterrupted
from sparsetable.optim import Optimizer

_Planner = Callable[[Store, int], Plan]  # of a write, given its tick
_NOTHING = Outcome()


class Step(NamedTuple):
    gradient: Gradient
    optimizer: Optimizer | None
    # What it was planned under.
    config: TableConfig
    store: Store
    plan: Any  # a Change, or the store's own plan if that is all of it


@dataclass(frozen=True, kw_only=True)
class Staged(Snapshot):
    """Rows that have been read already. One `restore` may take their stores over."""

    backend: LocalBackend


class LocalBackend:
    """A `Backend` over `Stores`.

    A write is planned and committed under the lock, with signal handlers held back. But one that
    admits and evicts nothing is first tried without either: its commit is one compiled call, which
    locks by itself and refuses a plan that another write has overtaken.
    """

    is_shared = False

    def __init__(self, config: TableConfig, device: Device) -> None:
        stores = Stores(_checked(config), device)
        self.device, self.lock = device, stores.rows.lock
        self._use(stores)
        self._set_config(config, Counters())

    def _use(self, stores: Stores) -> None:
        self.stores, self.store = stores, (store := stores.rows)
        # The store's own methods, since one more call would slow a small read by a quarter.
        self.contains, self.has, self.find = store.contains, store.has, store.find
        self.read, self.pool, self.prefetch = store.read, store.pool, store.prefetch

    def _set_config(self, config: TableConfig, counters: Counters) -> None:
        unbounded = config.max_rows is None and config.admit_after == 1
        self._has_policy, self._counters = not unbounded or counters.clock > 0, counters
        self.config = config  # last, since a write without the lock checks that it is still this
        self.store.cancel_plans()

    def latest_config(self) -> TableConfig:
        return self.config

    @property
    def counters(self) -> Counters:
        """The store counts steps and new rows itself, so that a plain write is one call."""
        return self._counters._replace(step=self.store.step, admitted=self.store.created)

    @counters.setter
    def counters(self, counters: Counters) -> None:
        with self.lock.writing:
            self.stores.set_counters(counters)
            self._set_config(self.config, counters)

    @property
    def version(self) -> object:
        return self.stores.version

    @property
    def is_mapped(self) -> bool:
        return self.store.is_borrowed

    # ---- Reading

    def __len__(self) -> int:
        return len(self.store)

    def stats(self) -> Stats:
        if (store := self.store).writes_in_one_call:  # none is under way, so try without the lock
            version, stats = store.version, self._stats()
            if store.writes_in_one_call and store.version == version and self.store is store:
                return stats
        with self.lock.reading:
            return self._stats()

    def _stats(self) -> Stats:
        store, logs, nbytes = self.store, self.stores.logs, 0
        for log in logs.values():
            nbytes += log.nbytes + log.store.nbytes
        waiting = len(logs["waiting"].store) if "waiting" in logs else 0
        counts = waiting, store.created, self._counters.evicted
        return Stats(len(store), nbytes, *counts, store.capacity, *store.cache_stats())

    @property
    def step(self) -> int:
        return self.store.step

    def gather(self, keys: Array, names: Sequence[str] | None = None) -> Chunk:
        with self.lock.reading:
            chunk = self.store.gather(keys, self.config.state_columns if names is None else names)
        return self._decoded(chunk)

    def export(self, names: Sequence[str]) -> Chunk:
        with self.lock.reading:
            chunk = self.store.rows_in(names, 0, len(self.store), copy=True)
        return self._decoded(chunk)

    def scan(self, names: Sequence[str], size: int) -> Iterator[Chunk]:
        with self.lock.reading:
            rows, removals = len(self.store), self.removals("rows")
        for start in range(0, rows, size):
            stop = min(start + size, rows)
            yield self._decoded(self.copy_span("rows", names, start, stop, removals))

    def _decoded(self, chunk: Chunk) -> Chunk:
        layout = self.config.layout
        return {n: decoded(layout, rows) if n == "values" else rows for n, rows in chunk.items()}

    def sample(self, count: int, random: np.random.Generator) -> Array:
        with self.lock.reading:
            if count and not len(self.store):
                raise empty_error()
            slots = random.integers(len(self.store), size=count)
            return self.store.take("keys", self.device.asarray(slots))

    def removals(self, store: str) -> object:
        """Compares equal until rows change places."""
        return self.stores.version[0], self.stores.logs[store].store.removals

    def copy_span(
        self, store: str, names: Sequence[str], start: int, stop: int, removals: object
    ) -> Chunk:
        with self.lock.reading:
            if self.removals(store) != removals:
                raise removed_error()
            return self.stores.logs[store].store.rows_in(names, start, stop, copy=True)

    # ---- Writing

    def _new_change(self, config: TableConfig | None = None) -> Change:
        rows, waiting = self.stores.logs["rows"], self.stores.logs["waiting"]
        return Change(config or self.config, self._counters, Edit(rows), Edit(waiting))

    def _commit(self, change: Change) -> Chunk | None:
        change.commit()
        self._set_config(change.config, change.counters)
        return change.evicted

    def _write(self, plan: _Planner, keys: Array, counts: Array) -> Outcome:
        store = self.store
        outcome = self._write_plainly(store, store.version, plan, keys, counts, len(keys))
        if outcome is not None:
            return outcome
        with self.lock.writing:
            return self._write_locked(plan, keys, counts)

    def _write_plainly(
        self, store: Store, version: int, plan: _Planner, keys: Array, counts: Array, most_new: int
    ) -> Outcome | None:
        """Without the lock; or None if that is not enough, or the store has left `version`."""
        config, before = self.config, self._counters
        config.require_unquantized()
        if store is not self.store or not store.writes_in_one_call:
            return None
        after: Counters | None = before
        if self._has_policy:
            after = after_idle_write(config, before, len(store) + most_new, keys, counts)
            if after is None or self._has_waiting_keys():
                return None
        write = plan(store, tick_of(before))
        if self.config is not config or self._counters is not before or store.version != version:
            return None
        if after is before:
            return Outcome(write.result) if store.commit(write) else None
        count = partial(setattr, self, "_counters", after)
        return Outcome(write.result) if store.commit_and_call(write, count) else None

    def _has_waiting_keys(self) -> bool:
        return self._has_policy and len(self.stores.logs["waiting"].store) > 0

    def _write_locked(self, plan: _Planner, keys: Array, counts: Array) -> Outcome:
        write = plan(self.store, tick_of(self._counters))
        if not self._has_policy:
            return Outcome(self.store.run(write))
        (change := self._new_change()).plan_write(write, keys, counts)
        return Outcome(write.result, self._commit(change))

    def write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Outcome:
        return self._write(lambda s, tick: s.plan_write(keys, rows, counts, tick), keys, counts)

    def add(self, keys: Array, rows: Array, counts: Array | None = None) -> Outcome:
        return self._write(lambda s, tick: s.plan_add(keys, rows, counts, tick), keys, counts)

    def touch(self, keys: Array, counts: Array | None = None) -> Outcome:
        if (store := self.store).writes_in_one_call:
            version, touching = store.version, _touching(store, keys, counts)
            if (outcome := self._write_plainly(store, version, *touching, 0)) is not None:
                return outcome
        with self.lock.writing:
            self.config.require_unquantized()
            return self._write_locked(*_touching(self.store, keys, counts))

    def erase(self, keys: Array, must_exist: bool = False) -> Outcome:
        config, log = self.config, self.stores.logs["rows"]
        config.require_unquantized()
        if log.store.writes_in_one_call and not (must_exist or self._tracks_erasures()):
            plan = log.store.plan_erase(keys)
            if self.config is config and not self._tracks_erasures() and log.store.commit(plan):
                return Outcome(len(plan.result))
        with self.lock.writing:
            if must_exist and not (found := self.store.has(keys)).all():
                raise absent_error(keys[~found].tolist())
            rows, *others = self.stores.logs.values()
            logs = [rows, *(log for log in others if len(log.store))]
            plans = [log.store.plan_erase(keys) for log in logs]
            for log, plan in zip(logs, plans, strict=True):
                log.note_erased(log.store.run(plan))
            return Outcome(len(plans[0].result))

    def _tracks_erasures(self) -> bool:
        return bool(self.stores.logs["rows"].marks) or self._has_waiting_keys()

    def expire(self, older_than: int) -> Outcome:
        self.config.require_unquantized()
        with self.lock.writing:
            (change := self._new_change()).plan_expiry(older_than)
            count = change.counters.evicted - self._counters.evicted
            return Outcome(count, self._commit(change))

    # ---- Steps

    def prepare(self, gradient: Gradient, optimizer: Optimizer | None = None) -> Step:
        if (step := self._prepare_plainly(gradient, optimizer)) is not None:
            return step
        with self.lock.writing:
            change = self._plan_step(gradient, optimizer)
            return Step(gradient, optimizer, self.config, self.store, change)

    def plain_rule(self, optimizer: Optimizer | None, keys: Array) -> Rule | None:
        """The rule of the next step, of `keys`, if the store's own commit is all of that step.

        It takes no lock, and is good while the store is at the revision that it had beforehand.
        """
        config, before = self.config, self._counters
        if self._has_policy and not is_idle(config, before, len(self.store) + len(keys)):
            return None
        rule, counters = next_rule(config, optimizer, self.store.step, before)
        return rule if counters is before else None

    def _prepare_plainly(self, gradient: Gradient, optimizer: Optimizer | None) -> Step | None:
        """Without the lock; or None if the step needs more than the store's own commit."""
        config, store = self.config, self.store
        step, version = store.step, store.version
        if not (store.writes_in_one_call and (rule := self.plain_rule(optimizer, gradient.keys))):
            return None
        try:
            plan = store.plan_step(gradient, rule)
        except FloatingPointError:  # `rule` may be out of date, so the locked path decides
            return None
        is_same = self.config is config and store.step == step and store.version == version
        is_current = is_same and store.is_current(plan)
        return Step(gradient, optimizer, config, store, plan) if is_current else None

    def _plan_step(self, gradient: Gradient, optimizer: Optimizer | None) -> Change:
        rule, counters = next_rule(self.config, optimizer, self.step, self._counters)
        change = self._new_change()  # second, since a table that cannot step has no waiting keys
        change.counters = counters
        change.plan_step(gradient, rule)
        return change

    def commit(self, step: Step) -> Outcome:
        gradient, optimizer, config, store, plan = step
        is_plain = type(plan) is not Change
        if is_plain and store.commit(plan):
            return _NOTHING
        with self.lock.writing:
            if is_plain or self.config is not config or not plan.is_current:
                plan = self._plan_step(gradient, optimizer)
            return Outcome(None, self._commit(plan))

    def update(self, gradient: Gradient, optimizer: Optimizer | None = None) -> Outcome:
        if (step := self._prepare_plainly(gradient, optimizer)) is not None:
            return self.commit(step)
        with self.lock.writing:
            return Outcome(None, self._commit(self._plan_step(gradient, optimizer)))

    # ---- Settings and memory

    def configure(self, **settings: Any) -> Outcome:
        with self.lock.writing:
            config, evicted = _checked(replace(self.config, **settings)), None
            if "optimizer" in settings:
                self._set_optimizer(config.optimizer)
            if settings.keys() & LIMITS:
                config.require_unquantized()
                self.store.require_writable()
                (change := self._new_change(config)).plan_limits()
                evicted = self._commit(change)
            self._set_config(config, self._counters)
            return Outcome(None, evicted)

    def _set_optimizer(self, optimizer: Optimizer | None) -> None:
        config, counters = replace(self.config, optimizer=optimizer), self._counters
        same_kind = type(optimizer) is type(self.config.optimizer)
        if not same_kind:
            counters = counters._replace(optimizer_from=self.store.step, extreme_betas=False)
        keep = same_kind and config.state_columns.keys() == self.config.state_columns.keys()
        self.store.set_states(config.state_columns, keep)
        self._set_config(config, counters)
        if not keep:
            self.stores.logs["rows"].unmark_all()

    def reserve(self, rows: int) -> None:
        with self.lock.writing:
            self.store.reserve(whole_number("capacity", rows, 0, MAX_ROWS))

    def shrink(self) -> None:
        with self.lock.writing:
            for log in self.stores.logs.values():
                log.store.shrink()

    def clear(self) -> None:
        self.config.require_unquantized()
        with self.lock.writing:
            for log in self.stores.logs.values():
                log.store.clear()

    # ---- Whole tables

    @property
    def frozen(self) -> AbstractContextManager[None, None]:
        return self.lock.frozen

    def knows(self, since: str | None, state: bool) -> bool:
        """Whether `snapshot` would give a delta."""
        return all(log.knows(since) for log in self.stores.named(state).values())

    def snapshot(self, since: str | None = None, state: bool = True) -> Snapshot:
        logs, since = self.stores.named(state), since if self.knows(since, state) else None
        sections = {name: self.stores.section(name, since) for name in logs}
        return Snapshot(self.config, self.counters, sections, since is not None)

    def restore(self, *snapshots: Snapshot, **settings: Any) -> Outcome:
        """Readers go on until the snapshots have been read and checked."""
        with self.frozen:
            return self.prepare_restore(*snapshots, **settings)()

    def prepare_restore(self, *snapshots: Snapshot, **settings: Any) -> Callable[[], Outcome]:
        """Read and allocate. Returns what then commits; the table must stay frozen until it has."""
        before, last = (self.version, self.config), snapshots[-1]
        config = _checked(last.config.succeeding(self.config))
        if snapshots[0].is_delta:
            effects = self.stores.net_effect(snapshots)
            with self.lock.writing:
                self._require(*before)
                edits = self.stores.plan_deltas(effects)
            return partial(self._take_deltas, before, edits, config, last.counters, settings)
        fresh = last.backend if isinstance(last, Staged) else self._filled(config, snapshots)
        return partial(
            self._take_over, before, fresh, fresh.configure(**settings) if settings else _NOTHING
        )

    def stage(self, *snapshots: Snapshot) -> Snapshot:
        """A full snapshot and its deltas, read now so that their `restore` needs no source."""
        last = snapshots[-1]
        with self.device.active():
            fresh = self._filled(last.config.succeeding(self.config), snapshots)
        return Staged(last.config, last.counters, {}, backend=fresh)

    def _filled(self, config: TableConfig, snapshots: Sequence[Snapshot]) -> LocalBackend:
        fresh = LocalBackend(config, self.device)
        fresh.stores.fill(snapshots)
        fresh.counters = snapshots[-1].counters
        return fresh

    def _take_deltas(
        self, before: Any, edits: list[Edit], config: TableConfig, counters: Counters, settings: Any
    ) -> Outcome:
        with self.lock.writing:
            self._require(*before)
            for edit in edits:
                edit.commit()
            self.stores.set_counters(counters)
            self._set_config(config, counters)
            return self.configure(**settings) if settings else _NOTHING

    def _take_over(self, before: Any, fresh: LocalBackend, outcome: Outcome) -> Outcome:
        counters, old = fresh.counters, self.store
        with self.lock.writing:
            self._require(*before)
            for log in fresh.stores.logs.values():
                log.store.share_lock(self.lock)
            self._use(fresh.stores)  # a read that has begun ends on the old ones
            self._set_config(fresh.config, counters)
            old.cancel_plans()
        return outcome

    def _require(self, version: object, config: TableConfig) -> None:
        """A frozen table can still be changed by its own thread, as in a signal handler."""
        if self.version != version or self.config is not config:
            raise TableChangedError

    def sibling(self, device: str) -> Self:
        config, target = self.config.succeeding(self.config), get_device(device)
        if config.cache_rows and config.spill is None and target is CPU:  # where the rest were
            config = replace(config, cache_rows=None)
        return type(self)(config, target)

    def mark(self, name: str, state: bool = True, instead_of: str | None = None) -> None:
        with self.frozen, uninterrupted():
            logs = self.stores.named(state).values()
            rows = sum(len(log.store) for log in logs)
            for log in logs:
                log.mark(name, rows, instead_of)

    def unmark(self, name: str) -> None:
        with self.frozen, uninterrupted():
            for log in self.stores.logs.values():
                log.unmark(name)


def _touching(store: Store, keys: Array, counts: Array | None) -> tuple[_Planner, Array, Array]:
    """A write of those keys that have rows."""
    found = store.has(keys)
    keys, counts = keys[found], None if counts is None else counts[found]
    return lambda s, tick: s.plan_write(keys, None, counts, tick), keys, counts


def _checked(config: TableConfig) -> TableConfig:
    if config.max_rows is not None:
        whole_number("max_rows", config.max_rows, 1, MAX_ROWS)
    return config
