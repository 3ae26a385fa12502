"""Quantized rows against torch's quantized operators, and the memory of a mapped table."""

from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch

import sparsetable as st
from asv_benchmarks.workload import (
    BAG,
    BATCH,
    DRAWS,
    ROWS,
    WIDTHS,
    draw_rows,
    filled,
    in_batches,
    random_keys,
)
from scoreboard.contest import Case, contest, gauge, race
from scoreboard.memory import resident

TORCH_NAMES = {"qint8": "embedding_bag_byte", "qint4": "embedding_bag_4bit"}


def pools(
    keys: Any, for_peer: Callable[[Any], Any], to_rows: Callable[[Any], Any]
) -> Iterator[Case]:
    """`for_peer` makes the peer's input from row numbers, and `to_rows` is timed with the peer."""
    offsets = np.arange(0, BATCH + 1, BAG)
    starts = torch.from_numpy(offsets[:-1])

    def draw(how: str) -> tuple[Any, Any]:
        return keys[rows := draw_rows(how)], for_peer(rows)

    for width in WIDTHS:
        table = filled(st.EmbeddingTable(width), keys)
        for dtype, name in TORCH_NAMES.items():
            small, bag = (
                table.astype(dtype),
                getattr(torch.ops.quantized, f"{name}_rowwise_offsets"),
            )
            packed = getattr(torch.ops.quantized, f"{name}_prepack")(
                torch.from_numpy(table.values())
            )
            sides = (lambda k: small.pool(k, offsets)), (lambda k: bag(packed, to_rows(k), starts))
            ours, theirs = (side(k) for side, k in zip(sides, draw("uniform"), strict=True))
            assert np.abs(ours - theirs.numpy()).mean() < 0.01 * np.abs(ours).mean()
            for how in DRAWS:
                yield race(f"{dtype}, width {width}, {how}", *sides, partial(draw, how), BATCH)


@contest("pool, qint8 and qint4", "get_indexer + torch quantized", 10)
def after_pandas() -> Iterator[Case]:
    index = pd.Index(keys := random_keys(ROWS))
    return pools(keys, keys.take, lambda batch: torch.from_numpy(index.get_indexer(batch)))


@contest("pool, qint8 and qint4", "torch quantized, dense", 1.2)
def on_dense_ids() -> Iterator[Case]:
    return pools(random_keys(ROWS), torch.from_numpy, lambda rows: rows)


def mapped_bytes_a_row(width: int = 16) -> float:
    """A row's scale and bias count among its values."""
    table = filled(st.EmbeddingTable(width), keys := random_keys(ROWS))
    with TemporaryDirectory() as folder:
        table.save(folder, dtype="qint8")
        before = {kind: resident(kind) for kind in ("RssAnon", "RssFile", "RssShmem")}
        mapped = st.load(folder, mmap=True)
        for batch in in_batches(keys):
            mapped.pool(batch[None])
        # Each kind by itself, since the allocator may give back what the save had used.
        return sum(max(resident(kind) - before[kind], 0) for kind in before) / ROWS - (width + 8)


gauge("resident bytes a row beyond values, mapped and all read", 18, "", mapped_bytes_a_row)
