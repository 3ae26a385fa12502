"""The standard work: random 64-bit keys, drawn in batches uniformly or by Zipf's law."""

import os
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import cycle
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import sparsetable as st

Table = TypeVar("Table", bound=st.SparseTable)

SIZES = {"smoke": (4_096, 512), "quick": (1_000_000, 65_536), "full": (4_000_000, 65_536)}
ROWS, BATCH = SIZES[os.environ.get("SPARSETABLE_BENCH", "full")]
GPU_ROWS, GPU_BATCH, GPU_WIDTH = 4 * ROWS, 16 * BATCH, 128
WIDTHS = [16, 64]
DRAWS = ["uniform", "zipf"]
BAG = 16
# The tables of a model with many features.
FEATURE_ROWS = np.geomspace(10, ROWS // 2, 26).astype(int).tolist()
MIXED_WIDTHS = [(8, 16, 32, 64)[number % 4] for number in range(len(FEATURE_ROWS))]

rng = np.random.default_rng(0)


def extra(name: str) -> Any:
    """A module that may not be installed. Then asv skips the benchmark."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise NotImplementedError(f"needs {name}") from error


def random_keys(count: int) -> NDArray[np.int64]:
    return rng.integers(-(2**63), 2**63, count)


def random_rows(count: int, width: int) -> NDArray[np.float32]:
    return rng.standard_normal((count, width), np.float32)


@cache
def _zipf(rows: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    return np.cumsum(np.arange(1, rows + 1) ** -1.05), rng.permutation(rows)


def draw_rows(draw: str, rows: int = ROWS, size: int = BATCH) -> NDArray[np.int64]:
    """A new batch of row numbers."""
    if draw == "uniform":
        return rng.integers(0, rows, size)
    cumulative, shuffled = _zipf(rows)
    return shuffled[np.searchsorted(cumulative, rng.random(size) * cumulative[-1])]


class Jagged:
    """A batch of many features, with the calls of TorchRec's KeyedJaggedTensor."""

    def __init__(self, names: list[str], values: Any, offsets: Any) -> None:
        self._names, self._values, self._offsets = names, values, offsets

    def keys(self) -> list[str]:
        return self._names

    def values(self) -> Any:
        return self._values

    def offsets(self) -> Any:
        return self._offsets

    def weights_or_none(self) -> None:
        return None

    def variable_stride_per_key(self) -> bool:
        return False


def key_batches(keys: NDArray[np.int64], draw: str, size: int = BATCH) -> Iterator[Any]:
    """Batches without end: enough different ones that none is still in cache when it returns."""
    return cycle([keys[draw_rows(draw, len(keys), size)] for _ in range(32)])


def in_batches(keys: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    return np.split(keys, range(BATCH, len(keys), BATCH))


def filled(table: Table, keys: NDArray[np.int64]) -> Table:
    """Grow a table to hold `keys`, a batch at a time, as training would."""
    for batch in in_batches(keys):
        if isinstance(table, st.EmbeddingTable):
            table.insert(batch)
        else:
            table.set(batch, 1)
    return table


def warm_memory(nbytes: int) -> None:
    """On a virtual machine, the first touch of a page can cost ten times the work."""
    np.ones(nbytes, np.uint8)


def sequence_offsets(mean_length: int) -> NDArray[np.int64]:
    """Cuts a batch into sequences of random lengths, none empty."""
    cuts = rng.choice(np.arange(1, BATCH), BATCH // mean_length, replace=False)
    return np.array([0, *np.sort(cuts), BATCH])
