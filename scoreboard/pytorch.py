"""Forward, backward and step through sparsetable.torch, against torch's sparse layers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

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
)
from scoreboard.contest import REPEATS, Case, contest, race
from sparsetable.torch import Embedding, EmbeddingBag, SparseOptimizer

LR, SMALL_BATCH = 0.01, 256
RULES = {
    "SGD": (st.optim.SGD, torch.optim.SGD, 2),
    "Adagrad": (st.optim.Adagrad, torch.optim.Adagrad, 5),
    "Adam": (st.optim.Adam, torch.optim.SparseAdam, 5),
}


def step(layer: nn.Module, optimizer: Any, grad: torch.Tensor, ids: torch.Tensor) -> None:
    optimizer.zero_grad()
    layer(ids).backward(grad)
    optimizer.step()


def against_torch(rule: str, bags: bool, batch: int) -> Iterator[Case]:
    our_rule, their_rule, _ = RULES[rule]
    kinds = (EmbeddingBag, nn.EmbeddingBag) if bags else (Embedding, nn.Embedding)
    settings, shape = ({"mode": "sum"}, (batch // BAG, BAG)) if bags else ({}, (batch,))
    keys = random_keys(ROWS)
    for width in WIDTHS:
        layer = kinds[0](width, optimizer=our_rule(LR), **settings)
        rows = torch.from_numpy(filled(layer.table, keys).values())
        peer = kinds[1].from_pretrained(rows, freeze=False, sparse=True, **settings)
        grad = torch.from_numpy(random_rows(shape[0], width))
        ours = partial(step, layer, SparseOptimizer(layer), grad)
        theirs = partial(step, peer, their_rule(peer.parameters(), LR), grad)
        for draw in DRAWS:

            def inputs() -> tuple[Any, Any]:
                numbers = draw_rows(draw, size=batch).reshape(shape)
                return torch.from_numpy(keys[numbers]), torch.from_numpy(numbers)

            repeats = REPEATS // 2 if batch == BATCH else 10 * REPEATS
            with torch.sparse.check_sparse_tensor_invariants(False):
                case = race(f"width {width}, {draw}", ours, theirs, inputs, batch, repeats)
            np.testing.assert_allclose(layer.table[keys[:4096]], rows[:4096], rtol=1e-3, atol=1e-3)
            yield case


for rule, (_, _, target) in RULES.items():
    for bags, peer in enumerate(["nn.Embedding, sparse", "nn.EmbeddingBag, sparse"]):
        work, cases = f"PyTorch, {rule}{', bags' * bags}", partial(against_torch, rule, bags)
        contest(work, peer, target)(partial(cases, BATCH))
        contest(f"{work}, batch {SMALL_BATCH}", peer, 1)(partial(cases, SMALL_BATCH))
