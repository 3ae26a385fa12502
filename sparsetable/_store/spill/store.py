"""A store that keeps only some of its rows on its device.

Its slots and usage are its directory's, so policies and deltas are those of a table in memory.
Every kernel runs on the cache, once the batch's rows are there, so the bits are the same too.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import numpy as np

from sparsetable._store import CPU, base
from sparsetable._store.base import (
    Array,
    Chunk,
    Column,
    Device,
    Gradient,
    Layout,
    ReadWriteLock,
    RowSource,
    Rule,
    Store,
    matrix,
)
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.futures import Background, at_once
from sparsetable._store.lock import writing_if_free
from sparsetable._store.spill.backing import MAX_ROWS
from sparsetable._store.spill.log import Format
from sparsetable._store.spill.media import Disk, HostMemory
from sparsetable._store.spill.tiers import Tiers

_MOST_LATE = 8  # prefetches that wait for the lock to cache their rows. Each holds a thread


class Plan(NamedTuple):
    cached: base.Plan
    listed: base.Plan | None  # the directory's; a step that makes no row has none
    size: int = -1

    @property
    def result(self) -> Array:
        return None if self.listed is None else self.listed.result


def _kept_by(part: str, name: str) -> Any:
    return property(
        lambda self: getattr(getattr(self, part), name),
        lambda self, value: setattr(getattr(self, part), name, value),
    )


class SpilledStore(Store):
    """`folder` is for the rest of the rows. Without one they are in host memory."""

    is_borrowed = False
    columns, step = _kept_by("_cached", "columns"), _kept_by("_cached", "step")
    value_bound, state_bound = (
        _kept_by("_cached", "value_bound"),
        _kept_by("_cached", "state_bound"),
    )
    created, removals = _kept_by("_directory", "created"), _kept_by("_directory", "removals")

    def __init__(
        self, layout: Layout, device: Device, cache_rows: int, folder: Path | None
    ) -> None:
        self.layout, self.device, self.version = layout, device, 0
        self.tiers = Tiers(layout, device, cache_rows, Disk(folder) if folder else HostMemory())
        self._directory, self._cached = self.tiers.directory, self.tiers.cache.store
        self._log = self.tiers.backing.log
        self._late = WeakSet[Background]()
        self.share_lock(self._directory.lock)

    def share_lock(self, lock: ReadWriteLock) -> None:
        self.lock = lock
        self._directory.share_lock(lock)
        self._cached.share_lock(lock)

    @property
    def capacity(self) -> int:
        return self._directory.capacity

    @property
    def nbytes(self) -> int:
        return self._directory.nbytes + self.tiers.cache.nbytes

    def cache_stats(self) -> tuple[int, int, int, int]:
        return len(self._cached), self.tiers.hits, self.tiers.misses, self._log.nbytes

    def __len__(self) -> int:
        return len(self._directory)

    def require_writable(self) -> None:
        self._cached.require_writable()

    # ---- Reading by key

    def contains(self, key: int) -> bool:
        return self._directory.contains(key)

    def find(self, keys: Array, out: Array | None = None) -> Array:
        return self._directory.find(keys, out)

    def has(self, keys: Array) -> Array:
        return self._directory.has(keys)

    def read(
        self, keys: Array, missing: str, out: Array | None = None, found: Array | None = None
    ) -> Array:
        return self._serve(keys.reshape(-1), lambda store: store.read(keys, missing, out, found))

    def pool(
        self,
        keys: Array,
        offsets: Array,
        mode: str,
        weights: Array | None,
        missing: str,
        winners: Array | None = None,
    ) -> Array:
        return self._serve(keys, lambda s: s.pool(keys, offsets, mode, weights, missing, winners))

    def _serve(self, keys: Array, read: Callable[[Store], Array]) -> Array:
        """`read` a store that has these keys' rows. Nobody waits for the disk but the caller."""
        with self.lock.reading:
            absent = self.tiers.use(keys)
            if not len(absent.spilled) and len(self._cached) <= self.tiers.cache.limit:
                return read(self._cached)
            fetch = self.tiers.fetch(absent)
        fetch()
        with writing_if_free(self.lock.host) as is_free, suppress(OSError):
            if is_free:
                with self.lock.writing:
                    self._bring_fetched(keys)
                    return read(self._cached)
        # A save needs the rows to stay where they are, or the disk is full.
        with self.lock.reading:
            chunk = self.gather(self.device.distinct(keys[self.has(keys)])[0], ["keys", "values"])
        return self._read_apart(chunk, read)

    def _bring_fetched(self, keys: Array) -> None:
        """The caller has let go of the lock since it fetched them, so they may have moved."""
        self.tiers.bring(self.tiers.use(keys, is_counted=False), is_counted=False)

    def _read_apart(self, chunk: Chunk, read: Callable[[Store], Array]) -> Array:
        with self.device.active():
            store = self.device.new_store(self.layout)
            store.put({name: self.device.asarray(chunk[name]) for name in ("keys", "values")})
            return read(store)

    def prefetch(self, keys: Array, missing: str) -> Future[Array]:
        with self.lock.reading:
            flat, rule = keys.reshape(-1).copy(), "zeros" if missing == "error" else missing
            if missing == "error" and len(absent := flat[~self.has(flat)]):
                absent = [key for key in absent.tolist() if key != self.layout.padding_key]
                if absent:
                    (failed := Future[Array]()).set_exception(base.absent_error(absent))
                    return failed
            is_cached = self.device.xp.empty(keys.shape, bool)
            rows = self._cached.read(keys, rule, None, is_cached)
            if not len((lacking := self.tiers.use(flat)).spilled):
                return at_once(lambda: rows)
            fetch = self.tiers.fetch(lacking)

        def cache() -> Chunk:
            with self.lock.writing, suppress(OSError):  # of a full disk, which a write will report
                self._bring_fetched(flat)
            return fetch()

        def bring() -> Chunk:
            chunk = fetch()
            with writing_if_free(self.lock.host) as is_free:
                if is_free:
                    return cache()
            if len(self._late) < _MOST_LATE:  # the result does not wait, as a save may take long
                self._late.add(Background(cache))
            return chunk

        def patch(store: Store) -> Array:
            at = self.device.xp.flatnonzero(~is_cached.reshape(-1))
            rows.reshape(len(flat), *self.layout.shape)[at] = store.read(flat[at], rule)
            return rows

        return Background(bring, lambda chunk: self._read_apart(chunk, patch))

    def gather(self, keys: Array, names: Iterable[str]) -> Chunk:
        return self.tiers.gather(keys, names)

    # ---- Reading by slot

    def column(self, name: str) -> Array:
        """Only "keys" and "usage". For the second, the caller must be frozen or writing."""
        if name == "usage":
            self.tiers.settle_all()
        elif name != "keys":
            raise TypeError(f"the {name} of a spilled table are not in one array")
        return self._directory.column(name)

    def rows_at(self, names: Iterable[str], slots: Array) -> Chunk:
        return self.gather(self._directory.take("keys", slots), names)

    def take(self, name: str, slots: Array) -> Array:
        return self.rows_at([name], slots)[name]

    def rows_in(self, names: Iterable[str], start: int, stop: int, copy: bool = False) -> Chunk:
        return self.gather(self._directory.span("keys", start, stop, copy=True), names)

    def span(self, name: str, start: int, stop: int, copy: bool = False) -> Array:
        return self.rows_in([name], start, stop)[name]

    def stream(
        self, names: Sequence[str], size: int, where: Callable[[Any], Array] | None = None
    ) -> Iterator[Chunk]:
        before = self._cached.version, self._log.head
        for chunk in self.tiers.stream(names, size, where):
            yield chunk
            if (self._cached.version, self._log.head) != before:  # as by a write that was refused
                raise base.TableChangedError

    def ranked_up_to(self, bits: int, rank: int, tie_break: int) -> tuple[Array, Array]:
        self.tiers.settle_all()
        return self._directory.ranked_up_to(bits, rank, tie_break)

    def changed(self, add: bool = False) -> Array:
        return self._directory.changed(add)

    # ---- Writing. The directory counts every write but a step.

    def _prepare(self, keys: Array, needs_rows: bool = True) -> Array:
        """Make the cache ready for a write. Returns the keys that are new to the store."""
        absent = self.tiers.use(keys)
        _require_room(len(self) + len(absent.new))
        if needs_rows:
            self.tiers.bring(absent, len(absent.new))
        else:
            self.tiers.make_room(len(absent.new) + len(absent.spilled))
        return absent.new

    def _plan(self, cached: base.Plan, keys: Array, counts: Array | None, tick: int) -> Plan:
        self._directory.step = self.step
        listed = self._directory.plan_write(keys, None, counts, tick)
        return Plan(cached, listed, listed.size)

    def _uncounted(self, keys: Array) -> Array:
        return self.device.xp.zeros(len(keys), np.int64) if self.layout.counted else None

    def plan_write(
        self, keys: Array, rows: Array | None, counts: Array | None = None, tick: int = 0
    ) -> Plan:
        own = keys if rows is not None else keys[~self.has(keys)]
        self._prepare(own, needs_rows=len(self._log.format.columns) > 2)  # for their state
        cached = self._cached.plan_write(own, rows, self._uncounted(own), tick)
        return self._plan(cached, keys, counts, tick)

    def plan_add(self, keys: Array, rows: Array, counts: Array | None, tick: int) -> Plan:
        self._prepare(keys)
        cached = self._cached.plan_add(keys, rows, self._uncounted(keys), tick)
        return self._plan(cached, keys, counts, tick)

    def plan_put(self, chunk: Chunk) -> Plan:
        keys, xp = chunk["keys"], self.device.xp
        self._prepare(keys, needs_rows=not chunk.keys() >= self._log.format.columns.keys())
        if "usage" not in chunk:
            return self._plan(self._cached.plan_put(chunk), keys, self._uncounted(keys), 0)
        cached = self._cached.plan_put({**chunk, "usage": xp.zeros(len(keys), np.uint64)})
        listed = self._directory.plan_put(self._listing(chunk))
        return Plan(cached, listed, listed.size)

    def _listing(self, chunk: Chunk) -> Chunk:
        listed: Chunk = {n: self.device.asarray(chunk[n]) for n in ("keys", "usage") if n in chunk}
        return {**listed, "values": self.device.xp.zeros(len(chunk["keys"]), np.uint32)}

    def plan_step(self, gradient: Gradient, rule: Rule) -> Plan:
        new = self._prepare(gradient.keys)
        cached = self._cached.plan_step(gradient, rule)
        if not len(new):
            return Plan(cached, None, len(self))
        return self._plan(cached, new, self._uncounted(new), 0)

    def check(self, gradient: Gradient, rule: Rule) -> Gradient:
        self._prepare(gradient.keys)
        return self._cached.check(gradient, rule)

    def plan_erase(self, keys: Array, after: Any = None) -> Plan:
        cached = self._cached.plan_erase(keys, after and after.cached)
        return Plan(cached, self._directory.plan_erase(keys, after and after.listed))

    def is_current(self, plan: Any) -> bool:
        return self._cached.is_current(plan.cached) and (
            plan.listed is None or self._directory.is_current(plan.listed)
        )

    def cancel_plans(self) -> None:
        self._cached.cancel_plans()

    def commit(self, plan: Any) -> bool:
        if not self.is_current(plan):
            return False
        removals, before = self.removals, (self._cached.version, self._directory.version)
        self.tiers.is_settled = not self.layout.counted
        self._cached.commit(plan.cached)
        if plan.listed is not None:
            self._directory.commit(plan.listed)
        self.version += before != (self._cached.version, self._directory.version)
        if self.removals != removals:
            with suppress(OSError, MemoryError):  # the next call that spills a row reports it
                self.tiers.backing.compact(self.removals - removals)
        return True

    def load(self, source: RowSource) -> bool:
        """Rows that would not fit in the cache go straight to the log."""
        if source.rows <= self.tiers.cache.limit:
            return super().load(source)
        self.reserve(source.rows)
        self._directory.step = self.step
        for chunk in source.chunks(source.names):
            start, count = len(self), len(chunk["keys"])
            self._directory.put(self._listing(chunk))
            if len(self) < start + count:
                return False
            rows = {
                n: CPU.asarray(chunk[n]) if n in chunk else np.full((count, *shape), first, dtype)
                for n, (shape, dtype, first) in self._log.format.columns.items()
            }
            self._raise_bounds(rows)
            self.tiers.backing.write(rows, self.device.xp.arange(start, start + count))
        return len(self) == source.rows

    def _raise_bounds(self, rows: Chunk) -> None:
        """For those who prove a step safe before its rows are cached."""
        if self.layout.learns:
            _, values, *states = rows.values()
            self.value_bound = max(self.value_bound, kernels.largest(matrix(values)))
            self.state_bound = max([self.state_bound, *map(kernels.largest, map(matrix, states))])

    def share(self, keys: Array, values: Array, index: Self) -> None:
        raise TypeError("a spilled table cannot share arrays")

    # ---- Memory

    def set_states(self, states: dict[str, Column], keep: bool) -> None:
        self._cached.set_states(states, keep)
        if not keep:  # older records stay as they are, and their states are ignored
            self._log.format, self.version = Format(self.columns), self.version + 1

    def reserve(self, rows: int) -> None:
        _require_room(rows)
        self._directory.reserve(rows)

    def trim(self, rows: int) -> None:
        self._directory.trim(rows)

    def shrink(self) -> None:
        self.tiers.backing.compact_all()
        self._directory.shrink()
        self._cached.shrink()

    def clear(self) -> None:
        self.tiers.cache.clear()
        self._directory.clear()
        self._log.drop_before(self._log.head)
        self.version += 1


def _require_room(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"a spilled table holds at most {MAX_ROWS:,} rows; shard it to hold more")
