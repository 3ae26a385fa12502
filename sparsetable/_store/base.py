"""The interface between the tables' front end and whatever holds their rows.

The front end has checked everything that it passes: keys are contiguous int64 arrays on the store's
device, and rows are 2-D, of the right dtype and width. A call happens whole or not at all.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from sparsetable._store.local import LocalStore

Array: TypeAlias = Any  # an array of a device's `xp`
Chunk: TypeAlias = dict[str, Array]  # the same rows of several columns, by name

MAX_ROWS = 2**32 - 1
MAX_BATCH = 2**31 - 1
MAX_WIDTH = 2**24
# A row's usage is one uint64. From the top: the step of its last write; a tick, which orders the
# writes between two steps; and a count that stops at its maximum.
STEP_SHIFT, COUNT_BITS = 28, 22
MAX_STEP = 2 ** (64 - STEP_SHIFT) - 1
MAX_TICK = 2 ** (STEP_SHIFT - COUNT_BITS) - 1
MAX_COUNT = 2**COUNT_BITS - 1
# Rows of equal usage go by key * SCRAMBLE, since small ids are often the popular ones. An odd
# factor keeps the keys distinct.
SCRAMBLE = -0x61C8864680B583EB


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype that arithmetic on `dtype` is done in."""
    return np.dtype(np.float32) if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype


def matrix(array: Array) -> Array:
    """`array` with its rows flat."""
    return array.reshape(len(array), math.prod(array.shape[1:]))


def unrepeated(strides: Sequence[int]) -> tuple[Any, ...]:
    """The index that takes each element of a broadcast array once, as a view."""
    return *(slice(None if stride else 1) for stride in strides), ...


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


@dataclass(frozen=True)
class Layout:
    """What a store is made with, and keeps for life."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    first: FirstValues | None = None  # only a store that has them takes steps
    padding_key: int | None = None  # reads as zeros; the front end keeps it out of writes
    counted: bool = False  # has the column "usage"

    @cached_property
    def width(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def read_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.first is None else widened(self.dtype)


class Column(NamedTuple):
    """Something that a store keeps for each row."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    first: float = 0.0  # what an optimizer's state starts at


class Rule(NamedTuple):
    """One step of an optimizer: a function of formulas.h, and the numbers that it takes."""

    formula: str
    settings: tuple[float, ...]
    weight_decay: float = 0.0


@dataclass
class Gradient:
    """Terms to sum by key: keys[i] gets weights[i] * rows[sources[i]]."""

    keys: Array  # flat; may repeat
    rows: Array
    sources: Array | None = None  # None: row i
    weights: Array | None = None  # None: 1
    counts: Array | None = None  # the occurrences that each key stands for; None: 1
    largest: float | None = None  # a bound on any term's magnitude, once a store has found it
    trial: Any = field(default=None, init=False)  # what a store's `check` leaves for its `apply`

    def take(self, positions: Array) -> Gradient:
        """The terms at `positions`, without copying a row."""
        return replace(
            self,
            keys=self.keys[positions],
            sources=positions if self.sources is None else self.sources[positions],
            weights=None if self.weights is None else self.weights[positions],
            counts=None if self.counts is None else self.counts[positions],
        )


class Guard(Protocol):
    """A store's lock. While it is held, the store's device is active."""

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
    def new_store(self, layout: Layout) -> LocalStore: ...

    @abstractmethod
    def active(self, for_torch: bool = False) -> AbstractContextManager[None]:
        """Inside this, array operations run on this device; `for_torch`, on torch's stream."""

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


class Store(ABC):
    """Rows by key, in named columns: "keys", "values", "usage" and the optimizer's states.

    `contains`, `find`, `has`, `read`, `pool` and `len` take the lock themselves. For any other
    call, hold `lock.writing` if it changes the store, and `lock.reading` or `lock.frozen` if not.
    """

    layout: Layout
    device: Device
    lock: Guard
    columns: dict[str, Column]
    step: int  # steps taken
    capacity: int
    nbytes: int
    removals: int  # grows whenever rows change places

    @abstractmethod
    def __len__(self) -> int: ...

    def require_writable(self) -> None:  # noqa: B027
        """Raise if the store can only be read."""

    def contains(self, key: int) -> bool:
        return bool(self.has(self.device.xp.array([key], np.int64))[0])

    @abstractmethod
    def find(self, keys: Array) -> Array:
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

    @abstractmethod
    def gather(self, keys: Array, names: Sequence[str]) -> Chunk:
        """Some columns for flat `keys`. An absent key gets each column's `first`."""

    @abstractmethod
    def write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Array:
        """Set rows, the last duplicate winning; with None, only make the absent ones.

        Returns which positions are the first occurrence of a new key.
        """

    @abstractmethod
    def add(self, keys: Array, rows: Array, counts: Array | None = None) -> None:
        """Add to each key's row the sum of its `rows`, which are of the widened dtype."""

    @abstractmethod
    def check(self, gradient: Gradient, rule: Rule) -> None:
        """Raise the FloatingPointError that `apply` would."""

    @abstractmethod
    def apply(self, gradient: Gradient, rule: Rule) -> None:
        """Take one step, making rows for the absent keys."""

    @abstractmethod
    def erase(self, keys: Array) -> Array:
        """Returns the keys that went."""

    @abstractmethod
    def export(self, names: Sequence[str], size: int, start: int = 0) -> Iterator[Chunk]:
        """Columns from slot `start` on, `size` rows at a time; good while the lock is held."""

    @abstractmethod
    def restore(self, chunk: Chunk) -> None:
        """Write what `export` gave, over any rows with those keys."""

    def load(self, rows: int, chunks: Iterable[Chunk]) -> bool:
        """`restore` so many rows, from any device, into a new store that no other thread has.

        Returns False if a key repeats. Then, as after an error, the store is of no use.
        """
        self.reserve(rows)
        for chunk in chunks:
            self.restore({name: self.device.asarray(column) for name, column in chunk.items()})
        return len(self) == rows

    @abstractmethod
    def set_states(self, states: dict[str, Column], keep: bool) -> None:
        """Give the store these columns of optimizer state; afresh, unless `keep` and they exist."""

    @abstractmethod
    def reserve(self, rows: int) -> None: ...

    @abstractmethod
    def shrink(self) -> None: ...

    @abstractmethod
    def clear(self) -> None: ...
