"""What each kind of device provides: a `Store`, which is memory and kernels, and its `Device`.

Callers have checked everything that they pass: keys are contiguous int64 arrays on the store's
device, and rows are 2-D, of the right dtype and width.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from sparsetable._store.futures import at_once

Array: TypeAlias = Any  # an array of a device's `xp`
Chunk: TypeAlias = dict[str, Array]  # the same rows of several columns, by name

MAX_ROWS = 2**32 - 1
MAX_BATCH = 2**31 - 1
MAX_WIDTH = 2**24
INDEX_VERSION = 1  # of `Index`
MODES = ("sum", "mean", "max")  # of pooling, in the order of the kernels' enums
# A row's usage is one uint64. From the top: the step of its last write; a tick, which orders the
# writes between two steps; and a count that stops at its maximum.
STEP_SHIFT, COUNT_BITS = 28, 22
MAX_STEP = 2 ** (64 - STEP_SHIFT) - 1
MAX_TICK = 2 ** (STEP_SHIFT - COUNT_BITS) - 1
MAX_COUNT = 2**COUNT_BITS - 1
# Rows of equal usage go by key * SCRAMBLE, since small ids are often the popular ones. An odd
# factor keeps the keys distinct.
SCRAMBLE = -0x61C8864680B583EB
_MASK_ROWS = 1 << 19


def steps_of(usage: Array) -> Array:
    return usage >> STEP_SHIFT


def ticks_of(usage: Array) -> Array:
    return usage >> COUNT_BITS & MAX_TICK


def counts_of(usage: Array) -> Array:
    return usage & MAX_COUNT


def usage_at(step: int, tick: int = 0, count: int = 0) -> int:
    return step << STEP_SHIFT | tick << COUNT_BITS | count


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype that arithmetic on `dtype` is done in."""
    return np.dtype(np.float32) if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype


def matrix(array: Array) -> Array:
    """`array` with its rows flat."""
    return array if array.ndim == 2 else array.reshape(len(array), math.prod(array.shape[1:]))


def join_chunks(chunks: Iterable[Chunk | None], xp: ModuleType = np) -> Chunk | None:
    """The rows of them all, or None if there are none."""
    if len(parts := list(filter(None, chunks))) < 2:
        return parts[0] if parts else None
    return {name: xp.concatenate([part[name] for part in parts]) for name in parts[0]}


def unrepeated(strides: Sequence[int]) -> tuple[Any, ...]:
    """The index that takes each element of a broadcast array once, as a view."""
    return *(slice(None if stride else 1) for stride in strides), ...


class TableChangedError(RuntimeError):
    """A signal handler or a greenlet wrote to a table that its own thread had frozen."""

    def __str__(self) -> str:
        return "the table was changed during this call, as by a signal handler; call it again"


OVERFLOW_MESSAGE = (
    "the gradient of key {} is not finite, or would overflow its row or optimizer state; "
    "nothing was changed. Skip this batch, clip the gradient or lower the learning rate."
)


def absent_error(keys: Sequence[int]) -> KeyError:
    distinct = list(dict.fromkeys(keys))
    names = ", ".join(map(str, distinct[:10]))
    more = f" and {len(distinct) - 10:,} more" if len(distinct) > 10 else ""
    return KeyError(f"not in the table: {names}{more}. has_key tells which keys it has.")


class FirstValues(NamedTuple):
    """An absent row is shift + scale * a draw that depends on (seed, key) alone."""

    distribution: str
    shift: float
    scale: float
    seed: int

    @property
    def largest(self) -> float:
        """A bound on their magnitude."""
        low, high = (-6, 6) if self.distribution == "normal" else (0, 1)
        return max(abs(self.shift + high * self.scale), abs(self.shift + low * self.scale))


class Quantization(StrEnum):
    """The dtype of rows that are stored as codes, and then a float32 scale and bias."""

    qint8 = "qint8"
    qint4 = "qint4"

    @property
    def bits(self) -> int:
        return int(self[-1])

    __repr__ = str.__repr__


@dataclass(frozen=True)
class Layout:
    """What a store is made with, and keeps for life."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    first: FirstValues | None = None
    padding_key: int | None = None  # reads as zeros; the front end keeps it out of writes
    counted: bool = False  # has the column "usage"
    quantization: Quantization | None = None  # then "values" has bytes, and `dtype` is float32

    @property
    def learns(self) -> bool:
        return self.first is not None and self.quantization is None

    @cached_property
    def width(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def read_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.first is None else widened(self.dtype)

    @property
    def columns(self) -> dict[str, Column]:
        """Those that do not depend on the optimizer."""
        columns = {"keys": Column((), np.dtype(np.int64)), "values": Column(self.shape, self.dtype)}
        if self.quantization is not None:
            nbytes = (self.width * self.quantization.bits + 7) // 8 + 8
            columns["values"] = Column((nbytes,), np.dtype(np.uint8))
        return {**columns, "usage": Column((), np.dtype(np.uint64))} if self.counted else columns


class Column(NamedTuple):
    """Something that a store keeps for each row."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    first: float = 0.0  # what an optimizer's state starts at


def row_bytes(column: Column) -> int:
    return math.prod(column.shape) * column.dtype.itemsize


CHANGED = Column((), np.dtype(np.uint8))


class Index(NamedTuple):
    """The CPU store's index, as it is saved."""

    buckets: Array  # rows of 64 bytes
    settings: dict[str, int]


class PackedIndex(NamedTuple):
    """An `Index` in the fewest buckets, which is made as it is read."""

    buckets: int
    pieces: Iterator[Array]  # may raise PackingError
    settings: dict[str, int]


class PackingError(RuntimeError):
    """The keys were chosen to crowd together under this index's seed, or the seed has changed."""


class RowSource(Protocol):
    """Rows to fill a store with."""

    @property
    def names(self) -> Sequence[str]: ...
    @property
    def rows(self) -> int: ...
    def chunks(self, names: Sequence[str], /) -> Iterator[Chunk]: ...
    def copy_into(self, columns: Chunk, device: Device, /) -> None: ...


class Rule(NamedTuple):
    """One step of an optimizer: a function of formulas.h, and the numbers that it takes."""

    formula: str
    settings: tuple[float, ...]
    weight_decay: float = 0.0
    ratio_limit: float = 0.0  # for Adam, a bound on mean / sqrt(square) if one is known


class Gradient(NamedTuple):
    """Terms to sum by key: keys[i] gets weights[i] * rows[sources[i]]."""

    keys: Array  # flat; may repeat
    rows: Array
    sources: Array | None = None  # None: row i
    weights: Array | None = None  # None: 1
    counts: Array | None = None  # the occurrences that each key stands for; None: 1
    largest: float | None = None  # a bound on any term's magnitude, if its maker knows one
    # Its keys are distinct, and it has only counts and packed rows, which are sums from zero.
    is_summed: bool = False

    def take(self, positions: Array) -> Gradient:
        """The terms at `positions`, without copying a row."""
        return Gradient(
            self.keys[positions],
            self.rows,
            positions if self.sources is None else self.sources[positions],
            None if self.weights is None else self.weights[positions],
            None if self.counts is None else self.counts[positions],
            self.largest,
        )

    def without(self, key: int | None) -> Gradient:
        """The terms of all other keys."""
        if key is None or (kept := self.keys != key).all():
            return self
        return self.take(kept.nonzero()[0])

    @staticmethod
    def concatenate(gradients: Sequence[Gradient], device: Device) -> Gradient:
        """Their terms, one after another. `device` must be active."""
        if len(gradients) == 1:
            return gradients[0]
        xp = device.xp
        parts = [g if g.sources is None else device.reduce_by_key(g) for g in gradients]
        counts = [xp.ones(len(g.keys), np.int64) if g.counts is None else g.counts for g in parts]
        return Gradient(
            xp.concatenate([g.keys for g in parts]),
            xp.concatenate([g.rows for g in parts]),
            counts=xp.concatenate(counts),
        )


class Plan(Protocol):
    """A write that has been checked, and has all the memory that it needs."""

    @property
    def size(self) -> int:
        """The store's rows after it, unless it erases."""

    @property
    def result(self) -> Array:
        """Once it is committed: `is_new` of a write, or the keys that an erasure removed."""


class ReadWriteLock(Protocol):
    """A store's lock. While it is held, the store's device is active."""

    @property
    def host(self) -> Any:
        """The plain Lock within it, which knows of no device."""

    @property
    def reading(self) -> AbstractContextManager[None, None]: ...
    @property
    def frozen(self) -> AbstractContextManager[None, None]: ...
    @property
    def writing(self) -> AbstractContextManager[None, None]: ...


class Device(ABC):
    """Where arrays live, with the kernels that need no table."""

    name: str
    xp: ModuleType  # NumPy, or a library with its interface

    @abstractmethod
    def new_store(self, layout: Layout) -> Store: ...

    @abstractmethod
    def active(self, stream: Any = None) -> AbstractContextManager[None]:
        """Inside this, array operations run on this device; on another library's `stream` too."""

    @abstractmethod
    def asarray(self, array: Any) -> Array:
        """`array` on this device, copied only if it must be."""

    @abstractmethod
    def may_overlap(self, one: Array, other: Array) -> bool: ...

    @abstractmethod
    def bincount(self, numbers: Array, weights: Array, length: int) -> Array:
        """np.bincount of sorted numbers, with the same bits in every run."""

    @abstractmethod
    def distinct(self, keys: Array, counts: Array | None = None) -> tuple[Array, Array, Array]:
        """The distinct keys in order of first appearance, each key's place among them, counts."""

    @abstractmethod
    def reduce_by_key(self, terms: Gradient, sort: bool = False) -> Gradient:
        """One term and count for each distinct key, summed in batch order in the widened dtype.

        Keys come in order of first appearance, or sorted. Stepping by the result gives the same
        bits as stepping by `terms`.
        """

    @abstractmethod
    def copy_rows(self, source: Array, index: Array, target: Array | None, gather: bool) -> Array:
        """target[i] = source[index[i]] if `gather`, else target[index[i]] = source[i], last wins.

        Both are 2-D, of one dtype and width, and do not overlap; `target` has contiguous rows, or
        for a gather is None. An index that is out of range is skipped. Returns `target`.
        """

    @abstractmethod
    def bag_numbers(self, offsets: Array, size: int) -> Array:
        """For each of the `size` keys, the bag that it is in."""

    # ---- For a device that the host has to wait for, whenever it reads a number from it

    def fetch(self, *arrays: Array) -> Sequence[Any]:
        """Some small arrays of integers, on the host, in one wait."""
        return arrays

    def positions(self, mask: Array, count: int) -> Array:
        """flatnonzero of a mask that has `count` set, with no wait."""
        return mask.nonzero()[0]

    def look_ahead(self, stores: Sequence[Store], gradients: Sequence[Gradient]) -> list[Gradient]:
        """The same gradients. It waits once, for what each store's `plan_step` would wait for."""
        return list(gradients)


class Store(ABC):
    """Rows by key, in named columns: "keys", "values", "usage" and the optimizer's states.

    `len`, `contains`, `find`, `has`, `read` and `pool` take the lock themselves. So do the plans
    and `commit`, where `writes_in_one_call`. For any other call, hold `lock.writing` if it changes
    the store, and `lock.reading` or `lock.frozen` if not.
    """

    SCAN_ROWS = 1 << 16  # at a time, so that a scan's temporaries stay in cache

    layout: Layout
    device: Device
    lock: ReadWriteLock
    columns: dict[str, Column]
    step: int  # steps taken
    created: int  # rows ever made
    removals: int  # grows whenever rows change places
    version: int  # grows with every write
    is_borrowed: bool
    # No value, and no optimizer state, is larger in magnitude than these.
    value_bound: float
    state_bound: float

    @property
    @abstractmethod
    def capacity(self) -> int: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    def cache_stats(self) -> tuple[int, ...]:
        """The last fields of `Stats`, if only some rows are on the device."""
        return ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def require_writable(self) -> None:
        """Raise if the store can only be read."""

    def share_lock(self, lock: ReadWriteLock) -> None:
        """Use another store's lock from now on. No other thread may have this store yet."""
        self.lock = lock

    # ---- Reading by key

    @abstractmethod
    def contains(self, key: int) -> bool: ...

    @abstractmethod
    def find(self, keys: Array, out: Array | None = None) -> Array:
        """Each key's slot, or -1. Slots are dense, and new keys get them in order of appearance."""

    @abstractmethod
    def has(self, keys: Array) -> Array: ...

    @abstractmethod
    def read(
        self, keys: Array, missing: str, out: Array | None = None, found: Array | None = None
    ) -> Array:
        """Rows of `layout.read_dtype`, shaped keys.shape + layout.shape; `found` gets `has(keys)`.

        An absent key reads as its first value ("init"), as "zeros", leaves `out` as it is ("keep"),
        or raises `absent_error` ("error").
        """

    @abstractmethod
    def pool(
        self,
        keys: Array,
        offsets: Array,
        mode: str,
        weights: Array | None,
        missing: str,
        winners: Array | None = None,
    ) -> Array:
        """A row for each bag. With "max", `winners` gets the position that each element is from."""

    def prefetch(self, keys: Array, missing: str) -> Future[Array]:
        """`read`, of the rows as they are now, without waiting for those that are slow to come."""
        return at_once(self.read, keys, missing)

    def gather(self, keys: Array, names: Iterable[str]) -> Chunk:
        """Some columns for flat `keys`. An absent key gets each column's `first`."""
        slots, chunk = self.find(keys), {}
        for name in names:
            shape, dtype, first = self.columns[name]
            rows = self.device.xp.zeros((len(keys), math.prod(shape)), dtype)
            if first:
                rows.fill(first)
            self.device.copy_rows(self._matrix(name), slots, rows, gather=True)
            chunk[name] = rows.reshape(len(keys), *shape)
        return chunk

    # ---- Reading by slot

    @abstractmethod
    def column(self, name: str) -> Array:
        """A view of one column, an entry for each row. It is good until the store next changes."""

    def _matrix(self, name: str) -> Array:
        """A column with its rows flat: an array, or whatever else `copy_rows` takes."""
        return matrix(self.column(name))

    def span(self, name: str, start: int, stop: int, copy: bool = False) -> Array:
        """column(name)[start:stop], which may be a view unless `copy`."""
        rows = self.column(name)[start:stop]
        return rows.copy() if copy else rows

    def take(self, name: str, slots: Array) -> Array:
        """column(name)[slots]"""
        rows = self.device.copy_rows(self._matrix(name), slots, None, gather=True)
        return rows.reshape(len(slots), *self.columns[name].shape)

    def scatter(self, name: str, slots: Array, rows: Array) -> None:
        """column(name)[slots] = rows, which counts as no write."""
        self.device.copy_rows(matrix(rows), slots, self._matrix(name), gather=False)

    def rows_in(self, names: Iterable[str], start: int, stop: int, copy: bool = False) -> Chunk:
        """`span` of several columns."""
        return {name: self.span(name, start, stop, copy) for name in names}

    def rows_at(self, names: Iterable[str], slots: Array) -> Chunk:
        """`take` of several columns."""
        return {name: self.take(name, slots) for name in names}

    def stream(
        self, names: Sequence[str], size: int, where: Callable[[Any], Array] | None = None
    ) -> Iterator[Chunk]:
        """All rows, up to `size` at a time, in an order that holds while the store is frozen.

        `where` chooses among them: it gives a mask for a slice or an array of slots.
        """
        rows, block = len(self), size if where is None else max(size, _MASK_ROWS)
        for start in range(0, rows, block):
            if where is None:
                yield self.rows_in(names, start, min(start + size, rows))
                continue
            slots = start + self.device.xp.flatnonzero(where(slice(start, start + block)))
            for at in range(0, len(slots), size):
                yield self.rows_at(names, slots[at : at + size])

    @abstractmethod
    def ranked_up_to(self, bits: int, rank: int, tie_break: int) -> tuple[Array, Array]:
        """Slots and ranks where (usage rotated by `bits`, key * SCRAMBLE) <= (rank, tie_break)."""

    def eligible_up_to(
        self, bits: int, rank: int, tie_break: int, eligible: Array | None
    ) -> tuple[Array, Array]:
        """`ranked_up_to`, among the slots of a mask."""
        slots, ranks = self.ranked_up_to(bits, rank, tie_break)
        kept = slice(None) if eligible is None else eligible[slots].nonzero()[0]
        return slots[kept], ranks[kept]

    @abstractmethod
    def changed(self, add: bool = False) -> Array:
        """A byte for each row, or None until it is added. Any write but a step sets it to 0xFF."""

    def export_index(self) -> PackedIndex | None:
        """The index, if it is of the kind that a mapped table uses."""
        return None

    # ---- Writing: plan, then commit. `tick` goes into the rows' usage.

    @property
    def writes_in_one_call(self) -> bool:
        """Whether `commit` is compiled and locks by itself, and no other writer is in its way."""
        return False

    @abstractmethod
    def plan_write(
        self, keys: Array, rows: Array | None, counts: Array | None = None, tick: int = 0
    ) -> Plan:
        """Set rows, the last duplicate winning; with None, only make the absent ones."""

    @abstractmethod
    def plan_put(self, chunk: Chunk) -> Plan:
        """Write rows with their other columns, over any rows with those keys."""

    @abstractmethod
    def plan_add(self, keys: Array, rows: Array, counts: Array | None, tick: int) -> Plan:
        """Add to each key's row the sum of its `rows`, which are of the widened dtype."""

    @abstractmethod
    def plan_step(self, gradient: Gradient, rule: Rule) -> Plan:
        """Take one step, making rows for the absent keys. FloatingPointError if it overflows."""

    @abstractmethod
    def check(self, gradient: Gradient, rule: Rule) -> Gradient:
        """Raise what `plan_step` would. Returns the gradient, with `largest` if that was found.

        On a GPU it comes back summed.
        """

    @abstractmethod
    def plan_erase(self, keys: Array, after: Plan | None = None) -> Plan:
        """`after` is a plan that is committed first, and that makes none of `keys`."""

    # The same for distinct keys, of which the caller knows what a GPU would have to be asked.

    def plan_insert(self, keys: Array, counts: Array, absent: int) -> Plan:
        """`plan_write` without rows. It need have no result."""
        return self.plan_write(keys, None, counts)

    def plan_checked_step(self, gradient: Gradient, rule: Rule, absent: int) -> Plan:
        """`plan_step` of some keys of a summed gradient, which `check` has just returned."""
        return self.plan_step(gradient, rule)

    def plan_removal(self, keys: Array, after: Plan | None = None) -> Plan:
        """`plan_erase` of keys that all have rows."""
        return self.plan_erase(keys, after)

    @abstractmethod
    def is_current(self, plan: Plan) -> bool:
        """Whether nothing has happened to the store since the plan was made."""

    @abstractmethod
    def cancel_plans(self) -> None: ...

    @abstractmethod
    def commit(self, plan: Plan) -> bool:
        """Carry out a plan, allocating no array. False, with nothing done, if it is not current."""

    def commit_and_call(self, plan: Plan, then: Callable[[], object]) -> bool:
        """Where `writes_in_one_call`, no other thread or handler runs before a compiled `then`."""
        raise NotImplementedError

    def run(self, plan: Plan) -> Array:
        """Commit a plan that was made under the lock which is still held. Returns its result."""
        if not self.commit(plan):
            raise RuntimeError("the table was changed from inside one of its own calls")
        return plan.result

    def put(self, chunk: Chunk) -> None:
        self.run(self.plan_put(chunk))

    # ---- Filling a new store, which no other thread has

    def load(self, source: RowSource) -> bool:
        """Returns False if a key repeats. Then, as after an error, the store is of no use."""
        self.reserve(source.rows)
        for chunk in source.chunks(source.names):
            self.put({name: self.device.asarray(column) for name, column in chunk.items()})
        return len(self) == source.rows

    def borrow(self, columns: Chunk, index: Index | None) -> None:
        """Become read-only, over mapped arrays. Without an index, it finds no key."""
        raise ValueError(f"a table on {self.device.name} cannot be mapped")

    @abstractmethod
    def share(self, keys: Array, values: Array, index: Self) -> None:
        """Become read-only, over contiguous arrays. `index` has just those keys."""

    # ---- Memory

    @abstractmethod
    def set_states(self, states: dict[str, Column], keep: bool) -> None:
        """Give the store these columns of optimizer state; afresh, unless `keep`."""

    @abstractmethod
    def reserve(self, rows: int) -> None: ...

    @abstractmethod
    def trim(self, rows: int) -> None:
        """Give back memory held for more than `rows`, where that is cheap or there is much."""

    @abstractmethod
    def shrink(self) -> None: ...

    @abstractmethod
    def clear(self) -> None: ...
