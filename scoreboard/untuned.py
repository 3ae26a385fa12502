"""Inputs that nothing was tuned to. No peer should win any of them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import sparsetable as st
from asv_benchmarks.workload import (
    BATCH,
    ROWS,
    draw_rows,
    filled,
    random_keys,
    random_rows,
    rng,
    warm_memory,
)
from scoreboard.contest import Case, contest, race
from scoreboard.steps import LR, fbgemm_table, step


class Input(NamedTuple):
    label: str
    width: int = 16
    rows: int = ROWS // 4
    batch: int = BATCH
    keys: Callable[[int], Any] = random_keys
    hot: float = 0  # the share of a batch that is one key
    form: Callable[[Any], Any] = np.asarray  # of the keys that we are given
    dtype: str = "float32"
    threads: int | None = None
    unseen: bool = False  # our keys are all new
    strided: bool = False  # the gradient is some columns of a wider array

    def draw(self) -> Any:
        rows = draw_rows("uniform", self.rows, self.batch)
        return np.where(rng.random(self.batch) < self.hot, 0, rows)


INPUTS = [
    *(Input(f"width {width}", width) for width in (1, 7, 24, 100)),
    Input("width 512", 512, ROWS // 16, BATCH // 4),
    Input("1,000 rows", rows=1000),
    Input("40M rows", rows=10 * ROWS),
    *(Input(f"batch {batch:,}", batch=batch) for batch in (1, 256, 4096, 16 * BATCH)),
    Input("sequential keys", keys=np.arange),
    Input("high-bit keys", keys=lambda count: np.arange(count) << 40),
    Input("one very hot key", hot=0.9),
    Input("int32 keys", keys=np.arange, form=lambda keys: keys.astype(np.int32)),
    Input("keys in a list", form=np.ndarray.tolist),
    Input("absent keys", unseen=True),
    Input("strided gradient", strided=True),
    Input("bfloat16", dtype="bfloat16"),
    Input("one thread", threads=1),
]


def each_input(sides: Callable[[Input, Any, st.EmbeddingTable], Any]) -> Iterator[Case]:
    default = st.get_num_threads()
    for given in INPUTS:
        keys = given.keys(given.rows)
        warm_memory(ROWS * 256 * given.unseen)
        table = st.EmbeddingTable(given.width, optimizer=st.optim.SGD(LR), dtype=given.dtype)
        ours, peer, peer_input = sides(given, keys, filled(table, keys))

        def draw() -> tuple[Any, Any]:
            rows = given.draw()
            batch = given.form(random_keys(given.batch) if given.unseen else keys[rows])
            return batch, peer_input(batch, rows)

        for library in st, torch:
            library.set_num_threads(given.threads or default)
        yield race(given.label, ours, peer, draw, given.batch, 8 if given.batch >= BATCH else 60)
        for library in st, torch:
            library.set_num_threads(default)


@contest("lookup, untuned inputs", "get_indexer + index_select", 1)
def lookup() -> Iterator[Case]:
    def sides(given: Input, keys: Any, table: st.EmbeddingTable) -> Any:
        index, dense = pd.Index(keys), torch.from_numpy(table[keys])

        def peer(batch: Any) -> Any:
            rows = torch.from_numpy(index.get_indexer(batch))
            return dense.index_select(0, rows.clamp_(min=0) if given.unseen else rows)

        sample = keys[given.draw()]
        np.testing.assert_array_equal(table.lookup(sample), peer(sample))
        return table.lookup, peer, lambda batch, rows: batch

    return each_input(sides)


@contest("step, SGD, untuned inputs", "FBGEMM, dense", 1)
def sgd_step() -> Iterator[Case]:
    def sides(given: Input, keys: Any, table: st.EmbeddingTable) -> Any:
        width = -(-given.width // 4) * 4  # FBGEMM takes only multiples of four
        dense, offsets = fbgemm_table(given.rows, width, "EXACT_SGD"), torch.arange(given.batch + 1)
        grad = random_rows(given.batch, width * (1 + given.strided))[:, :width]
        our_grad = grad if given.strided else grad[:, : given.width].copy()

        def peer(rows: Any) -> None:
            dense(rows, offsets).backward(torch.from_numpy(grad))

        rows, weights = given.draw(), dense.split_embedding_weights()[0][:, : given.width]
        weights[rows] = torch.from_numpy(table[keys[rows]])
        step(table, our_grad, keys[rows])
        peer(torch.from_numpy(rows))
        np.testing.assert_allclose(table[keys[rows]], weights[rows], rtol=1e-2, atol=1e-5)
        return lambda k: step(table, our_grad, k), peer, lambda batch, rows: torch.from_numpy(rows)

    return each_input(sides)
