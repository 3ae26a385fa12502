"""Many features: a collection in PyTorch against FBGEMM's one call, which is given row numbers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import sparsetable as st
from asv_benchmarks.workload import FEATURE_ROWS, MIXED_WIDTHS, Jagged, draw_rows, random_keys
from scoreboard.contest import Case, contest, race
from sparsetable.torch import EmbeddingBag, EmbeddingBagCollection, SparseOptimizer

LR, EPS = 0.01, 1e-8
RULES = {
    "SGD": (st.optim.SGD(LR), "EXACT_SGD", 2.5),
    "RowwiseAdagrad": (st.optim.RowwiseAdagrad(LR, eps=EPS), "EXACT_ROWWISE_ADAGRAD", 2),
    "Adagrad": (st.optim.Adagrad(LR, eps=EPS), "EXACT_ADAGRAD", 5),
}
_rng = np.random.default_rng(0)


class Shape(NamedTuple):
    label: str
    rows: Sequence[int]
    widths: Sequence[int]
    batches: Sequence[tuple[int, float]]  # samples, and keys in a bag: below 1, the chance of one


BATCHES = list(product((128, 2048, 16384), (1, 8)))
STANDARD = [
    Shape("width 16", FEATURE_ROWS, [16] * len(FEATURE_ROWS), BATCHES),
    Shape("widths 8 to 64", FEATURE_ROWS, MIXED_WIDTHS, BATCHES),
]
UNTUNED = [
    Shape("3 features", [50, 30_000, 3_000_000], [32, 32, 128], [(512, 1), (8192, 3)]),
    Shape("500 features", np.geomspace(5, 1e5, 500).astype(int), [8] * 500, [(64, 1), (1024, 1)]),
    Shape("width 4", FEATURE_ROWS, [4] * len(FEATURE_ROWS), [(4096, 1)]),  # FBGEMM's narrowest
    Shape("long bags", FEATURE_ROWS[-6:], [32] * 6, [(32, 200), (512, 200)]),
    Shape("most bags empty", FEATURE_ROWS, [24] * len(FEATURE_ROWS), [(256, 0.05), (4096, 0.05)]),
]


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    before = st.get_num_threads(), torch.get_num_threads()
    st.set_num_threads(count), torch.set_num_threads(count)
    yield
    st.set_num_threads(before[0]), torch.set_num_threads(before[1])


class Model:
    """Full tables of one shape, and batches for them as keys and as row numbers."""

    def __init__(self, shape: Shape, optimizer: st.optim.Optimizer) -> None:
        self.shape, self.names = shape, [f"f{number}" for number in range(len(shape.rows))]
        self.keys = list(map(random_keys, shape.rows))
        widths = dict(zip(self.names, shape.widths, strict=True))
        self.layer = EmbeddingBagCollection(widths, optimizer=optimizer)
        self.tables = list(self.layer.tables.values())
        for table, keys in zip(self.tables, self.keys, strict=True):
            table.insert(keys)

    def draw(self, samples: int, bag: float) -> tuple[list[Any], list[Any], Any]:
        """Each feature's keys and row numbers, and the offsets of all the bags."""
        size = len(self.names), samples
        lengths = np.full(size, bag) if bag >= 1 else (_rng.random(size) < bag).astype(int)
        rows = [
            draw_rows("zipf", *sizes) for sizes in zip(self.shape.rows, lengths.sum(1), strict=True)
        ]
        keys = [own[at] for own, at in zip(self.keys, rows, strict=True)]
        return keys, rows, torch.from_numpy(np.append(0, lengths.cumsum()))

    def jagged(self, samples: int, bag: float) -> tuple[Jagged, tuple[Tensor, Tensor]]:
        *columns, offsets = self.draw(samples, bag)
        keys, rows = (torch.from_numpy(np.concatenate(each)) for each in columns)
        return Jagged(self.names, keys, offsets), (rows, offsets)

    def fbgemm(self, rule: str) -> Any:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
        from fbgemm_gpu.split_embedding_configs import EmbOptimType

        place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
        peer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(int(n), w, *place) for n, w in zip(self.shape.rows, self.shape.widths, strict=True)],
            optimizer=EmbOptimType[rule],
            learning_rate=LR,
            eps=EPS,
        )
        for weights, table in zip(peer.split_embedding_weights(), self.tables, strict=True):
            weights.copy_(torch.from_numpy(table.values()))
        return peer


def cases(
    model: Model, ours: Any, theirs: Any, draw: Any, batches: Sequence[tuple[int, float]]
) -> Iterator[Case]:
    """`ours` and `theirs` take a gradient and an input."""
    for threads, (samples, bag) in product(sorted({1, st.get_num_threads()}), batches):
        grad = torch.randn(samples, model.layer.embedding_dim) / samples
        label = f"{model.shape.label}, {samples} samples, bags of {bag}, {threads} thr."
        repeats = 6 if samples * bag * len(model.names) > 400_000 else 14 if samples > 256 else 60
        with on_threads(threads):
            work = partial(ours, grad), partial(theirs, grad)
            yield race(label, *work, partial(draw, samples, bag), samples, repeats)


def stepping(layer: Callable[[Any], Tensor], optimizer: Any) -> Callable[[Tensor, Any], None]:
    def step(grad: Tensor, batch: Any) -> None:
        optimizer.zero_grad()
        layer(batch).backward(grad)
        optimizer.step()

    return step


def require_agreement(model: Model, peer: Any) -> None:
    batch, rows = model.jagged(64, 3)
    with torch.no_grad():
        torch.testing.assert_close(model.layer(batch), peer(*rows), rtol=1e-2, atol=5e-3)


def steps(name: str, shapes: Sequence[Shape]) -> Iterator[Case]:
    optimizer, rule, _ = RULES[name]
    for shape in shapes:
        peer = (model := Model(shape, optimizer)).fbgemm(rule)
        ours = stepping(model.layer, SparseOptimizer(model.layer))
        yield from cases(
            model, ours, lambda g, x: peer(*x).backward(g), model.jagged, shape.batches
        )
        require_agreement(model, peer)


def forwards(shapes: Sequence[Shape], batches: Any = None) -> Iterator[Case]:
    for shape in shapes:
        peer = (model := Model(shape, st.optim.SGD(LR))).fbgemm("EXACT_SGD")
        require_agreement(model, peer)
        work = lambda _, x: model.layer(x), lambda _, x: peer(*x)
        with torch.no_grad():
            yield from list(cases(model, *work, model.jagged, batches or shape.batches))


def separate_layers(learns: bool) -> Iterator[Case]:
    model = Model(STANDARD[0], st.optim.SGD(LR))
    options = {"mode": "sum", "include_last_offset": True}
    ours = nn.ModuleList(EmbeddingBag(table=table, **options) for table in model.tables)
    theirs = nn.ModuleList(
        nn.EmbeddingBag.from_pretrained(torch.from_numpy(t.values()), False, sparse=True, **options)
        for t in model.tables
    )

    def draw(samples: int, bag: int) -> tuple[Any, Any]:
        *columns, offsets = model.draw(samples, bag)
        return tuple(
            (list(map(torch.from_numpy, each)), offsets[: samples + 1]) for each in columns
        )

    def forward(layers: nn.ModuleList, batch: Any) -> Tensor:
        return torch.cat([layer(x, batch[1]) for layer, x in zip(layers, batch[0], strict=True)], 1)

    if learns:
        optimizers = SparseOptimizer(ours), torch.optim.SGD(theirs.parameters(), LR)
        work = map(stepping, (partial(forward, ours), partial(forward, theirs)), optimizers)
    else:
        work = (lambda _, x, layers=layers: forward(layers, x) for layers in (ours, theirs))
    with torch.set_grad_enabled(learns):
        yield from list(cases(model, *work, draw, BATCHES if learns else [(1, 1), *BATCHES]))
        keys, rows = draw(64, 3)
        torch.testing.assert_close(forward(ours, keys), forward(theirs, rows), rtol=1e-2, atol=5e-3)


def add(work: str, peer: str, target: float, cases: Callable[[], Iterator[Case]]) -> None:
    contest(work, peer, target, "sample")(cases)


for name, (_, _, target) in RULES.items():
    add(f"26 features, {name}", "FBGEMM, dense", target, partial(steps, name, STANDARD))
add("26 features, forward", "FBGEMM, dense", 2, partial(forwards, STANDARD))
add("26 features, serving", "FBGEMM, dense", 3, partial(forwards, STANDARD, [(1, 1)]))
add("26 layers, SGD", "nn.EmbeddingBag, sparse", 2, partial(separate_layers, True))
add("26 layers, forward", "nn.EmbeddingBag", 1, partial(separate_layers, False))
add("untuned features, SGD", "FBGEMM, dense", 2, partial(steps, "SGD", UNTUNED))
add("untuned features, forward", "FBGEMM, dense", 2, partial(forwards, UNTUNED))
