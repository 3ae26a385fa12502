"""The store that keeps its rows in a GPU's memory.

A plan allocates all that a write needs and binds its kernels. Its commit only launches them.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple, Self

import cupy
import numpy as np

from sparsetable._store import base
from sparsetable._store.base import (
    CHANGED,
    MAX_COUNT,
    SCRAMBLE,
    Array,
    Chunk,
    Column,
    Device,
    FirstValues,
    Gradient,
    Layout,
    Rule,
    Store,
    absent_error,
    matrix,
    usage_at,
)
from sparsetable._store.cuda import kernels
from sparsetable._store.cuda.groups import Groups
from sparsetable._store.cuda.index import ERASED
from sparsetable._store.cuda.kernels import KEYS, Launch, Teams, stepping
from sparsetable._store.cuda.lock import StreamLock
from sparsetable._store.cuda.memory import Memory
from sparsetable._store.cuda.pages import bind_copy
from sparsetable._store.overflow import largest_finite, overflow_error

# In the order of the kernels' enums.
DISTRIBUTIONS = ("constant", "uniform", "normal")
MISSING = ("init", "zeros", "keep")
POOLINGS = ("sum", "mean", "max")

_ZEROS = FirstValues("constant", 0.0, 0.0, 0)
_NO_STATE = ((None, None, 0, 0), 0.0)


class _Located(NamedTuple):
    groups: Groups
    slots: Array  # of each group. Absent keys have those that they are to get
    size: int  # of the store, once they have


class Plan(NamedTuple):
    launches: list[Launch]
    size: int
    step: int
    revision: int
    result: Array = None


class GpuStore(Store):
    SCAN_ROWS = 1 << 24

    lock: StreamLock

    def __init__(self, layout: Layout, device: Device) -> None:
        self.layout, self.device, self.lock = layout, device, StreamLock(device)
        self.columns, self.is_borrowed = layout.columns, False
        self.step = self.created = self.removals = self.version = 0
        self.value_bound = self.state_bound = math.inf  # it tries each step instead
        self._states: list[str] = []
        self.memory = Memory(self.columns)
        self._kernels, self._vectors = kernels.for_rows(layout.dtype, layout.width)

    def __del__(self) -> None:
        with suppress(Exception):  # CUDA may have shut down
            self.lock.drain()  # or the pool could lend out memory that a stream still reads

    def __len__(self) -> int:
        with self.lock.host.reading:
            return self.memory.size

    def share_lock(self, lock: base.ReadWriteLock) -> None:
        self.lock.drain()  # the other lock knows nothing of this one's work
        super().share_lock(lock)

    def require_writable(self) -> None:
        if self.is_borrowed:
            raise ValueError("the table is read-only; table.copy() gives one that can be changed")

    def _table(self) -> tuple[Any, ...]:
        """rows.cu's Table."""
        pages, padding_key = self.memory.pages, self.layout.padding_key
        states = [(pages[name].rows, float(self.columns[name].first)) for name in self._states]
        distribution, shift, scale, seed = self.layout.first or _ZEROS
        return (
            (self.memory.size, self._vectors, pages["values"].rows),
            (*states, _NO_STATE, _NO_STATE)[:2],
            (DISTRIBUTIONS.index(distribution), float(shift), float(scale), seed),
            (padding_key is not None, padding_key),
        )

    # ---- Columns

    def column(self, name: str) -> Array:
        return self.memory.view(name)

    def _matrix(self, name: str) -> Array:
        return self.memory.pages[name]

    def span(self, name: str, start: int, stop: int, copy: bool = False) -> Array:
        pages = self.memory.pages[name]
        rows = cupy.empty((stop - start, pages.shape[1]), pages.dtype)
        bind_copy(len(rows), rows, 0, pages, start)()
        return rows.reshape(len(rows), *pages.column.shape)

    def changed(self, add: bool = False) -> Array:
        memory = self.memory
        if add and "changed" not in memory.pages:
            with memory.replacing():  # a new dict, since a reader may be going through the old
                memory.pages = {**memory.pages, "changed": memory.filled("changed", CHANGED)}
        return memory.view("changed") if "changed" in memory.pages else None

    def ranked_up_to(self, bits: int, rank: int, tie_break: int) -> tuple[Array, Array]:
        usage, is_low = self.column("usage"), cupy.empty(self.memory.size, bool)
        KEYS.run(
            "mark_ranked",
            len(usage),
            (usage, self.column("keys"), bits, rank, tie_break, SCRAMBLE),
            is_low,
        )
        slots = cupy.flatnonzero(is_low)
        usage = usage[slots]
        return slots, usage >> bits | usage << (-bits % 64)

    # ---- Reading. Nothing here waits for the GPU, unless an absent key must raise.

    def contains(self, key: int) -> bool:
        with self.lock.reading:
            return bool(self.has(cupy.array([key], np.int64))[0])

    def find(self, keys: Array) -> Array:
        with self.lock.reading:
            return self.memory.index.find(keys)

    def has(self, keys: Array) -> Array:
        with self.lock.reading:
            return self.memory.index.find(keys) >= 0

    def _slots(self, keys: Array, missing: str) -> tuple[Array, int]:
        """The keys' slots, and `missing` as the kernels know it."""
        slots = self.memory.index.find(keys)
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

    def _locate(self, keys: Array) -> _Located:
        self.require_writable()
        groups, size = Groups(keys), self.memory.size
        slots = self.memory.index.find(groups.keys)
        ranks = cupy.cumsum(is_absent := slots < 0)
        if absent := int(ranks[-1]) if len(groups) else 0:
            slots = cupy.where(is_absent, ranks + (size - 1), slots)
        return _Located(groups, slots, size + absent)

    def _make_room(self, batch: _Located) -> None:
        self.memory.free_retired()
        if batch.size > self.memory.size:
            self.memory.grow(batch.size, with_spare=True)
            self.memory.index.tidy(self.column("keys"))

    def _plan(
        self, batch: _Located, counts: Array | None, step: int, tick: int, draws: bool = True
    ) -> Plan:
        """What makes the absent keys' rows, and records a write as of `step`."""
        (groups, slots, size), memory = batch, self.memory
        now = usage_at(step, tick)
        columns = *map(memory.address, ("keys", "usage", "changed")), memory.size, now, MAX_COUNT
        counts = groups.counts(counts) if self.layout.counted else None
        index, keys = memory.index.struct, groups.keys
        note = KEYS.bind("note_writes", len(keys), index, columns, keys, slots, counts)
        starts = size > memory.size and self._vectors and (draws or self._states)
        teams = Teams.of(len(keys) if starts else 0, self._vectors)
        start = self._kernels.bind("first_rows", teams, self._table(), keys, slots, int(draws))
        return Plan([note, start], size, step, memory.revision)

    def plan_write(
        self, keys: Array, rows: Array | None, counts: Array | None = None, tick: int = 0
    ) -> Plan:
        groups, slots, _ = batch = self._locate(keys)
        is_new = groups.is_first & (slots >= self.memory.size)[groups.numbers]
        self._make_room(batch)
        plan = self._plan(batch, counts, self.step, tick, draws=rows is None)
        if rows is not None:
            values = self._matrix("values")
            plan.launches.append(bind_copy(len(groups), values, slots, rows, groups.lasts()))
        return plan._replace(result=is_new)

    def plan_put(self, chunk: Chunk) -> Plan:
        groups, slots, _ = batch = self._locate(chunk["keys"])
        self._make_room(batch)
        plan, lasts = self._plan(batch, None, self.step, 0, draws=False), groups.lasts()
        for name in chunk.keys() - {"keys"}:
            rows = matrix(chunk[name])
            plan.launches.append(bind_copy(len(groups), self._matrix(name), slots, rows, lasts))
        return plan

    def plan_add(self, keys: Array, rows: Array, counts: Array | None, tick: int) -> Plan:
        groups, slots, _ = batch = self._locate(keys)
        terms, teams = groups.terms(Gradient(keys, rows)), Teams.of(len(groups), self._vectors)
        self._make_room(batch)
        plan = self._plan(batch, counts, self.step, tick)
        plan.launches.append(self._kernels.bind("add_groups", teams, self._table(), terms, slots))
        return plan

    def check(self, gradient: Gradient, rule: Rule) -> Gradient:
        self._try(gradient, rule)
        return gradient

    def plan_step(self, gradient: Gradient, rule: Rule) -> Plan:
        batch, teams, arguments = self._try(gradient, rule)
        self._make_room(batch)
        plan = self._plan(batch, gradient.counts, self.step + 1, 0)
        module = stepping(self._kernels, rule.formula)
        plan.launches.append(module.bind("take_step", teams, self._table(), *arguments, plan.step))
        return plan

    def _try(self, gradient: Gradient, rule: Rule) -> tuple[_Located, Teams, tuple[Any, ...]]:
        """Run the step without writing. That reads about as much as bounding it would."""
        groups, slots, _ = batch = self._locate(gradient.keys)
        numbers = tuple(map(float, (rule.weight_decay, *rule.settings, 0, 0, 0, 0)[:6]))
        arguments = groups.terms(gradient), numbers, groups.keys, slots
        teams, culprit = Teams.of(len(groups), self._vectors), cupy.full(1, len(groups), np.uint64)
        limit, module = largest_finite(self.layout.dtype), stepping(self._kernels, rule.formula)
        module.run("try_step", teams, self._table(), *arguments, limit, culprit)
        if (group := culprit.item()) < len(groups):
            raise overflow_error(int(groups.keys[group]))
        return batch, teams, arguments

    def plan_erase(self, keys: Array, after: Any = None) -> Plan:
        self.require_writable()
        memory, keys = self.memory, Groups(keys).keys
        before = after or Plan([], memory.size, self.step, memory.revision - 1)
        slots = memory.index.find(keys)
        found = cupy.flatnonzero(slots >= 0)
        keys, slots, size = keys[found], slots[found], before.size - len(found)
        plan = Plan([], size, before.step, before.revision + 1, keys)
        if not len(keys):
            return plan
        # As on the CPU, the rows that stay past the new size move into the holes before it.
        stays = cupy.ones(len(keys), bool)
        stays[slots[slots >= size] - size] = False
        holes, movers = slots[slots < size], cupy.flatnonzero(stays) + size
        targets = cupy.concatenate([cupy.full(len(keys), ERASED, np.int64), holes])
        # The movers' keys are read at the commit, since `after` may yet have to write them.
        touched = cupy.concatenate([keys, movers])
        plan.launches.extend(
            [
                bind_copy(len(movers), touched[:, None], len(keys), memory.pages["keys"], movers),
                KEYS.bind("redirect", len(touched), memory.index.struct, touched, targets),
                *(bind_copy(len(holes), p, holes, p, movers) for p in memory.pages.values()),
            ]
        )
        return plan

    def is_current(self, plan: Any) -> bool:
        return bool(plan.revision == self.memory.revision)

    def cancel_plans(self) -> None:
        self.memory.revision += 1

    def commit(self, plan: Any) -> bool:
        if not self.is_current(plan):
            return False
        for launch in plan.launches:
            launch()
        memory, gained = self.memory, plan.size - self.memory.size
        self.created += max(gained, 0)
        self.removals += max(-gained, 0)
        memory.index.erased += max(-gained, 0)
        self.version += bool(plan.launches)
        memory.size, self.step, memory.revision = plan.size, plan.step, plan.revision + 1
        return True

    def share(self, keys: Array, values: Array, index: Self) -> None:
        arrays = {"keys": keys[:, None], "values": matrix(values)}
        self.memory.share(arrays, index.memory.index)
        self.is_borrowed = True

    # ---- Memory

    def set_states(self, states: dict[str, Column], keep: bool) -> None:
        self.require_writable()
        memory = self.memory
        if not keep:
            with memory.replacing():
                fresh = {name: memory.filled(name, column) for name, column in states.items()}
                kept = {name: p for name, p in memory.pages.items() if name not in self._states}
                memory.pages = kept | fresh
            self.version += 1
        self._states, self.columns = list(states), {**self.layout.columns, **states}

    @property
    def capacity(self) -> int:
        return self.memory.capacity

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    def reserve(self, rows: int) -> None:
        self.require_writable()
        self.memory.grow(rows, with_spare=self.memory.size > 0)

    def trim(self, rows: int) -> None:
        self.memory.shrink(max(rows, self.memory.size), tolerance=3)

    def shrink(self) -> None:
        self.require_writable()
        self.memory.shrink(self.memory.size, tolerance=1)

    def clear(self) -> None:
        self.require_writable()
        size = self.memory.size
        self.memory.clear()
        self.version, self.removals = self.version + 1, self.removals + size
