"""Training steps: against FBGEMM, which is given row numbers, and against our own plain step."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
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
    random_keys,
    random_rows,
    warm_memory,
)
from scoreboard.contest import Case, contest, race

LR, EPS = 0.01, 1e-8


def step(table: st.EmbeddingTable, grad: Any, keys: Any) -> None:
    table.lookup(keys)
    table.update(keys, grad)


def pooled_step(table: st.EmbeddingTable, grad: Any, offsets: Any, keys: Any) -> None:
    table.pool(keys, offsets)
    table.update_pooled(keys, grad, offsets)


def fbgemm_table(rows: int, width: int, rule: str) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    spec = rows, width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [spec], optimizer=EmbOptimType[rule], learning_rate=LR, eps=EPS
    )


def against_fbgemm(optimizer: st.optim.Optimizer, rule: str) -> Iterator[Case]:
    keys = random_keys(ROWS)
    for width in WIDTHS:
        table = filled(st.EmbeddingTable(width, optimizer=optimizer), keys)
        peer = fbgemm_table(ROWS, width, rule)
        weights = peer.split_embedding_weights()[0]
        weights.copy_(torch.from_numpy(table.values()))
        for draw, bag in product(DRAWS, (1, BAG)):
            offsets, grad = np.arange(0, BATCH + 1, bag), random_rows(BATCH // bag, width)
            peer_offsets, peer_grad = torch.from_numpy(offsets), torch.from_numpy(grad)
            ours = partial(step, table, grad)
            if bag > 1:
                ours = partial(pooled_step, table, grad, offsets)

            def inputs() -> tuple[Any, Any]:
                rows = draw_rows(draw)
                return keys[rows], torch.from_numpy(rows)

            def theirs(rows: Any) -> None:
                peer(rows, peer_offsets).backward(peer_grad)

            case = race(f"width {width}, {draw}, bags of {bag}", ours, theirs, inputs, BATCH)
            np.testing.assert_allclose(table[keys[:4096]], weights[:4096], rtol=1e-3, atol=1e-3)
            yield case


for name, optimizer, rule, target in [
    ("SGD", st.optim.SGD(LR), "EXACT_SGD", 3),
    ("RowwiseAdagrad", st.optim.RowwiseAdagrad(LR, eps=EPS), "EXACT_ROWWISE_ADAGRAD", 2.5),
    ("Adagrad", st.optim.Adagrad(LR, eps=EPS), "EXACT_ADAGRAD", 8),
]:
    contest(f"step, {name}", "FBGEMM, dense", target)(partial(against_fbgemm, optimizer, rule))


@contest("step, half precision", "our float32 step", 1)
def half_precision() -> Iterator[Case]:
    keys, grad = random_keys(ROWS), random_rows(BATCH, 64)
    for optimizer, dtype in product(
        (st.optim.SGD(LR), st.optim.Adagrad(LR)), ("float16", "bfloat16")
    ):
        ours, peer = (
            partial(step, filled(st.EmbeddingTable(64, optimizer=optimizer, dtype=d), keys), grad)
            for d in (dtype, "float32")
        )
        for draw in DRAWS:
            label = f"{dtype}, {type(optimizer).__name__}, {draw}"
            yield race(label, ours, peer, lambda: 2 * (keys[draw_rows(draw)],), BATCH)


@contest("step at max_rows, 20% new keys", "our unbounded step", 1 / 1.5)
def bounded() -> Iterator[Case]:
    # Only some steps evict, so each repeat is many steps: the figure is a mean, not a median.
    keys, steps, fresh = random_keys(ROWS // 4), 12, BATCH // 5
    for width, evict in product(WIDTHS, ("lru", "lfu")):
        warm_memory(ROWS * width * 10)
        grad, optimizer = random_rows(BATCH, width), st.optim.Adagrad(LR)
        tables = [
            filled(st.EmbeddingTable(width, optimizer=optimizer, max_rows=limit, evict=evict), keys)
            for limit in (len(keys), None)
        ]

        def batch() -> Any:
            # From rows that stay resident, so that both tables see the same share of new keys.
            old = keys[draw_rows("uniform", len(keys) // 4, BATCH - fresh)]
            return np.random.default_rng(0).permutation(np.append(old, random_keys(fresh)))

        ours, peer = (lambda batches, t=t: [step(t, grad, b) for b in batches] for t in tables)
        yield race(
            f"width {width}, {evict}",
            ours,
            peer,
            lambda: 2 * ([batch() for _ in range(steps)],),
            steps * BATCH,
            repeats=5,
        )
