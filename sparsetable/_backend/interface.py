"""The one interface under the tables.

The front end has checked all that it passes. Keys are contiguous int64 arrays on the backend's
device, and those of a write are flat and hold no padding. Rows are 2-D, of the right dtype and
width. Each call takes its own lock, activates its own device, and happens whole or not at all.
"values" come out as `config.dtype`; only a snapshot has a quantized table's codes.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from sparsetable._backend.config import TableConfig
from sparsetable._backend.snapshot import Snapshot
from sparsetable._store.base import Array, Chunk, Device, Gradient
from sparsetable._store.signals import uninterrupted
from sparsetable.optim import Optimizer

_Backend = TypeVar("_Backend", bound="Backend")


class Outcome(NamedTuple):
    """What a change gives back."""

    result: Any = None
    evicted: Chunk | None = None  # all columns of the rows that went, if `config.returns_evicted`


class Stats(NamedTuple):
    rows: int
    nbytes: int
    waiting: int
    admitted: int
    evicted: int
    capacity: int
    # Only of a table that has `cache_rows`:
    cached: int = 0
    cache_hits: int = 0
    cache_misses: int = 0
    spill_bytes: int = 0


class Backend(Protocol):
    """Holds a table's settings and rows, admits and evicts them, and does its own locking."""

    @property
    def config(self) -> TableConfig:
        """The settings, as this process last heard of them."""

    def latest_config(self) -> TableConfig:
        """The settings now, although another process may have changed them."""

    @property
    def device(self) -> Device: ...

    @property
    def version(self) -> object:
        """Compares equal until the rows or counters next change."""

    @property
    def is_shared(self) -> bool:
        """Whether other processes train the same rows, and not copies of them."""

    @property
    def is_mapped(self) -> bool:
        """Whether the rows are borrowed, as from a mapped file, and so can only be read."""

    # ---- Reading

    def __len__(self) -> int: ...

    @property
    def step(self) -> int: ...

    def stats(self) -> Stats: ...

    def contains(self, key: int, /) -> bool: ...

    def has(self, keys: Array, /) -> Array: ...

    def find(self, keys: Array, out: Array | None = None, /) -> Array:
        """Each key's position in a snapshot, or -1. TypeError if the rows have no one order."""

    def read(
        self, keys: Array, missing: str, out: Array | None = None, found: Array | None = None, /
    ) -> Array:
        """As `Store.read`."""

    def pool(
        self,
        keys: Array,
        offsets: Array,
        mode: str,
        weights: Array | None,
        missing: str,
        winners: Array | None = None,
        /,
    ) -> Array:
        """As `Store.pool`."""

    def prefetch(self, keys: Array, missing: str, /) -> Future[Array]:
        """As `Store.prefetch`."""

    def gather(self, keys: Array, names: Sequence[str] | None = None) -> Chunk:
        """Columns for flat keys; by default the optimizer's. An absent key has starting values."""

    def export(self, names: Sequence[str]) -> Chunk:
        """Copies of whole columns, of one moment. Unlike a snapshot, it goes on beside a save."""

    def scan(self, names: Sequence[str], size: int) -> Iterator[Chunk]:
        """Copies of the rows that there are now, with no lock held between them.

        It raises `removed_error` if rows are removed meanwhile.
        """

    def sample(self, count: int, random: np.random.Generator) -> Array:
        """Keys drawn uniformly, with replacement. It raises `empty_error` if there is none."""

    # ---- Writing. `counts` are the occurrences that each key stands for, by default one.

    def write(self, keys: Array, rows: Array | None, counts: Array | None = None) -> Outcome:
        """Set rows, or with None only make the absent ones. The result is `SparseTable.set`'s."""

    def add(self, keys: Array, rows: Array, counts: Array | None = None) -> Outcome: ...

    def touch(self, keys: Array, counts: Array | None = None) -> Outcome: ...

    def erase(self, keys: Array, must_exist: bool = False) -> Outcome:
        """The result is how many rows went."""

    def expire(self, older_than: int) -> Outcome:
        """The result is how many rows went."""

    def prepare(self, gradient: Gradient, optimizer: Optimizer | None = None) -> Any:
        """Check a step and reserve its memory, changing nothing. Returns what `commit` takes.

        `optimizer` gives this step other rates than the config's. It must keep the same state.
        A step that is never committed needs no cleaning up.
        """

    def commit(self, step: Any) -> Outcome:
        """Take a step. It cannot fail for its input or for memory, unless a write came between."""

    def update(self, gradient: Gradient, optimizer: Optimizer | None = None) -> Outcome:
        """`commit(prepare(gradient))`, for a table that steps alone. It may be quicker."""

    def configure(self, **settings: Any) -> Outcome:
        """Change these fields of the config. The others stay, whoever changes them meanwhile."""

    def reserve(self, rows: int) -> None: ...

    def shrink(self) -> None: ...

    def clear(self) -> None: ...

    # ---- Whole tables

    @property
    def frozen(self) -> AbstractContextManager[None, None]:
        """Inside this, other writers wait and readers go on."""

    def snapshot(self, since: str | None = None, state: bool = True) -> Snapshot:
        """The table, or what changed since a mark if that is known. Read it while `frozen`.

        Without `state`, it has only the "rows".
        """

    def restore(self, *snapshots: Snapshot, **settings: Any) -> Outcome:
        """Take on a full snapshot, deltas, or one and then the others; and the last one's config.

        `settings` are then changed as by `configure`, all in one change.
        """

    def sibling(self, device: str) -> Self:
        """An empty backend of this kind, for a copy to be restored into."""

    def mark(self, name: str, state: bool = True, instead_of: str | None = None) -> None:
        """Record changes from now on, for `snapshot(since=name)`; without `state`, of rows only."""

    def unmark(self, name: str) -> None: ...


def copy_of(backend: _Backend, device: str) -> _Backend:
    """One of the same kind on `device`, with the rows of one moment."""
    twin = backend.sibling(device)
    with backend.frozen, uninterrupted():
        twin.restore(backend.snapshot())
    return twin


def frozen_together(backends: Iterable[Backend]) -> ExitStack:
    """All of them `frozen`, in an order that every caller shares, so that none deadlocks."""
    with ExitStack() as stack:
        for backend in sorted(backends, key=id):
            stack.enter_context(backend.frozen)
        return stack.pop_all()


def empty_error() -> ValueError:
    return ValueError("the table is empty, so there is no key to draw")


def removed_error() -> RuntimeError:
    return RuntimeError("rows were removed during iteration; iterate over table.keys() instead")
