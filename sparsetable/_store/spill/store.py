"""A store that keeps only some of its rows on its device.

Its directory is a store that has every key and its usage, so slots, policies and deltas are those
of a table in memory. Every kernel runs on the cache, after the batch's rows have been brought
there, so the bits are the same too.

A step of cached rows does not touch the directory. The cache's "usage" is what the directory has
yet to hear of.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from sparsetable._store import CPU, base
from sparsetable._store.base import (
    COUNT_BITS,
    MAX_COUNT,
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
    counts_of,
    matrix,
)
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.lock import writing_if_free
from sparsetable._store.spill.cache import Cache
from sparsetable._store.spill.log import Format, Log
from sparsetable._store.spill.media import Disk, HostMemory
from sparsetable._store.spill.tier import MAX_ROWS, Tier

_SLACK = 32  # up to this part of the cache is freed at once, so that few small calls write
_MOST_SLACK = 1024


class Plan(NamedTuple):
    cached: base.Plan
    listed: base.Plan | None  # the directory's; a step that makes no row has none
    size: int

    @property
    def result(self) -> Array:
        return None if self.listed is None else self.listed.result


class Absent(NamedTuple):
    """The distinct keys of a batch that are not in the cache."""

    spilled: Array
    slots: Array  # theirs, in the directory
    new: Array


def _part(name: str, owner: Callable[[Any], Store]) -> Any:
    """A number that one of the store's parts keeps."""
    return property(lambda s: getattr(owner(s), name), lambda s, n: setattr(owner(s), name, n))


class SpilledStore(Store):
    """`folder` is for the rest of the rows. Without one they are in host memory."""

    is_borrowed = False
    created = _part("created", lambda self: self.directory)
    removals = _part("removals", lambda self: self.directory)
    value_bound = _part("value_bound", lambda self: self.cache.store)
    state_bound = _part("state_bound", lambda self: self.cache.store)

    def __init__(
        self, layout: Layout, device: Device, cache_rows: int, folder: Path | None
    ) -> None:
        self.layout, self.device, self.columns = layout, device, layout.columns
        self.directory = device.new_store(Layout((), np.dtype(np.uint32), counted=layout.counted))
        self.cache = Cache(layout, device, cache_rows)
        medium = HostMemory() if folder is None else Disk(folder)
        self.tier = Tier(self.directory, Log(medium, self._stored()))
        self.version = self.hits = self.misses = 0
        self._is_settled = True  # whether the directory has all the usage
        self.share_lock(self.directory.lock)

    def share_lock(self, lock: ReadWriteLock) -> None:
        self.lock = lock
        self.directory.share_lock(lock)
        self.cache.store.share_lock(lock)

    def _stored(self) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if name != "usage"}

    @property
    def step(self) -> int:
        return self.cache.store.step

    @step.setter
    def step(self, step: int) -> None:
        self.cache.store.step = step

    @property
    def capacity(self) -> int:
        return self.directory.capacity

    @property
    def nbytes(self) -> int:
        return self.directory.nbytes + self.cache.nbytes

    def cache_stats(self) -> tuple[int, int, int, int]:
        return len(self.cache.store), self.hits, self.misses, self.tier.log.nbytes

    def __len__(self) -> int:
        return len(self.directory)

    def require_writable(self) -> None:
        pass

    # ---- Moving rows between the tiers. None of it changes what the store holds.

    def _absent(self, keys: Array) -> Absent:
        """It counts as the cache's latest call."""
        positions = self.cache.use(keys)
        self.hits += len(keys) - len(positions)
        if not len(positions):
            return Absent(positions, positions, positions)
        keys = self.device.distinct(keys[positions])[0]
        is_listed = (slots := self.directory.find(keys)) >= 0
        return Absent(keys[is_listed], slots[is_listed], keys[~is_listed])

    def _bring(self, absent: Absent, others: int) -> None:
        """Put the spilled rows in the cache, with room for `others`. Hold the write lock."""
        incoming, cache = len(absent.spilled) + others, self.cache
        if (excess := len(cache.store) + incoming - cache.limit) > 0:
            self._spill(max(excess, min(cache.limit // _SLACK, _MOST_SLACK)))
        if incoming or excess > 0:
            cache.expect(incoming)
        if len(absent.spilled):
            cache.admit(self.tier.fetch(absent.spilled, absent.slots, is_shared=True)())

    def _spill(self, count: int) -> None:
        cached = self.cache.store
        while count and len(slots := self.cache.least_recent(min(count, self.tier.chunk_rows))):
            listed = self.directory.find(keys := cached.take("keys", slots))
            self._settle(slots, listed)
            if len(dirty := self.device.xp.flatnonzero(cached.changed()[slots])):
                self.tier.compact(len(dirty))
                self.tier.write(cached.rows_at(self._stored(), slots[dirty]), listed[dirty])
            self.cache.remove(keys)
            count -= len(slots)

    def _settle(self, slots: Array, listed: Array) -> None:
        """Move the usage of some cached rows to the directory, where they are at `listed`."""
        if not self._is_settled:
            news, usage = self.cache.store.column("usage"), self.directory.column("usage")
            merged = self._merged(usage[listed], own := news[slots])
            self.cache.store.changed()[slots[own != 0]] = 1
            usage[listed], news[slots] = merged, 0

    def _settle_all(self) -> None:
        if self._is_settled:
            return
        with self.lock.writing:
            cached = self.cache.store
            for at in range(0, len(cached), self.SCAN_ROWS):
                news = cached.column("usage")[at : at + self.SCAN_ROWS]
                slots = at + self.device.xp.flatnonzero(news)
                self._settle(slots, self.directory.find(cached.take("keys", slots)))
            self._is_settled = True

    def _merged(self, usage: Array, news: Array) -> Array:
        xp = self.device.xp
        count = xp.minimum(counts_of(usage) + counts_of(news), MAX_COUNT)
        return xp.maximum(usage, news) >> COUNT_BITS << COUNT_BITS | count

    # ---- Reading by key

    def contains(self, key: int) -> bool:
        return self.directory.contains(key)

    def find(self, keys: Array) -> Array:
        return self.directory.find(keys)

    def has(self, keys: Array) -> Array:
        return self.directory.has(keys)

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
        cache = self.cache
        with self.lock.reading:
            absent = self._absent(keys)
            if not len(absent.spilled) and len(cache.store) <= cache.limit:
                return read(cache.store)
            fetch = self._fetch(absent)
        fetch()  # later readings of these records borrow them, for as long as it lives
        with writing_if_free(self.lock.host) as is_free, suppress(OSError):
            if is_free:
                with self.lock.writing:
                    self._bring_again(keys)
                    return read(cache.store)
        # A save needs the rows to stay where they are, or the disk is full.
        with self.lock.reading:
            present = self.device.distinct(keys[self.has(keys)])[0]
            chunk = self.gather(present, ["keys", "values"])
        return self._read_apart(chunk, read)

    def _fetch(self, absent: Absent) -> Callable[[], Chunk]:
        self.misses += len(absent.spilled)
        return self.tier.fetch(absent.spilled, absent.slots, is_shared=True)

    def _bring_again(self, keys: Array) -> None:
        """For a call that has been counted, and has let go of the lock since."""
        hits, absent = self.hits, self._absent(keys)
        self.hits = hits
        self._bring(absent, 0)

    def _read_apart(self, chunk: Chunk, read: Callable[[Store], Array]) -> Array:
        with self.device.active():
            store = self.device.new_store(self.layout)
            store.put({name: self.device.asarray(chunk[name]) for name in ("keys", "values")})
            return read(store)

    def prefetch(self, keys: Array, missing: str) -> Future[Array]:
        with self.lock.reading:
            flat = keys.reshape(-1).copy()
            if missing == "error":
                lacking = flat[~self.has(flat) & (flat != self.layout.padding_key)]
                if len(lacking):
                    return base.at_once(self.read, keys, missing)
            absent, is_cached = self._absent(flat), self.device.xp.empty(keys.shape, bool)
            rule = "zeros" if missing == "error" else missing
            rows, fetch = self.cache.store.read(keys, rule, None, is_cached), self._fetch(absent)

        def bring() -> Chunk:
            chunk = fetch()
            if len(chunk["keys"]):
                with self.lock.writing, suppress(OSError):
                    self._bring_again(flat)
            return chunk

        def patch(store: Store) -> Array:
            at = self.device.xp.flatnonzero(~is_cached.reshape(-1))
            rows.reshape(len(flat), *self.layout.shape)[at] = store.read(flat[at], rule)
            return rows

        return _Prefetch(bring, lambda chunk: self._read_apart(chunk, patch))

    def gather(self, keys: Array, names: Iterable[str]) -> Chunk:
        """It leaves the cache as it is."""
        names, cached = list(names), self.cache.store
        chunk = self.directory.gather(keys, {"keys", "usage"}.intersection(names))
        if "usage" in chunk and not self._is_settled:
            chunk["usage"] = self._merged(chunk["usage"], cached.gather(keys, ["usage"])["usage"])
        if stored := [name for name in names if name not in chunk]:
            slots = self.directory.find(keys)
            at = self.device.xp.flatnonzero((slots >= 0) & ~cached.has(keys))
            fetched = self.tier.fetch(keys[at], slots[at])()
            if len(at) == len(keys):
                chunk |= {name: self.device.asarray(fetched[name]) for name in stored}
            else:
                chunk |= cached.gather(keys, stored)
                for name in stored:
                    chunk[name][at] = self.device.asarray(fetched[name])
        return {name: chunk[name] for name in names}

    # ---- Reading by slot

    def column(self, name: str) -> Array:
        """Only "keys" and "usage". For the second, the caller must be frozen or writing."""
        if name == "usage":
            self._settle_all()
        elif name != "keys":
            raise TypeError(f"the {name} of a spilled table are not in one array")
        return self.directory.column(name)

    def rows_at(self, names: Iterable[str], slots: Array) -> Chunk:
        return self.gather(self.directory.take("keys", slots), names)

    def take(self, name: str, slots: Array) -> Array:
        return self.rows_at([name], slots)[name]

    def rows_in(self, names: Iterable[str], start: int, stop: int, copy: bool = False) -> Chunk:
        keys = self.directory.span("keys", start, stop, copy=True)
        return {"keys": keys} if list(names) == ["keys"] else self.gather(keys, names)

    def span(self, name: str, start: int, stop: int, copy: bool = False) -> Array:
        return self.rows_in([name], start, stop)[name]

    def stream(
        self, names: Sequence[str], size: int, where: Callable[[Any], Array] | None = None
    ) -> Iterator[Chunk]:
        """The log from end to end, and then the cache."""
        directory, cached = self.directory, self.cache.store

        def parts() -> Iterator[Array]:
            for slots in self.tier.slots_in_order():
                slots = slots if where is None else slots[where(slots)]
                yield slots[~cached.has(directory.take("keys", slots))]
            for at in range(0, len(cached), size):
                slots = directory.find(cached.span("keys", at, min(at + size, len(cached))))
                yield slots if where is None else slots[where(slots)]

        for slots in parts():
            for at in range(0, len(slots), size):
                yield self.rows_at(names, slots[at : at + size])

    def ranked_up_to(self, bits: int, rank: int, tie_break: int) -> tuple[Array, Array]:
        self._settle_all()
        return self.directory.ranked_up_to(bits, rank, tie_break)

    def changed(self, add: bool = False) -> Array:
        return self.directory.changed(add)

    # ---- Writing. The directory counts every write but a step.

    def _prepare(self, keys: Array, needs_rows: bool = True) -> Absent:
        absent = self._absent(keys)
        self._require_room(len(self) + len(absent.new))
        if needs_rows:
            self.misses += len(absent.spilled)
            self._bring(absent, len(absent.new))
        else:
            none = absent.new[:0]
            self._bring(Absent(none, none, none), len(absent.new) + len(absent.spilled))
        return absent

    def _require_room(self, rows: int) -> None:
        if rows > MAX_ROWS:
            raise ValueError(f"a spilled table holds at most {MAX_ROWS:,} rows; shard it for more")

    def _plan(self, cached: base.Plan, keys: Array, counts: Array | None, tick: int) -> Plan:
        self.directory.step = self.step
        listed = self.directory.plan_write(keys, None, counts, tick)
        return Plan(cached, listed, listed.size)

    def _uncounted(self, keys: Array) -> Array:
        return self.device.xp.zeros(len(keys), np.int64) if self.layout.counted else None

    def plan_write(
        self, keys: Array, rows: Array | None, counts: Array | None = None, tick: int = 0
    ) -> Plan:
        own = keys if rows is not None else keys[~self.has(keys)]
        self._prepare(own, needs_rows=len(self._stored()) > 2)  # for their optimizer's state
        cached = self.cache.store.plan_write(own, rows, self._uncounted(own), tick)
        return self._plan(cached, keys, counts, tick)

    def plan_add(self, keys: Array, rows: Array, counts: Array | None, tick: int) -> Plan:
        self._prepare(keys)
        cached = self.cache.store.plan_add(keys, rows, self._uncounted(keys), tick)
        return self._plan(cached, keys, counts, tick)

    def plan_put(self, chunk: Chunk) -> Plan:
        keys, xp = chunk["keys"], self.device.xp
        self._prepare(keys, needs_rows=not chunk.keys() >= self._stored().keys())
        if "usage" not in chunk:
            return self._plan(self.cache.store.plan_put(chunk), keys, self._uncounted(keys), 0)
        cached = self.cache.store.plan_put({**chunk, "usage": xp.zeros(len(keys), np.uint64)})
        listed = self.directory.plan_put(self._listing(chunk))
        return Plan(cached, listed, listed.size)

    def _listing(self, chunk: Chunk) -> Chunk:
        listed: Chunk = {n: self.device.asarray(chunk[n]) for n in ("keys", "usage") if n in chunk}
        return {**listed, "values": self.device.xp.zeros(len(chunk["keys"]), np.uint32)}

    def plan_step(self, gradient: Gradient, rule: Rule) -> Plan:
        new = self._prepare(gradient.keys).new
        cached = self.cache.store.plan_step(gradient, rule)
        if not len(new):
            return Plan(cached, None, len(self))
        return self._plan(cached, new, self._uncounted(new), 0)

    def check(self, gradient: Gradient, rule: Rule) -> Gradient:
        self._prepare(gradient.keys)
        return self.cache.store.check(gradient, rule)

    def plan_erase(self, keys: Array, after: Any = None) -> Plan:
        cached = self.cache.store.plan_erase(keys, after and after.cached)
        return Plan(cached, self.directory.plan_erase(keys, after and after.listed), -1)

    def is_current(self, plan: Any) -> bool:
        return self.cache.store.is_current(plan.cached) and (
            plan.listed is None or self.directory.is_current(plan.listed)
        )

    def cancel_plans(self) -> None:
        self.cache.store.cancel_plans()

    def commit(self, plan: Any) -> bool:
        if not self.is_current(plan):
            return False
        removals, before = self.removals, (self.cache.store.version, self.directory.version)
        self._is_settled = not self.layout.counted
        self.cache.store.commit(plan.cached)
        if plan.listed is not None:
            self.directory.commit(plan.listed)
        self.version += before != (self.cache.store.version, self.directory.version)
        if self.removals != removals:
            with suppress(OSError, MemoryError):  # the next call that spills a row reports it
                self.tier.compact(self.removals - removals)
        return True

    def load(self, source: RowSource) -> bool:
        """Rows that would not fit in the cache go straight to the log."""
        if source.rows <= self.cache.limit:
            return super().load(source)
        self.reserve(source.rows)
        self.directory.step, xp, end = self.step, self.device.xp, 0
        for chunk in source.chunks(source.names):
            start, end = end, end + len(chunk["keys"])
            self.directory.put(self._listing(chunk))
            if len(self) < end:
                return False
            rows = {}
            for name, (shape, dtype, first) in self._stored().items():
                given = CPU.asarray(chunk[name]) if name in chunk else None
                rows[name] = (
                    np.full((end - start, *shape), first, dtype) if given is None else given
                )
                if name != "keys" and self.layout.first is not None:
                    bound = "value_bound" if name == "values" else "state_bound"
                    setattr(
                        self, bound, max(getattr(self, bound), kernels.largest(matrix(rows[name])))
                    )
            self.tier.write(rows, xp.arange(start, end))
        return len(self) == source.rows

    def share(self, keys: Array, values: Array, index: Self) -> None:
        raise TypeError("a spilled table cannot share arrays")

    # ---- Memory

    def set_states(self, states: dict[str, Column], keep: bool) -> None:
        self.cache.store.set_states(states, keep)
        self.columns = self.cache.store.columns
        if not keep:  # older records stay as they are, and their states are ignored
            self.tier.log.format = Format(self._stored())
            self.version += 1

    def reserve(self, rows: int) -> None:
        self._require_room(rows)
        self.directory.reserve(rows)

    def trim(self, rows: int) -> None:
        self.directory.trim(rows)

    def shrink(self) -> None:
        self.tier.compact_all()
        self.directory.shrink()
        self.cache.store.shrink()

    def clear(self) -> None:
        self.cache.clear()
        self.directory.clear()
        self.tier.log.drop_before(self.tier.log.head)
        self.version += 1


class _Prefetch(Future[Array]):
    """`work` runs in a thread of its own. `finish` runs in the caller's, and so on its stream."""

    def __init__(self, work: Callable[[], Chunk], finish: Callable[[Chunk], Array]) -> None:
        super().__init__()
        self._finish, self._rows = finish, None
        self.set_running_or_notify_cancel()
        try:
            threading.Thread(target=base.fulfil, args=(self, work), daemon=True).start()
        except RuntimeError:  # the interpreter is ending, or has no more threads
            base.fulfil(self, work)

    def result(self, timeout: float | None = None) -> Array:
        if self._rows is None:
            self._rows = self._finish(super().result(timeout))
        return self._rows
