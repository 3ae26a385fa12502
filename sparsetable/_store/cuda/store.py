"""The store that keeps its rows in a GPU's memory.

A write first allocates all that it needs and binds its kernels. Only then does it launch them.
"""

from contextlib import suppress
from typing import Any, NamedTuple, Self

import cupy
import numpy as np

from sparsetable._store.base import (
    COUNT_BITS,
    MAX_COUNT,
    SCRAMBLE,
    STEP_SHIFT,
    Array,
    Chunk,
    Column,
    Device,
    FirstValues,
    Gradient,
    Layout,
    Rule,
    absent_error,
    matrix,
)
from sparsetable._store.changes import Changes
from sparsetable._store.cuda import kernels
from sparsetable._store.cuda.groups import Groups
from sparsetable._store.cuda.index import ERASED
from sparsetable._store.cuda.kernels import KEYS, Launch, Teams, stepping
from sparsetable._store.cuda.lock import StreamLock
from sparsetable._store.cuda.memory import Memory
from sparsetable._store.cuda.pages import bind_copy
from sparsetable._store.local import CHANGED, LocalStore, fixed_columns
from sparsetable._store.overflow import largest_finite, overflow_error

# In the order of the kernels' enums.
DISTRIBUTIONS = ("constant", "uniform", "normal")
MISSING = ("init", "zeros", "keep")
POOLINGS = ("sum", "mean", "max")

_ZEROS = FirstValues("constant", 0.0, 0.0, 0)
_NO_STATE = ((None, None, 0, 0), 0.0)


class _Batch(NamedTuple):
    groups: Groups
    slots: Array  # of each group. Absent keys have those that they are to get
    size: int  # of the store, once they have


class GpuStore(LocalStore):
    RANKING_BYTES = 10  # CuPy's flatnonzero keeps a running count
    _SCAN_ROWS = 1 << 24

    lock: StreamLock

    def __init__(self, layout: Layout, device: Device) -> None:
        self.layout, self.device, self.lock = layout, device, StreamLock(device)
        self.columns, self.changes = fixed_columns(layout), Changes(np)
        self.step = self.removals = self.version = self._tick = 0
        self.is_borrowed = False
        self._states: list[str] = []
        self._memory = Memory(self.columns)
        self._kernels, self._vectors = kernels.for_rows(layout.dtype, layout.width)

    def __del__(self) -> None:
        with suppress(Exception):  # CUDA may have shut down
            self.lock.drain()  # or the pool could lend out memory that a stream still reads

    def __len__(self) -> int:
        with self.lock.host.reading:
            return self._memory.size

    def set_tick(self, tick: int) -> None:
        self._tick = tick

    def require_writable(self) -> None:
        if self.is_borrowed:
            raise ValueError("the table is read-only; table.copy() gives one that can be changed")

    def _table(self) -> tuple[Any, ...]:
        """rows.cu's Table."""
        pages, padding_key = self._memory.pages, self.layout.padding_key
        states = [(pages[name].rows, float(self.columns[name].first)) for name in self._states]
        distribution, shift, scale, seed = self.layout.first or _ZEROS
        return (
            (self._memory.size, self._vectors, pages["values"].rows),
            (*states, _NO_STATE, _NO_STATE)[:2],
            (DISTRIBUTIONS.index(distribution), float(shift), float(scale), seed),
            (padding_key is not None, padding_key),
        )

    # ---- Columns

    def column(self, name: str) -> Array:
        return self._memory.whole(name)

    def _matrix(self, name: str) -> Array:
        return self._memory.pages[name]

    def _span(self, name: str, start: int, stop: int) -> Array:
        pages = self._memory.pages[name]
        rows = cupy.empty((stop - start, pages.shape[1]), pages.dtype)
        bind_copy(len(rows), rows, 0, pages, start)()
        return rows.reshape(len(rows), *pages.column.shape)

    def _set_span(self, name: str, start: int, rows: Array) -> None:
        bind_copy(len(rows), self._memory.pages[name], start, matrix(rows), 0)()

    def _add_changed(self) -> None:
        memory = self._memory  # whose pages a reader may be going through
        memory.pages = {**memory.pages, "changed": memory.filled("changed", CHANGED)}

    def _changed(self) -> Array:
        return self._memory.whole("changed")

    def mark(self, name: str, rows: int, instead_of: str | None = None) -> None:
        with self.lock.frozen:
            super().mark(name, rows, instead_of)
            cupy.cuda.get_current_stream().synchronize()  # reads on other streams do not wait

    def _ranked_up_to(self, bits: int, rank: int, lot: int) -> tuple[Array, Array]:
        usage, is_low = self.column("usage"), cupy.empty(self._memory.size, bool)
        KEYS.run(
            "mark_ranked",
            len(usage),
            (usage, self.column("keys"), bits, rank, lot, SCRAMBLE),
            is_low,
        )
        slots = cupy.flatnonzero(is_low)
        usage = usage[slots]
        return slots, usage >> bits | usage << (-bits % 64)

    # ---- Reading. Nothing here waits for the GPU, unless an absent key must raise.

    def contains(self, key: int) -> bool:
        with self.lock.reading:
            return super().contains(key)

    def find(self, keys: Array) -> Array:
        with self.lock.reading:
            return self._memory.index.find(keys)

    def has(self, keys: Array) -> Array:
        with self.lock.reading:
            return self._memory.index.find(keys) >= 0

    def _slots(self, keys: Array, missing: str) -> tuple[Array, int]:
        """The keys' slots, and `missing` as the kernels know it."""
        slots = self._memory.index.find(keys)
        if missing != "error":
            return slots, MISSING.index(missing)
        absent = keys[slots < 0]
        if self.layout.padding_key is not None:
            absent = absent[absent != self.layout.padding_key]
        if len(absent):
            raise absent_error(absent.tolist())
        return slots, MISSING.index("zeros")

    def read(
        self, keys: Array, missing: str, out: Array | None = None, found: Array | None = None
    ) -> Array:
        with self.lock.reading:
            layout, flat = self.layout, keys.reshape(-1)
            slots, code = self._slots(flat, missing)
            if found is not None:
                found[...] = (slots >= 0).reshape(keys.shape)
            if out is None:
                out = cupy.empty(keys.shape + layout.shape, layout.read_dtype)
            if layout.first is None:
                rows = out.reshape(keys.size, layout.width)
                bind_copy(keys.size, rows, 0, self._matrix("values"), slots, missing == "zeros")()
                return out
            aligned = out.copy() if out.data.ptr % 16 else out
            teams = Teams.moving(keys.size, self._vectors)
            self._kernels.run("read_rows", teams, self._table(), flat, slots, code, aligned)
            if aligned is not out:
                out[...] = aligned
            return out

    def pool(
        self,
        keys: Array,
        offsets: Array,
        mode: str,
        weights: Array | None,
        missing: str,
        winners: Array | None = None,
    ) -> Array:
        with self.lock.reading:
            out = cupy.empty((len(offsets) - 1, *self.layout.shape), self.layout.read_dtype)
            search = keys, *self._slots(keys, missing)
            bags = offsets, POOLINGS.index(mode), weights
            teams = Teams.of(len(out), self._vectors)
            self._kernels.run("pool_bags", teams, self._table(), *search, *bags, out, winners)
            return out

    # ---- Writing

    def _plan(self, keys: Array) -> _Batch:
        self.require_writable()
        groups, size = Groups(keys), self._memory.size
        slots = self._memory.index.find(groups.keys)
        ranks = cupy.cumsum(is_absent := slots < 0)
        if absent := int(ranks[-1]) if len(groups) else 0:
            slots = cupy.where(is_absent, ranks + (size - 1), slots)
        return _Batch(groups, slots, size + absent)

    def _make_room(self, batch: _Batch) -> None:
        if batch.size > self._memory.size:
            self._memory.grow(batch.size, with_spare=True)
            self._memory.index.tidy(self.column("keys"))

    def _commit(
        self, batch: _Batch, counts: Array | None, write: Launch, step: int, draws: bool = True
    ) -> None:
        """Make the absent keys' rows, record the write as of `step`, and launch it."""
        (groups, slots, size), memory = batch, self._memory
        now = step << STEP_SHIFT | self._tick << COUNT_BITS
        ledger = *map(memory.address, ("keys", "usage", "changed")), memory.size, now, MAX_COUNT
        counts = groups.counts(counts) if self.layout.counted else None
        index, keys = memory.index.struct, groups.keys
        note = KEYS.bind("note_writes", len(keys), index, ledger, keys, slots, counts)
        starts = size > memory.size and self._vectors and (draws or self._states)
        teams = Teams.of(len(keys) if starts else 0, self._vectors)
        start = self._kernels.bind("first_rows", teams, self._table(), keys, slots, int(draws))
        for launch in note, start, write:
            launch()
        memory.size, self.step, self.version = size, step, self.version + 1

    def write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Array:
        groups, slots, _ = batch = self._plan(keys)
        is_new = groups.is_first & (slots >= self._memory.size)[groups.numbers]
        self._make_room(batch)
        copy: Launch = lambda: None  # noqa: E731
        if rows is not None:
            copy = bind_copy(len(groups), self._matrix("values"), slots, rows, groups.lasts())
        self._commit(batch, counts, copy, self.step, draws=rows is None)
        return is_new

    def add(self, keys: Array, rows: Array, counts: Array | None = None) -> None:
        groups, slots, _ = batch = self._plan(keys)
        terms, teams = groups.terms(Gradient(keys, rows)), Teams.of(len(groups), self._vectors)
        self._make_room(batch)
        add = self._kernels.bind("add_groups", teams, self._table(), terms, slots)
        self._commit(batch, counts, add, self.step)

    def check(self, gradient: Gradient, rule: Rule) -> None:
        self._try(gradient, rule)

    def apply(self, gradient: Gradient, rule: Rule) -> None:
        batch, teams, arguments = self._try(gradient, rule)
        self._make_room(batch)
        module = stepping(self._kernels, rule.formula)
        take = module.bind("take_step", teams, self._table(), *arguments, self.step + 1)
        self._commit(batch, gradient.counts, take, self.step + 1)

    def _try(self, gradient: Gradient, rule: Rule) -> tuple[_Batch, Teams, tuple[Any, ...]]:
        """Run the step without writing. That reads about as much as bounding it would."""
        conditions = self, self.version, rule
        if gradient.trial is not None and gradient.trial[0] == conditions:
            return gradient.trial[1]  # type: ignore[no-any-return]
        groups, slots, _ = batch = self._plan(gradient.keys)
        numbers = tuple(map(float, (rule.weight_decay, *rule.settings, 0, 0, 0, 0)[:6]))
        arguments = groups.terms(gradient), numbers, groups.keys, slots
        teams, culprit = Teams.of(len(groups), self._vectors), cupy.full(1, len(groups), np.uint64)
        limit, module = largest_finite(self.layout.dtype), stepping(self._kernels, rule.formula)
        module.run("try_step", teams, self._table(), *arguments, limit, culprit)
        if (group := culprit.item()) < len(groups):
            raise overflow_error(int(groups.keys[group]))
        gradient.trial = conditions, (batch, teams, arguments)
        return batch, teams, arguments

    def erase(self, keys: Array) -> Array:
        with self.lock.writing:
            self.require_writable()
            memory, keys = self._memory, Groups(keys).keys
            slots = memory.index.find(keys)
            found = cupy.flatnonzero(slots >= 0)
            if not len(found):
                return keys[:0]
            keys, slots, size = keys[found], slots[found], memory.size - len(found)
            # As on the CPU, the rows that stay past the new size move into the holes before it.
            stays = cupy.ones(len(keys), bool)
            stays[slots[slots >= size] - size] = False
            holes, movers = slots[slots < size], cupy.flatnonzero(stays) + size
            touched = cupy.concatenate([keys, self.column("keys")[movers]])
            targets = cupy.concatenate([cupy.full(len(keys), ERASED, np.int64), holes])
            launches = [KEYS.bind("redirect", len(touched), memory.index.struct, touched, targets)]
            launches += [bind_copy(len(holes), p, holes, p, movers) for p in memory.pages.values()]
            logged = keys.get() if self.changes.names() else ()
            for launch in launches:
                launch()
            memory.size, memory.index.erased = size, memory.index.erased + len(keys)
            self.version, self.removals = self.version + 1, self.removals + len(keys)
            self.changes.note_erased(logged, self.removals, size)
            return keys

    def restore(self, chunk: Chunk) -> None:
        with self.lock.writing:
            super().restore(chunk)

    def set_states(self, states: dict[str, Column], keep: bool) -> None:
        self.require_writable()
        memory = self._memory
        if not keep or list(states) != self._states:
            with memory.replacing():
                fresh = {name: memory.filled(name, column) for name, column in states.items()}
                kept = {name: p for name, p in memory.pages.items() if name not in self._states}
                memory.pages = kept | fresh
            self.changes.forget_all()
            self.version += 1
        self._states, self.columns = list(states), {**fixed_columns(self.layout), **states}

    # ---- Memory

    @property
    def capacity(self) -> int:  # type: ignore[override]
        return self._memory.capacity

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._memory.nbytes + self.changes.nbytes

    def reserve(self, rows: int) -> None:
        with self.lock.writing:
            self.require_writable()
            # Admission reserves a little more with each step.
            self._memory.grow(rows, with_spare=self._memory.size > 0)

    def trim(self, rows: int) -> None:
        with suppress(MemoryError):  # the smaller parts come before the larger ones go
            self._memory.shrink(max(rows, self._memory.size), tolerance=3)

    def shrink(self) -> None:
        self.require_writable()
        self._memory.shrink(self._memory.size, tolerance=1)

    def clear(self) -> None:
        self.require_writable()
        memory = self._memory
        with memory.replacing():
            empty = Memory({name: pages.column for name, pages in memory.pages.items()})
            self.version, self.removals = self.version + 1, self.removals + memory.size
            vars(memory).update(vars(empty))

    def share(self, keys: Array, values: Array, index: Self) -> None:
        with self.lock.writing:
            arrays = {"keys": keys[:, None], "values": matrix(values)}
            self._memory = Memory.over(self.columns, arrays, index._memory.index)
            self.is_borrowed = True

    def swap(self, other: Self) -> None:
        with other.lock.writing:
            cupy.cuda.get_current_stream().synchronize()  # for the work on both
            ours, theirs = dict(vars(self)), dict(vars(other))
            removals = self.removals + self._memory.size + 1
            vars(self).update(theirs, lock=self.lock, removals=removals, version=self.version + 1)
            vars(other).update(ours, lock=other.lock, step=self.step)
        self.changes.forget_all()
