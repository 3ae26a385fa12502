"""Which shard holds which key, and a batch divided that way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from sparsetable._arrays import check_indices
from sparsetable._store.base import Array, Gradient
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

    def description(self) -> dict[str, Any]:
        """For a checkpoint. Shards with an equal one read only the files that they would write."""
        sections = None if self.height_sections is None else list(self.height_sections)
        return {"shards": self.shards, "height_sections": sections, "hash": HASH_VERSION}

    def portion(self, rows: int, shard: int) -> int:
        """One shard's part of a number of rows. The parts add up to it."""
        return rows // self.shards + (shard < rows % self.shards)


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
