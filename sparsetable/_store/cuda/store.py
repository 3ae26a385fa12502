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
    MODES,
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
from sparsetable._store.cpu.runtime import kernels as host
from sparsetable._store.cuda import kernels
from sparsetable._store.cuda.groups import Groups, packed
from sparsetable._store.cuda.index import ERASED
from sparsetable._store.cuda.kernels import KEYS, Launch, Teams, stepping
from sparsetable._store.cuda.lock import StreamLock
from sparsetable._store.cuda.memory import Memory
from sparsetable._store.cuda.pages import bind_copy
from sparsetable._store.cuda.survey import Findings, Survey, Surveyed
from sparsetable._store.overflow import largest_finite, overflow_error

# In the order of the kernels' enums.
DISTRIBUTIONS = ("constant", "uniform", "normal")
MISSING = ("init", "zeros", "keep")

_ZEROS = FirstValues("constant", 0.0, 0.0, 0)
_NO_STATE = ((None, None, 0, 0), 0.0)


class _Located(NamedTuple):
    keys: Array  # distinct
    slots: Array  # Absent keys have those that they are to get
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
        self.value_bound = self.state_bound = math.inf  # the host hears of them at each step
        self._states: list[str] = []
        self.memory = Memory(self.columns)
        self._kernels, self._vectors = kernels.for_rows(layout.dtype, layout.width)
        self._bounds: Array = None  # bounds.cu's Bounds, if the table learns
        if layout.learns:
            with self.lock.writing:  # which orders other streams after it
                self._bounds = cupy.zeros(2, np.int64)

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
        return self.eligible_up_to(bits, rank, tie_break, None)

    def eligible_up_to(
        self, bits: int, rank: int, tie_break: int, eligible: Array | None
    ) -> tuple[Array, Array]:
        usage, is_low = self.column("usage"), cupy.empty(self.memory.size, bool)
        KEYS.run(
            "mark_ranked",
            len(usage),
            (usage, self.column("keys"), bits, rank, tie_break, SCRAMBLE),
            is_low,
        )
        slots = cupy.flatnonzero(is_low if eligible is None else is_low & eligible)
        usage = usage[slots]
        return slots, usage >> bits | usage << (-bits % 64)

    # ---- Reading. Nothing here waits for the GPU, unless an absent key must raise.

    def contains(self, key: int) -> bool:
        with self.lock.reading:
            return bool(self.has(cupy.array([key], np.int64))[0])

    def find(self, keys: Array, out: Array | None = None) -> Array:
        with self.lock.reading:
            return self.memory.index.find(keys, out)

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
            bags = offsets, MODES.index(mode), weights
            teams = Teams.of(len(out), self._vectors)
            self._kernels.run("pool_bags", teams, self._table(), *search, *bags, out, winners)
            return out

    # ---- Writing

    def _locate(
        self, keys: Array, absent: int | None = None, slots: Array | None = None
    ) -> _Located:
        """Of distinct keys. It waits, unless it is told how many are `absent`."""
        self.require_writable()
        size, slots = self.memory.size, self.memory.index.find(keys) if slots is None else slots
        if absent == 0 or not len(keys):
            return _Located(keys, slots, size)
        ranks = cupy.cumsum(is_absent := slots < 0)
        slots = cupy.where(is_absent, ranks + (size - 1), slots)
        return _Located(keys, slots, size + (absent or int(ranks[-1])))

    def _make_room(self, batch: _Located) -> None:
        self.memory.free_retired()
        if batch.size > self.memory.size:
            self.memory.grow(batch.size, with_spare=True)
            self.memory.index.tidy(self.column("keys"))

    def _plan(
        self, batch: _Located, counts: Array | None, step: int, tick: int, draws: bool = True
    ) -> Plan:
        """What makes the absent keys' rows, and records a write as of `step`."""
        self._make_room(batch)
        (keys, slots, size), memory = batch, self.memory
        now = usage_at(step, tick)
        columns = *map(memory.address, ("keys", "usage", "changed")), memory.size, now, MAX_COUNT
        note = KEYS.bind(
            "note_writes", len(keys), memory.index.struct, columns, keys, slots, counts
        )
        starts = size > memory.size and self._vectors and (draws or self._states)
        teams = Teams.of(len(keys) if starts else 0, self._vectors)
        start = self._kernels.bind("first_rows", teams, self._table(), keys, slots, int(draws))
        return Plan([note, start], size, step, memory.revision)

    def _counts(self, groups: Groups, counts: Array | None) -> Array | None:
        return groups.counts(counts) if self.layout.counted else None

    def _measuring(self, slots: Array) -> Launch:
        """What keeps the bounds true, once these rows have been written."""
        teams = Teams.of(0 if self._bounds is None else len(slots), self._vectors)
        return self._kernels.bind("measure_rows", teams, self._table(), slots, self._bounds)

    def plan_write(
        self, keys: Array, rows: Array | None, counts: Array | None = None, tick: int = 0
    ) -> Plan:
        _, slots, _ = batch = self._locate((groups := Groups(keys)).keys)
        is_new = groups.is_first & (slots >= self.memory.size)[groups.numbers]
        plan = self._plan(batch, self._counts(groups, counts), self.step, tick, draws=rows is None)
        if rows is not None:
            write = bind_copy(len(groups), self._matrix("values"), slots, rows, groups.lasts())
            plan.launches.extend([write, self._measuring(slots)])
        return plan._replace(result=is_new)

    def plan_insert(self, keys: Array, counts: Array, absent: int) -> Plan:
        return self._plan(self._locate(keys, absent), counts, self.step, 0)

    def plan_put(self, chunk: Chunk) -> Plan:
        _, slots, _ = batch = self._locate((groups := Groups(chunk["keys"])).keys)
        plan = self._plan(batch, self._counts(groups, None), self.step, 0, draws=False)
        lasts = groups.lasts()
        for name in chunk.keys() - {"keys"}:
            rows = matrix(chunk[name])
            plan.launches.append(bind_copy(len(groups), self._matrix(name), slots, rows, lasts))
        plan.launches.append(self._measuring(slots))
        return plan

    def plan_add(self, keys: Array, rows: Array, counts: Array | None, tick: int) -> Plan:
        _, slots, _ = batch = self._locate((groups := Groups(keys)).keys)
        terms, teams = groups.terms(Gradient(keys, rows)), Teams.of(len(groups), self._vectors)
        plan = self._plan(batch, self._counts(groups, counts), self.step, tick)
        add = self._kernels.bind("add_groups", teams, self._table(), terms, slots)
        plan.launches.extend([add, self._measuring(slots)])
        return plan

    # ---- Steps

    def survey(self, gradient: Gradient) -> Survey:
        with self.lock.reading:
            return Survey(gradient, self.memory, self._bounds)

    def check(self, gradient: Gradient, rule: Rule) -> Gradient:
        return self._checked(gradient, rule)[0]

    def plan_step(self, gradient: Gradient, rule: Rule) -> Plan:
        return self._plan_step(*self._checked(gradient, rule), rule)

    def plan_checked_step(self, gradient: Gradient, rule: Rule, absent: int) -> Plan:
        return self._plan_step(gradient, self._locate(gradient.keys, absent), rule)

    def _checked(self, gradient: Gradient, rule: Rule) -> tuple[Gradient, _Located]:
        """The gradient's sums and their rows. Only a step that may overflow is tried."""
        self.require_writable()
        known = gradient.known if isinstance(gradient, Surveyed) else None
        if known is not None and known[0].is_current(self.memory):
            found = known[1]
        else:
            survey = Survey(gradient, self.memory, self._bounds)
            found = survey.findings(survey.facts.get())
        batch = self._locate(found.summed.keys, found.absent, found.slots)
        if len(batch.keys) and not self._surely_fits(found, rule):
            culprit = cupy.full(1, len(batch.keys), np.uint64)
            limits = map(largest_finite, (self.layout.dtype, self.layout.read_dtype))
            self._stepping("try_step", found.summed, batch, rule, *limits, culprit)()
            if (position := culprit.item()) < len(batch.keys):
                raise overflow_error(int(batch.keys[position]))
        return found.summed, batch

    def _surely_fits(self, found: Findings, rule: Rule) -> bool:
        # A NaN goes first, where max() keeps it.
        value = max(found.value_bound, 1.01 * (self.layout.first or _ZEROS).largest)
        state = max([found.state_bound, *(self.columns[name].first for name in self._states)])
        return host.surely_fits(rule, self.layout, found.summed.largest or 0.0, value, state)

    def _plan_step(self, summed: Gradient, batch: _Located, rule: Rule) -> Plan:
        plan = self._plan(batch, summed.counts, self.step + 1, 0)
        step = self._stepping("take_step", summed, batch, rule, plan.step, self._bounds)
        plan.launches.append(step)
        return plan

    def _stepping(
        self, name: str, summed: Gradient, batch: _Located, rule: Rule, *more: Any
    ) -> Launch:
        numbers = tuple(map(float, (rule.weight_decay, *rule.settings, 0, 0, 0, 0)[:6]))
        arguments = self._table(), (summed.rows, summed.sources), numbers, batch.keys, batch.slots
        teams = Teams.of(len(batch.keys), self._vectors)
        return stepping(self._kernels, rule.formula).bind(name, teams, *arguments, *more)

    # ---- Erasing, and committing

    def plan_erase(self, keys: Array, after: Any = None) -> Plan:
        keys = Groups(keys).keys
        return self.plan_removal(keys[self.memory.index.find(keys) >= 0], after)

    def plan_removal(self, keys: Array, after: Any = None) -> Plan:
        self.require_writable()
        memory, count = self.memory, len(keys)
        before = after or Plan([], memory.size, self.step, memory.revision - 1)
        plan = Plan([], size := before.size - count, before.step, before.revision + 1, keys)
        if not count:
            return plan
        # As on the CPU, the rows that stay past the new size move into the holes before it. Both
        # lists are filled up with -1, which the kernels skip, so the host need not know how many.
        slots, stays = memory.index.find(keys), cupy.ones(count + 1, bool)
        stays[cupy.maximum(slots - size, -1)] = False
        holes = packed(slots < size, count, slots)
        movers = packed(stays[:-1], count, cupy.arange(size, before.size))
        targets = cupy.concatenate([cupy.full(count, ERASED, np.int64), holes])
        # The movers' keys are read at the commit, since `after` may yet have to write them.
        touched = cupy.concatenate([keys, movers])
        plan.launches.extend(
            [
                bind_copy(count, touched[:, None], count, memory.pages["keys"], movers),
                KEYS.bind("redirect", len(touched), memory.index.struct, touched, targets),
                *(bind_copy(count, p, holes, p, movers) for p in memory.pages.values()),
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
            if self._bounds is not None:
                self._bounds[1:].fill(0)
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
        if self._bounds is not None:
            self._bounds.fill(0)
        self.version, self.removals = self.version + 1, self.removals + size
