"""A batch's distinct keys, in order of first appearance, and the sums of their terms."""

import secrets
from functools import cached_property
from typing import Any, Self

import cupy
import numpy as np

from sparsetable._store.base import MAX_BATCH, Array, Gradient
from sparsetable._store.cuda import kernels
from sparsetable._store.cuda.kernels import KEYS, PIECE, Teams
from sparsetable._store.cuda.pages import rows_of

_SEED = secrets.randbits(63)  # no result depends on it; it keeps chosen keys from colliding


def packed(is_kept: Array, length: int, values: Array | None = None) -> Array:
    """values[is_kept], or else those positions, and then -1 up to `length`. It does not wait."""
    result, ranks = cupy.full(length, -1, np.int64), cupy.cumsum(is_kept, dtype=np.int64)
    KEYS.run("pack", len(is_kept), is_kept, ranks, values, result)
    return result


class Groups:
    """Position i of the batch is in group numbers[i], which is of keys[numbers[i]]."""

    def __init__(self, batch: Array, is_counted: bool = True) -> None:
        """Counting them is a wait. Without it, empty groups follow, up to the batch's size."""
        self.size = n = batch.size
        if n > MAX_BATCH:
            raise ValueError(f"one call writes at most {MAX_BATCH:,} keys, got {n:,}; split them")
        batch = cupy.ascontiguousarray(batch)
        firsts, places = cupy.full(2 * n, 2**32 - 1, np.uint32), cupy.empty(n, np.uint32)
        self.is_first, self.numbers = cupy.empty(n, bool), cupy.empty(n, np.int32)
        KEYS.run("note_firsts", n, batch, firsts, 2 * n, _SEED, places)
        KEYS.run("mark_firsts", n, firsts, places, self.is_first)
        ranks = cupy.cumsum(self.is_first, dtype=np.int32)
        self.keys = cupy.zeros(int(ranks[-1]) if n and is_counted else n, np.int64)
        KEYS.run("number_groups", n, batch, firsts, places, ranks, self.numbers, self.keys)
        self.most_repeats = n - len(self) + 1 if is_counted else n

    @classmethod
    def of_sorted(cls, numbers: Array, count: int) -> Self:
        """`count` groups, some of them empty, for `sums`. This does not wait for the GPU."""
        groups = object.__new__(cls)
        groups.size, groups.keys = len(numbers), cupy.arange(count)
        groups.numbers, groups.most_repeats = numbers.astype(np.int32), len(numbers)
        groups.order = cupy.arange(len(numbers))
        groups.starts = cupy.searchsorted(numbers, cupy.arange(count + 1))
        return groups

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def order(self) -> Array:
        """The positions, group by group, and in batch order within each."""
        if self.most_repeats <= 1:
            return cupy.arange(self.size)
        return cupy.argsort(self.numbers, kind="stable")

    @cached_property
    def starts(self) -> Array:
        """Where each group begins in `order`, and where the last ends."""
        starts = cupy.full(len(self) + 1, self.size, np.int64)
        KEYS.run("find_starts", self.size, self.order, self.numbers, self.is_first, starts)
        return starts

    def lasts(self) -> Array:
        """Each group's last position."""
        return self.order[self.starts[1:] - 1]

    def counts(self, counts: Array | None) -> Array:
        """For each group, the sum of its positions' counts. None is one for each."""
        if counts is None:
            return cupy.diff(self.starts)
        running = cupy.zeros(self.size + 1, np.int64)
        running[1:] = cupy.cumsum(counts[self.order])
        return cupy.diff(running[self.starts])

    def terms(self, gradient: Gradient) -> tuple[Any, ...]:
        """sum.cu's Terms, with the later pieces of the hot keys summed already."""
        rows, width = gradient.rows, gradient.rows.shape[1]
        module, vectors = kernels.for_rows(rows.dtype, width)
        rows = kernels.vectorised(rows, width * rows.itemsize // max(vectors, 1))
        sources = self.order if gradient.sources is None else gradient.sources[self.order]
        weights = None if gradient.weights is None else gradient.weights[self.order]
        count = -(-self.size // PIECE) if self.most_repeats > PIECE else 0
        pieces = cupy.empty((count, width), rows.dtype)
        terms = rows_of(rows), vectors, sources, weights, self.starts, pieces
        teams = Teams.of(len(pieces), vectors)
        module.run("sum_later_pieces", teams, terms, self.order, self.numbers)
        return terms

    def sums(self, gradient: Gradient) -> Array:
        dtype, width = gradient.rows.dtype, gradient.rows.shape[1]
        module, vectors = kernels.for_rows(dtype, width)
        sums = cupy.empty((len(self), width), dtype)
        module.run("sum_groups", Teams.of(len(self), vectors), self.terms(gradient), sums)
        return sums
