"""Which shard holds which key, and a batch divided that way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from sparsetable._arrays import check_indices
from sparsetable._backend.snapshot import Snapshot
from sparsetable._checks import whole_number
from sparsetable._store.base import MAX_ROWS, Array, Gradient
from sparsetable._store.cpu.runtime import kernels

MAX_SHARDS = 2**16
HASH_VERSION = 1  # checkpoints name it, so it must change with `hashed_owners`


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
            return kernels.hashed_owners(np.ascontiguousarray(keys, np.int64), self.shards)
        ends = np.cumsum(self.height_sections[:-1], dtype=np.int64)
        return np.searchsorted(ends, keys, side="right").astype(np.uint16)

    def positions(self, keys: Array) -> list[Array]:
        """For each shard, where its keys are among flat ones."""
        owners = self.owners(keys)
        if self.shards <= 4:  # a pass for each is then quicker than sorting
            return [(owners == shard).nonzero()[0] for shard in range(self.shards)]
        ends = np.bincount(owners, minlength=self.shards).cumsum()
        return np.split(owners.argsort(kind="stable"), ends[:-1])

    def description(self) -> dict[str, Any]:
        """For a checkpoint. Shards with an equal one read only the files that they would write."""
        sections = None if self.height_sections is None else list(self.height_sections)
        return {"shards": self.shards, "height_sections": sections, "hash": HASH_VERSION}

    def portion(self, rows: int, shard: int) -> int:
        """One shard's part of a number of rows. The parts add up to it."""
        return rows // self.shards + (shard < rows % self.shards)

    def limit(self, max_rows: int | None, shard: int) -> int | None:
        """One shard's part of a table's `max_rows`."""
        rows = as_max_rows(max_rows, self.shards)
        return rows and self.portion(rows, shard)

    def empty_shard(self, table: Snapshot, shard: int) -> Snapshot:
        """One shard's settings and counters, without rows.

        LFU ages each shard by its own writes. So one that takes over from a shard with the same
        keys goes on with that one's counters, and any other takes an equal part of the table's.
        """
        tallies = table.counters.tallies()
        tallies |= {name: self.portion(count, shard) for name, count in tallies.items()}
        if len(table.part_counters) == self.shards:
            tallies = table.part_counters[shard].tallies()
        config = replace(table.config, max_rows=self.limit(table.config.max_rows, shard))
        return Snapshot(config, table.counters._replace(**tallies), {})

    def shard_of(self, snapshots: Sequence[Snapshot], shard: int) -> list[Snapshot]:
        """What one shard restores of a table's snapshots. They are read a chunk at a time."""

        def keep(keys: Array) -> Array:
            self.check(keys, None)
            return self.owners(keys) == shard

        empty = self.empty_shard(snapshots[-1], shard)
        own = [*(snapshot.where(keep) for snapshot in snapshots), replace(empty, is_delta=True)]
        return own if snapshots[0].is_delta else [empty, *own]


def as_max_rows(max_rows: int | None, shards: int) -> int | None:
    if max_rows is None:
        return None
    return whole_number(f"max_rows, for {shards} shards,", max_rows, shards, shards * MAX_ROWS)


class RoutedBatch:
    """A batch's distinct keys, shard by shard, and in each in order of first appearance.

    `places` has each position's place among them, and `first` the position where each first is.
    """

    def __init__(self, keys: Array, routing: Routing) -> None:
        self.keys = keys = keys.flatten()  # a copy, which the caller cannot change
        self._owners = routing.owners(keys)
        grouped = kernels.group_by_owner(keys, self._owners, routing.shards)
        self.places, self.distinct, self.first, self._counts, self._starts = grouped

    def split(self, *columns: Array | None) -> list[tuple[Array, ...]]:
        """For each shard, its distinct keys and its entries of columns that go with them."""
        return [
            tuple(None if a is None else a[start:stop] for a in (self.distinct, *columns))
            for start, stop in pairwise(self._starts)
        ]

    @cached_property
    def last(self) -> Array:
        """Where each distinct key last occurs."""
        last = self.first.copy()
        np.maximum.at(last, self.places, np.arange(len(self.keys)))
        return last

    def counts(self, given: Array | None) -> Array:
        """How often each distinct key occurs, if each position stands for `given` occurrences."""
        if given is None:
            return self._counts
        return np.bincount(self.places, given, len(self.distinct)).astype(np.int64)

    def sums(self, terms: Gradient) -> tuple[Array, float]:
        """Each distinct key's sum in batch order, and a bound on them: inf if one is not finite."""
        sources, weights = (
            None if a is None else np.require(a, requirements=["C", "A"])
            for a in (terms.sources, terms.weights)
        )
        return kernels.sum_by_owner(
            terms.rows, sources, weights, self.places, self.first, self._counts, self._starts
        )

    def spread(self, parts: Sequence[Array | None], out: Array) -> Array:
        """Fill the contiguous `out` with a row for each key, from each shard's for its own."""
        rows = [None if part is None else np.ascontiguousarray(part) for part in parts]
        kernels.spread(rows, self._starts, self._owners, self.places, out)
        return out
