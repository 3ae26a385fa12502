"""Forward, backward and step through sparsetable.torch, against torch's sparse layers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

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
    rng,
    warm_memory,
)
from scoreboard.contest import REPEATS, Case, contest, race
from sparsetable.torch import Embedding, EmbeddingBag, SparseOptimizer

LR, SMALL_BATCH = 0.01, 256
RULES = {  # with the targets for a standard batch and a small one
    "SGD": (st.optim.SGD, torch.optim.SGD, (3, 1.5)),
    "Adagrad": (st.optim.Adagrad, torch.optim.Adagrad, (5, 1)),
    "Adam": (st.optim.Adam, torch.optim.SparseAdam, (5, 1)),
}


def step(layer: nn.Module, optimizer: Any, grad: Tensor, ids: Tensor) -> None:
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


for rule, (_, _, (target, small_target)) in RULES.items():
    for bags, peer in enumerate(["nn.Embedding, sparse", "nn.EmbeddingBag, sparse"]):
        work, cases = f"PyTorch, {rule}{', bags' * bags}", partial(against_torch, rule, bags)
        contest(work, peer, target)(partial(cases, BATCH))
        contest(f"{work}, batch {SMALL_BATCH}", peer, small_target)(partial(cases, SMALL_BATCH))


class Loop(NamedTuple):
    """A training loop that nothing was tuned to."""

    label: str
    width: int = 16
    rows: int = ROWS // 4
    batch: int = BATCH // 4
    form: Callable[[Tensor], Tensor] = lambda ids: ids  # of both sides' keys
    hot: float = 0  # the share of a batch that is one key
    unseen: bool = False  # our keys are all new
    dtype: torch.dtype = torch.float32
    mode: str | None = None  # of bags
    flat: bool = False  # bags are given by offsets
    weights: str | None = None  # "fixed" or "learned"
    padded: bool = False
    tables: int = 1
    passes: int = 1  # backward, for each step
    clip: bool = False
    learns: bool = True

    def run(self, layers: nn.ModuleList, optimizer: Any, grad: Tensor, batches: Any) -> Any:
        if not self.learns:
            with torch.no_grad():
                return [layer(*batches[0]) for layer in layers]
        optimizer.zero_grad()
        for inputs in batches:
            results = [layer(*inputs) for layer in layers]
            torch.autograd.backward(results, [grad] * self.tables)
        if self.clip and isinstance(optimizer, SparseOptimizer):
            optimizer.clip_grad_norm_(1.0)
        elif self.clip:  # torch's own function refuses sparse gradients
            for weight in layers.parameters():
                weight.grad = weight.grad.coalesce()
            sums = [weight.grad.values() for weight in layers.parameters()]
            torch._foreach_mul_(sums, (1 / nn.utils.get_total_norm(sums)).clamp(max=1))
        optimizer.step()
        return results

    def race(self) -> Case:
        keys = np.arange(self.rows)[::-1].copy()  # small enough for int32, but not row numbers
        ours, theirs = nn.ModuleList(), nn.ModuleList()
        kinds = (EmbeddingBag, nn.EmbeddingBag) if self.mode else (Embedding, nn.Embedding)
        settings = {"mode": self.mode} if self.mode else {}
        our_padding, their_padding = (keys[0], 0) if self.padded else (None, None)
        for _ in range(self.tables):
            rows = torch.from_numpy(random_rows(self.rows, self.width)).to(self.dtype)
            rows[0] = 0
            ours += [
                kinds[0].from_pretrained(
                    keys, rows, optimizer=st.optim.SGD(LR), padding_idx=our_padding, **settings
                )
            ]
            theirs += [  # "max" has only a dense gradient
                kinds[1].from_pretrained(
                    rows, padding_idx=their_padding, sparse=self.mode != "max", **settings
                )
            ]
        ours.to(self.dtype).requires_grad_(), theirs.requires_grad_()
        shape = (self.batch // BAG, BAG) if self.mode else (self.batch,)
        grad = torch.from_numpy(random_rows(shape[0], self.width)).to(self.dtype)
        sides = (
            partial(self.run, ours, SparseOptimizer(ours), grad),
            partial(self.run, theirs, torch.optim.SGD(theirs.parameters(), LR), grad),
        )

        def one_pass(unseen: bool) -> Iterator[tuple[Any, ...]]:
            numbers = draw_rows("uniform", self.rows, self.batch)
            numbers[rng.random(self.batch) < self.hot] = 0
            weights = torch.rand(shape, requires_grad=self.weights == "learned")
            for ids in random_keys(self.batch) if unseen else keys[numbers], numbers:
                ids = self.form(torch.from_numpy(ids).view(shape))
                if self.flat:
                    yield ids.view(-1), torch.arange(0, self.batch, BAG)
                else:
                    yield (ids, None, weights) if self.weights else (ids,)

        def inputs(unseen: bool = self.unseen) -> Any:
            return tuple(zip(*(one_pass(unseen) for _ in range(self.passes)), strict=True))

        warm_memory(ROWS * 64 * self.unseen)
        with torch.sparse.check_sparse_tensor_invariants(False):
            first = inputs(unseen=False)
            for _ in range(2):  # the second results show the first step
                results = [side(given) for side, given in zip(sides, first, strict=True)]
                torch.testing.assert_close(*results, rtol=2e-2, atol=2e-2)
            size = self.batch * self.passes * self.tables
            return race(self.label, *sides, inputs, size, 8 if size > 4096 else 100)


FORWARD_LOOPS = [
    *(Loop(f"width {width}", width, ROWS // 16) for width in (1, 7, 100, 512)),
    *(Loop(f"batch {batch:,}", batch=batch) for batch in (1, 64, 4096, 16 * BATCH)),
    Loop("int32 keys", form=Tensor.int),
    Loop("strided keys", form=lambda ids: torch.stack([ids, ids], 1)[:, 0]),
    Loop("one very hot key", hot=0.9),
    Loop("padding", hot=0.3, padded=True),
    Loop("new keys", unseen=True),
    *(Loop(str(half), dtype=half) for half in (torch.float16, torch.bfloat16)),
    *(Loop(f"bags, {mode}", mode=mode) for mode in ("sum", "mean", "max")),
    Loop("bags, mean, padding", mode="mean", hot=0.3, padded=True),
    *(Loop(f"offsets, batch {n:,}", batch=n, mode="sum", flat=True) for n in (BAG, BATCH // 4)),
    Loop("bags, weights", mode="sum", weights="fixed"),
    Loop("26 small tables", rows=1000, batch=512, tables=26),
]
TRAINING_LOOPS = [
    *FORWARD_LOOPS,
    Loop("bags, learned weights", mode="sum", weights="learned"),
    Loop("8 backward passes", batch=2048, passes=8),
    Loop("clipping", clip=True),
    Loop("clipping, 26 small tables", rows=1000, batch=512, tables=26, clip=True),
]


@contest("PyTorch, SGD, untuned inputs", "torch's layers, sparse", 1)
def untuned_training() -> Iterator[Case]:
    return (loop.race() for loop in TRAINING_LOOPS)


@contest("PyTorch, no_grad, untuned inputs", "torch's layers, dense", 1)
def untuned_inference() -> Iterator[Case]:
    return (loop._replace(learns=False).race() for loop in FORWARD_LOOPS)
