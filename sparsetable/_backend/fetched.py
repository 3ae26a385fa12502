"""Reading and pooling a batch whose distinct rows have come from the shards that hold them."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, cast

import numpy as np

from sparsetable._backend.config import TableConfig
from sparsetable._backend.local import LocalBackend
from sparsetable._store import CPU
from sparsetable._store.base import Array, Layout, absent_error
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.cpu.store import CpuStore
from sparsetable.init import Constant

_PADDING = -1  # among the numbers of a batch's rows
_SPARE_BYTES = 64 << 20


def needs_found(missing: str, found: Array | None = None) -> bool:
    """Whether the shards must tell which keys they have."""
    return found is not None or missing in ("keep", "error")


class Batch(Protocol):
    """Flat keys, each with its place among the distinct ones, which go shard by shard."""

    @property
    def keys(self) -> Array: ...
    @property
    def places(self) -> Array: ...
    def spread(self, parts: Sequence[Array | None], out: Array) -> Array:
        """As `RoutedBatch.spread`."""


class Fetched(NamedTuple):
    """For each shard, a row for each of its distinct keys; and if need be, whether it has them."""

    batch: Batch
    layout: Layout
    rows: Sequence[Array | None]
    found: Sequence[Array | None] | None

    def _present(self, missing: str, found: Array | None = None) -> Array:
        keys, present = self.batch.keys, np.empty(len(self.batch.keys), bool)
        self.batch.spread(self.found or (), present)
        if found is not None:
            found[...] = present.reshape(found.shape)
        if self.layout.padding_key is not None:
            present |= keys == self.layout.padding_key
        if missing == "error" and not present.all():
            raise absent_error(keys[~present].tolist())
        return present

    def read(
        self, shape: tuple[int, ...], missing: str, out: Array | None, found: Array | None
    ) -> Array:
        """As `Store.read`, for keys of this shape."""
        layout, rows = self.layout, out
        present = None if self.found is None else self._present(missing, found)
        if rows is None or missing == "keep":
            rows = kernels.empty(shape + layout.shape, layout.read_dtype)
        flat = self.batch.spread(self.rows, rows.reshape(len(self.batch.keys), layout.width))
        if missing == "keep" and out is not None and present is not None:
            np.copyto(out.reshape(flat.shape), flat, where=present[:, None])
            return out
        return rows

    def number(self, into: LocalBackend, missing: str) -> Array:
        """Put the rows into a `numbered` table, and return the batch's keys there.

        Sums by shard would round differently, so a batch is pooled from that, in its own order.
        """
        if missing == "error":
            self._present(missing)
        store, parts = into.store, [part for part in self.rows if part is not None]
        count, held = sum(map(len, parts)), len(store)
        if 4 * count < held and store.nbytes > _SPARE_BYTES:
            into.clear()
        if count > len(store):
            into.write(np.arange(len(store), count), None)
        if count:
            rows = store.column("values")[:count]
            np.concatenate(parts, out=rows.reshape(count, *parts[0].shape[1:]))
        places = self.batch.places.astype(np.int64, copy=False)
        if self.layout.padding_key is not None:
            places[self.batch.keys == self.layout.padding_key] = _PADDING
        return places


def numbered(layout: Layout) -> LocalBackend:
    """A table for `Fetched.number` to fill."""
    padding = None if layout.padding_key is None else _PADDING  # pooling is quicker without
    config = TableConfig(layout.shape, layout.read_dtype, Constant(0), 0, padding, "zeros")
    return LocalBackend(config, CPU)


class Spare:
    """Keeps a `numbered` table between calls, since a new one costs more than pooling does.

    If it `pools_alone`, no idle thread then spins on a core that a shard needs.
    """

    def __init__(self, pools_alone: bool = False) -> None:
        self._pools_alone = pools_alone
        self._kept = deque[tuple[Layout, LocalBackend]](maxlen=1)

    @contextmanager
    def borrowed(self, layout: Layout) -> Iterator[LocalBackend]:
        try:
            kept, table = self._kept.pop()
        except IndexError:
            kept = None
        if kept != layout:  # a restore may bring another padding key
            table = numbered(layout)
            cast(CpuStore, table.store).pools_alone = self._pools_alone
        yield table
        if table.store.nbytes <= _SPARE_BYTES:
            self._kept.append((layout, table))
