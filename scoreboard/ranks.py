"""A collection on two ranks, against TorchRec's sharded one and against our own replicas."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sparsetable as st
from asv_benchmarks import workload
from asv_benchmarks.ranks import on_ranks
from scoreboard.contest import Case, contest, gauge, race
from scoreboard.features import BATCHES, LR, STANDARD, Model, stepping
from scoreboard.memory import resident
from sparsetable.torch import Embedding, EmbeddingBagCollection, SparseOptimizer, shard

RANKS = 2


class Peer(NamedTuple):
    ordered: Callable[[Any], Any]  # its forward pass, with the features in our order
    forward: Callable[[Any], Any]  # the same, as they come
    optimizer: Any
    as_input: Callable[[Any, Any], Any]  # from a batch as keys and as row numbers


def replicas(model: Model) -> Peer:
    run = DistributedDataParallel(EmbeddingBagCollection(model.layer.tables.copy()))
    return Peer(run, run, SparseOptimizer(run), lambda keys, _: keys)


def torchrec(model: Model) -> Peer:
    """With the plan that its planner makes, and its fused SGD."""
    import torchrec as rec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel

    sizes = zip(model.names, model.shape.rows, model.shape.widths, strict=True)
    configs = [
        rec.EmbeddingBagConfig(int(n), w, name, feature_names=[name]) for name, n, w in sizes
    ]
    layer = rec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, layer.parameters(), {"lr": LR})
    run = DistributedModelParallel(layer, device=torch.device("cpu"))
    state = run.state_dict()
    for name, table in model.layer.tables.items():
        weights, rows = state[f"embedding_bags.{name}.weight"], torch.from_numpy(table.values())
        if hasattr(weights, "local_shards"):
            for part in weights.local_shards():
                (top, left), (height, width) = part.metadata.shard_offsets, part.tensor.shape
                part.tensor.copy_(rows[top : top + height, left : left + width])
        else:
            weights.copy_(rows)
    # The smallest tables are copied to every rank, and those are left to an ordinary optimizer.
    dense = [p for p in run.parameters() if not hasattr(p, "_in_backward_optimizers")]
    optimizer = torch.optim.SGD(dense or [torch.zeros(1, requires_grad=True)], LR)

    def ordered(batch: Any) -> Any:
        pooled = run(batch)
        return torch.cat([pooled[name] for name in model.names], 1)

    def jagged(_: Any, rows: Any) -> Any:
        return rec.KeyedJaggedTensor(model.names, rows[0], lengths=rows[1].diff())

    return Peer(ordered, lambda batch: run(batch).values(), optimizer, jagged)


def measure(new_peer: Callable[[Model], Peer]) -> list[Case]:
    """On each rank, which has a batch of the stated size."""
    cases = []
    for shape in STANDARD:
        workload.rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
        torch.manual_seed(0)
        model = Model(shape, st.optim.SGD(LR))
        peer = new_peer(model)
        theirs = stepping(peer.forward, peer.optimizer)
        ours = stepping(shard(model.layer), SparseOptimizer(model.layer))
        workload.rng.random(1 + dist.get_rank())  # the same keys, but other batches

        def draw(samples: int, bag: float) -> tuple[Any, Any]:
            keys, rows = model.jagged(samples, bag)
            dist.barrier()  # or one rank's time would have the other's drawing in it
            return keys, peer.as_input(keys, rows)

        grad, (mine, other) = torch.randn(64, model.layer.embedding_dim), draw(64, 3)
        ours(grad, mine), stepping(peer.ordered, peer.optimizer)(grad, other)
        with torch.no_grad():
            torch.testing.assert_close(model.layer(mine), peer.ordered(other), rtol=1e-3, atol=1e-4)
        for samples, bag in BATCHES:
            grad = torch.randn(samples, model.layer.embedding_dim) / samples
            work = partial(ours, grad), partial(theirs, grad), partial(draw, samples, bag)
            repeats = 5 if samples > 4096 else 8 if samples > 256 else 16
            label = f"{shape.label}, {samples} samples, bags of {bag}"
            cases.append(race(label, *work, samples, repeats))
    return cases


@contest("26 features on 2 ranks, SGD", "TorchRec, sharded", 2, "sample")
def against_torchrec() -> Iterator[Case]:
    import_module("torchrec")
    yield from on_ranks(RANKS, partial(measure, torchrec))[0]


@contest("26 features on 2 ranks, SGD", "our replicas", 1, "sample")
def against_replicas() -> Iterator[Case]:
    yield from on_ranks(RANKS, partial(measure, replicas))[0]


def resident_after_training(is_sharded: bool) -> int:
    """The growth of a process as its table learns ROWS keys, together with the other ranks'."""
    layer = Embedding(64, optimizer=st.optim.Adagrad(LR))
    step = stepping(shard(layer) if is_sharded else layer, SparseOptimizer(layer))
    keys = np.array_split(np.arange(workload.ROWS), dist.get_world_size())[dist.get_rank()]
    grad, before = torch.ones(workload.BATCH // 8, 64), resident()
    for at in range(0, len(keys), len(grad)):
        step(grad[: len(keys) - at], keys[at : at + len(grad)])
    return resident() - before


def share_of_memory() -> float:
    (whole,) = on_ranks(1, partial(resident_after_training, False))
    return RANKS * max(on_ranks(RANKS, partial(resident_after_training, True))) / whole


gauge("resident memory of one of 2 ranks, over half the table's", 1.15, "×", share_of_memory)
