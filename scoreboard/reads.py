"""Reads, against pandas' hash table and torch's dense kernels."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

import sparsetable as st
from asv_benchmarks.workload import BAG, BATCH, DRAWS, ROWS, WIDTHS, draw_rows, filled, random_keys
from scoreboard.contest import Case, contest, race


def reads(ours: Callable[..., Any], peer: Callable[..., Any]) -> Iterator[Case]:
    keys = random_keys(ROWS)
    index = pd.Index(keys)
    for width in WIDTHS:
        table = filled(st.EmbeddingTable(width), keys)
        dense = torch.from_numpy(table.values()).clone()
        sides = (lambda k: ours(table, k)), (lambda k: peer(index.get_indexer(k), dense))
        for draw in DRAWS:
            sample = keys[draw_rows(draw)]
            np.testing.assert_allclose(sides[0](sample), sides[1](sample), atol=1e-6)
            yield race(
                f"width {width}, {draw}", *sides, lambda: 2 * (keys[draw_rows(draw)],), BATCH
            )


@contest("index", "pandas get_indexer", 8)
def index() -> Iterator[Case]:
    return reads(st.EmbeddingTable.index, lambda rows, dense: rows)


@contest("lookup", "get_indexer + index_select", 5)
def lookup() -> Iterator[Case]:
    return reads(
        st.EmbeddingTable.lookup, lambda rows, dense: dense.index_select(0, torch.from_numpy(rows))
    )


def against_dense(widths: Sequence[int], ours: Any, peer: Any) -> Iterator[Case]:
    keys = random_keys(ROWS)
    for width in widths:
        table = filled(st.EmbeddingTable(width), keys)
        sides = partial(ours, table), partial(peer, torch.from_numpy(table.values()).clone())
        for draw in DRAWS:

            def inputs() -> tuple[Any, Any]:
                return keys[rows := draw_rows(draw)], torch.from_numpy(rows)

            results = (side(given) for side, given in zip(sides, inputs(), strict=True))
            np.testing.assert_allclose(*results, atol=1e-6)
            yield race(f"width {width}, {draw}", *sides, inputs, BATCH)


@contest("lookup", "index_select, dense", 2.5)
def dense_lookup() -> Iterator[Case]:
    return against_dense(WIDTHS, st.EmbeddingTable.lookup, lambda w, rows: w.index_select(0, rows))


@contest("pool at width 1", "embedding_bag, dense", 1)
def narrow_pool() -> Iterator[Case]:
    for bag in 1, BAG:
        offsets, pool = np.arange(0, BATCH + 1, bag), torch.nn.functional.embedding_bag
        starts = torch.from_numpy(offsets[:-1])
        for case in against_dense(
            [1],
            lambda table, keys: table.pool(keys, offsets),
            lambda dense, rows: pool(rows, dense, starts, mode="sum"),
        ):
            yield case._replace(label=f"{case.label}, bags of {bag}")


@contest(f"pool, bags of {BAG}", "get_indexer + embedding_bag", 5)
def pool() -> Iterator[Case]:
    offsets, bag = np.arange(0, BATCH + 1, BAG), torch.nn.functional.embedding_bag
    starts = torch.from_numpy(offsets[:-1])
    return reads(
        lambda table, keys: table.pool(keys, offsets),
        lambda rows, dense: bag(torch.from_numpy(rows), dense, starts, mode="sum"),
    )


@contest("lookup of 16 keys", "np.take, dense", 1 / 2, "call")
def small_lookup() -> Iterator[Case]:
    keys, calls = random_keys(ROWS), 1000
    for width in WIDTHS:
        table = filled(st.EmbeddingTable(width), keys)
        dense = table.values()

        def draw() -> tuple[Any, Any]:
            rows = draw_rows("uniform", size=16 * calls).reshape(calls, 16)
            return list(keys[rows]), list(rows)

        def ours(batches: list[Any]) -> None:
            for batch in batches:
                table.lookup(batch)

        def peer(batches: list[Any]) -> None:
            for batch in batches:
                np.take(dense, batch, axis=0)

        yield race(f"width {width}", ours, peer, draw, calls)


@contest("one key", "a dict of arrays", 1 / 3, "call")
def one_key() -> Iterator[Case]:
    keys, calls = random_keys(ROWS // 4), 1000
    table = filled(st.SparseTable(16), keys)
    peer = dict(zip(keys.tolist(), table.values(), strict=True))

    def draw() -> tuple[Any, Any]:
        return 2 * (keys[draw_rows("uniform", len(keys), calls)].tolist(),)

    def contains(rows: Any) -> Callable[[list[int]], object]:
        return lambda batch: [key in rows for key in batch]

    def getitem(rows: Any) -> Callable[[list[int]], object]:
        return lambda batch: [rows[key] for key in batch]

    yield race("key in t", contains(table), contains(peer), draw, calls)
    yield race("t[key]", getitem(table), getitem(peer), draw, calls)


@contest("hash_keys of strings", "pandas hash_array", 2)
def hash_strings() -> Iterator[Case]:
    for label, form in ("short", "user_{}"), ("long", "https://example.com/catalogue/item/{}?x=1"):
        yield race(
            label,
            st.hash_keys,
            lambda texts: pd.util.hash_array(texts, categorize=False),
            lambda: (
                2 * (np.array([form.format(i) for i in draw_rows("uniform").tolist()], object),)
            ),
            BATCH,
            repeats=6,
        )
