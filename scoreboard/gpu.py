"""On a GPU, against torch on the same card. Each target is a time on an H100, as a ratio there."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import sparsetable as st
from asv_benchmarks.workload import DRAWS, GPU_BATCH, GPU_ROWS, GPU_WIDTH, draw_rows, random_keys
from scoreboard.contest import Case, contest, race

RATE = 0.01


def loaded(**settings: Any) -> tuple[st.EmbeddingTable, torch.Tensor]:
    """A table, and its keys in sorted order, which is also that of its rows."""
    if not torch.cuda.is_available():
        raise ModuleNotFoundError(name="a GPU")
    table = st.EmbeddingTable(GPU_WIDTH, device="cuda", **settings)
    keys = torch.from_numpy(np.unique(random_keys(GPU_ROWS))).cuda()
    for batch in keys.split(GPU_BATCH):
        table.insert(batch)
    return table, keys


def finished(work: Callable[[Any], object], given: Any) -> None:
    work(given)
    torch.cuda.synchronize()


def cases(
    keys: torch.Tensor,
    ours: Callable[[Any], Any],
    peer: Callable[[Any], Any],
    peer_takes_keys: bool = False,
) -> Iterator[Case]:
    for draw in DRAWS:

        def batch() -> tuple[Any, Any]:
            rows = torch.from_numpy(draw_rows(draw, len(keys), GPU_BATCH)).cuda()
            given = keys[rows]
            torch.cuda.synchronize()
            return given, given if peer_takes_keys else rows

        given, same = batch()
        torch.testing.assert_close(torch.from_dlpack(ours(given)), peer(same), rtol=1e-3, atol=1e-3)
        yield race(draw, partial(finished, ours), partial(finished, peer), batch, GPU_BATCH)


@contest("GPU index", "torch.searchsorted", 3.1)
def index() -> Iterator[Case]:
    table, keys = loaded()
    return cases(keys, table.index, partial(torch.searchsorted, keys), peer_takes_keys=True)


@contest("GPU lookup", "index_select, dense", 1.7)
def lookup() -> Iterator[Case]:
    table, keys = loaded()
    return cases(keys, table.lookup, partial(torch.from_dlpack(table.values()).index_select, 0))


def steps(kind: str) -> Iterator[Case]:
    table, keys = loaded(optimizer=getattr(st.optim, kind)(RATE))
    dense = torch.nn.Embedding.from_pretrained(
        torch.from_dlpack(table.values()), False, sparse=True
    )
    optimizer = getattr(torch.optim, kind)(dense.parameters(), RATE)
    grad = torch.rand(GPU_BATCH, GPU_WIDTH, device="cuda") / 1000

    def ours(batch: Any) -> Any:
        rows = table.lookup(batch)
        table.update(batch, grad)
        return rows

    def peer(batch: Any) -> Any:
        optimizer.zero_grad()
        (rows := dense(batch)).backward(grad)
        optimizer.step()
        return rows.detach()

    return cases(keys, ours, peer)


contest("GPU step, SGD", "nn.Embedding, sparse", 2.1)(partial(steps, "SGD"))
contest("GPU step, Adagrad", "nn.Embedding, sparse", 11)(partial(steps, "Adagrad"))
