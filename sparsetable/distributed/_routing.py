"""Which shard holds which key."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparsetable._arrays import check_indices, matrix
from sparsetable._store.base import Array
from sparsetable._store.cpu.device import CPU
from sparsetable.distributed import _kernels

MAX_SHARDS = 2**16


class Share(NamedTuple):
    """What one shard gets of a batch."""

    positions: Array  # in the batch
    keys: Array  # distinct
    inverse: Array  # for each position, its place in `keys`
    counts: Array

    def _final(self, order: slice) -> Array:
        final = np.empty((len(self.keys), 1), np.int64)
        inverse = np.ascontiguousarray(self.inverse[order])
        return CPU.copy_rows(self.positions[order, None], inverse, final, gather=False)[:, 0]

    def first(self) -> Array:
        """Where each key first occurs in the batch."""
        return self._final(slice(None, None, -1))

    def last(self) -> Array:
        return self._final(slice(None))

    def spread(self, rows: Array, out: Array) -> None:
        """Copy a row for each of `keys` to that key's positions in `out`, which is contiguous."""
        rows = np.ascontiguousarray(matrix(rows))
        _kernels.spread(
            rows.view(np.uint8), self.inverse, self.positions, matrix(out).view(np.uint8)
        )


@dataclass(frozen=True)
class Routing:
    shards: int
    height_sections: tuple[int, ...] | None = None  # None: by hash

    def check(self, keys: Array, padding_key: int | None) -> None:
        """Refuse keys that are in no section."""
        if self.height_sections is not None:
            keys = keys if padding_key is None else keys[keys != padding_key]
            check_indices(keys, sum(self.height_sections), "key", "height_sections")

    def owners(self, keys: Array) -> Array:
        if self.height_sections is None:
            return _kernels.hashed_owners(np.ascontiguousarray(keys), self.shards)
        ends = np.cumsum(self.height_sections[:-1], dtype=np.int64)
        return np.searchsorted(ends, keys, side="right").astype(np.uint16)

    def positions(self, keys: Array) -> list[Array]:
        """For each shard, where its keys are among the flat `keys`, in order."""
        return _kernels.positions_by_owner(self.owners(keys), self.shards)

    def shares(self, keys: Array, counts: Array | None = None) -> list[Share]:
        return [
            Share(at, *CPU.distinct(keys[at], None if counts is None else counts[at]))
            for at in self.positions(keys)
        ]

    def portion(self, rows: int, shard: int) -> int:
        """One shard's part of a number of rows. The parts add up to it."""
        return rows // self.shards + (shard < rows % self.shards)
