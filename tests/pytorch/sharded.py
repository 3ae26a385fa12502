"""What the ranks of test_shard.py run: each case once on DDP's replicas, and once sharded."""

import contextlib
import copy
import os
import pickle
import shutil
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sparsetable as st
from sparsetable.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    SparseOptimizer,
    freeze,
    load,
    save,
    shard,
)
from tests.collections.common import FEATURES, WIDTHS, draw
from tests.helpers import EDGE_KEYS, OPTIMIZERS

KEYS = np.array([*range(-1, 60), *EDGE_KEYS[4:]])
SAMPLES = [[5, 3, 4], [0, 8, 1], [8, 0, 0], [0, 0, 0]]  # for each step and rank
TIMEOUT = 1
# Each case's habit, and the settings of its tables. Without an optimizer, torch's trains them.
CASES = {repr(each): ("", {"optimizer": each}) for each in OPTIMIZERS}
ADAGRAD = {"optimizer": st.optim.Adagrad(0.1)}
CASES |= {habit: (habit, ADAGRAD) for habit in ("accumulate", "no_sync", "clip rows", "scaler")}
CASES |= {habit: (habit, ADAGRAD) for habit in ("no DDP", "early", "late", "weights", "expire")}
CASES |= {f"follow, {habit}": (habit, {}) for habit in ("", "clip", "by hand", "fused scaler")}
CASES |= {
    habit: (habit, {}) for habit in ("unused, clip", "frozen", "compiled", "accumulate, clip")
}
CASES |= {
    "admission": ("accumulate", ADAGRAD | {"admit_after": 3}),
    "admission, read between passes": ("accumulate, peek", ADAGRAD | {"admit_after": 3}),
    "more on one rank, after a read": ("accumulate, peek, aside", ADAGRAD | {"admit_after": 3}),
    "spilled": ("", ADAGRAD | {"cache_rows": 4}),
    "padding": ("", ADAGRAD | {"padding_key": 0, "missing": "zeros"}),
    "bfloat16": ("", ADAGRAD | {"dtype": "bfloat16"}),
    "float64": ("", ADAGRAD | {"dtype": "float64"}),
}
# Two ranks run them all, and the others those in which the number of ranks counts most.
FEWER = ["follow, ", "follow, clip", "no_sync", "scaler", "admission, read between passes"]


def cases_for(size):
    return list(CASES) if size == 2 else FEWER


class Model(nn.Module):
    def __init__(self, seed=0, **settings):
        super().__init__()
        torch.manual_seed(seed)
        settings["init"] = st.init.Normal(std=1)
        self.many = EmbeddingBagCollection(WIDTHS, FEATURES, **settings)
        self.tied = Embedding(table=self.many.tables["item"])
        self.bag = EmbeddingBag((2, 3), mode="max", **settings)
        self.head = nn.Linear(self.many.embedding_dim + 16, 1)
        self.bag.table.set(KEYS[-6:], 0.5 + seed)
        self.float()

    def tables(self):
        return {**self.many.tables, "bag": self.bag.table}

    def forward(self, batch, skip_empty=False):
        rows = torch.cat([self.many(batch), self.tied(batch["city"][0]).tanh()], 1)
        scores, bags = self.head(rows)[:, 0], self.bag(batch["tags"][0], batch["tags"][1][:-1])
        return scores if skip_empty and not len(rows) else scores + bags.sum((1, 2))


def batch_of(step, rank, part=0, learned=False):
    batch = draw([step, rank, part], SAMPLES[step % len(SAMPLES)][rank])
    return {
        name: (
            *map(torch.tensor, (k, o)),
            w if w is None else torch.tensor(w).requires_grad_(learned),
        )
        for name, (k, o, w) in batch.items()
    }


def new_optimizer(model, has_own, **options):
    dense = torch.optim.Adam(model.parameters(), 0.05, **options)
    return SparseOptimizer(model, dense=dense) if has_own else dense


def fit(run, optimizer, steps, habit="", scaler=None):
    scaler, rank = scaler or torch.amp.GradScaler("cpu", enabled=False), dist.get_rank()
    for step in steps:
        optimizer.zero_grad()
        for part in range(2 if "accumulate" in habit or "no_sync" in habit else 1):
            with run.no_sync() if "no_sync" in habit and not part else contextlib.nullcontext():
                scores = run(batch_of(step, rank, part, "weights" in habit), "unused" in habit)
                overflows = "scaler" in habit and (step, rank) == (2, 0)
                scaler.scale((scores - 1).square().sum() * (1e37 if overflows else 0.1)).backward()
            if "peek" in habit:
                assert all(p.grad is not None for p in run.parameters())
        if "aside" in habit:
            extra = run.module.bag(torch.tensor([[3, 99]])).sum()
            if rank:
                extra.backward()
        if "clip rows" in habit:
            optimizer.clip_grad_norm_(0.1)
        elif "clip" in habit:
            nn.utils.clip_grad_norm_(run.parameters(), 0.1)
        elif "by hand" in habit:
            norm = sum(p.grad.square().sum() for p in run.parameters()).sqrt()
            for parameter in run.parameters():
                parameter.grad /= 1 + norm
        scaler.step(optimizer)
        scaler.update()


def rows_of(table):
    """All that it holds. For a divided table, every rank must call this."""
    columns = {"rows": table[KEYS], "has": table.has_key(KEYS), "step": table.step}
    columns |= table.state(KEYS) | dict(zip(("last", "count"), table.usage(KEYS), strict=True))
    return {name: torch.tensor(np.asarray(each, float)) for name, each in columns.items()}


def state_of(model):
    tables = {name: rows_of(table) for name, table in model.tables().items()}
    return tables | {"head": model.head.state_dict()}


def trained(case, is_sharded, folder):
    habit, settings = CASES[case]
    if "cache_rows" in settings:  # the replicas are in memory
        settings = settings | {"spill": folder / "spill"} if is_sharded else ADAGRAD
    model = Model(dist.get_rank(), **settings)  # rank 0's seeds and rows must replace the others'
    if habit in ("frozen", "no DDP"):
        (model.many.table_city if habit == "frozen" else model.head).requires_grad_(False)
    options = {"fused": True} if "fused" in habit else {}
    optimizer = new_optimizer(model, True) if habit == "early" else None
    run = shard(model) if is_sharded and habit != "late" else model
    if habit == "compiled":
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    if habit == "no DDP" and is_sharded:
        dist.broadcast(model.head.weight, 0), dist.broadcast(model.head.bias, 0)
    else:
        run = DistributedDataParallel(run, find_unused_parameters="unused" in habit)
    if is_sharded and habit == "late":
        shard(run)
    optimizer = optimizer or new_optimizer(run, "optimizer" in settings, **options)
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in habit)
    fit(run, optimizer, [0] if habit == "compiled" else range(len(SAMPLES)), habit, scaler)
    expired = model.tied.table.expire(0) if habit == "expire" else 0
    if "cache_rows" in settings:
        assert model.tied.table.stats()["cache_misses"] and model.tied.table.stats()["spill_bytes"]
    sizes = {name: len(table) for name, table in model.tables().items()}
    return state_of(model) | {"expired": expired}, sizes


def refusal(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "nothing was refused"


def new_run(seed=0, **settings):
    model = shard(Model(seed, **ADAGRAD, **settings))
    run = DistributedDataParallel(model)
    return model, run, new_optimizer(run, True)


def refused_step(rank):
    """Only the owner of one key can find that its gradient overflows the state."""
    model, run, optimizer = new_run()
    fit(run, optimizer, [0])
    before = copy.deepcopy(state_of(model))
    optimizer.zero_grad()
    extra = model.bag(torch.tensor([[7]])).sum() * (1e30 if rank == 0 else 0)
    (run(batch_of(4, rank)).sum() + extra).backward()
    error, after = refusal(optimizer.step), copy.deepcopy(state_of(model))
    fit(run, optimizer, [4])
    return error, before, after, model.bag.table.step


def bounded():
    evicted = []
    model, run, optimizer = new_run(max_rows=9, on_evict=lambda keys, _: evicted.extend(keys))
    fit(run, optimizer, range(len(SAMPLES)))
    tables = model.tables().values()
    return [(t.max_rows, len(t), t.stats()["evicted"]) for t in tables], len(evicted)


def by_hand(rank):
    """A table's own calls, with other keys on each rank."""
    table = shard(Embedding(2, optimizer=st.optim.SGD(1), dtype="bfloat16", missing="error")).table
    own = np.arange(10) + 10 * rank
    results = {"new": table.set(own, own[:, None]).tolist()}
    table.add([0], 1), table.update([1, 1], np.ones((2, 2)))
    results["erased"] = table.erase(own[-2:])
    results["drawn"] = table.sample(4000 * (rank != 1), seed=rank).tolist()
    results["absent"] = refusal(lambda: table[[9] if rank == 0 else [2]])
    results["rows"] = table.get(np.arange(40), default=-9)[:, 0].tolist()
    return results | {"keys": table.keys().tolist(), "in": [3 in table, 9 in table]}


def exchanges():
    """The rounds that a step of a collection takes, by its number of tables."""
    counts = {}
    for tables in 1, 12:
        layer = shard(EmbeddingBagCollection(dict.fromkeys(map(str, range(tables)), 4), **ADAGRAD))
        optimizer = SparseOptimizer(layer)
        for _ in range(3):  # by then the ranks know what sizes to expect
            with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
                layer(torch.arange(90 * tables).view(90, tables)).sum().backward()
                optimizer.step()
        counts[tables] = spy.call_count
    return counts


def plain_sums(rank):
    """What a collection of sums gives, whole and sharded. Only rank 1 ever has weights."""
    features = {"a": "a", "b": "b", "again": st.Feature("a", mode="mean"), "c": "c"}
    tables = {
        "a": st.EmbeddingTable(20, seed=1),
        "b": st.EmbeddingTable(4, seed=2, padding_key=3, dtype="bfloat16"),
        "c": st.EmbeddingTable(64, seed=3, missing="zeros"),
    }
    for table in tables.values():
        table.set(np.arange(4, 500), np.random.default_rng(0).random((496, table.dim)))
    layer, rng, batches = EmbeddingBagCollection(tables, features), np.random.default_rng(rank), []
    for samples, longest, is_weighted in (300, 9, 0), (rank, 3000, 0), (5, 0, 0), (9, 4, rank == 1):
        batches.append(batch := {})
        for name in features:
            offsets = np.append(0, rng.integers(longest + 1, size=samples).cumsum())
            keys = rng.zipf(1.1, offsets[-1]) % 700
            batch[name] = keys, offsets, rng.random(len(keys)) if is_weighted else None
    whole = [layer(batch).detach() for batch in batches]
    return whole, [shard(layer)(batch).detach() for batch in batches]


def large(rank):
    """Messages that need a second round, and a table that comes from rank 0 in several chunks."""
    keys, layer = np.arange(60_000) * 7, Embedding(64, optimizer=st.optim.SGD(1))
    if rank == 0:
        layer.table.set(keys, keys[:, None])
    optimizer = SparseOptimizer(shard(layer))
    rows = layer(keys if rank == 0 else keys[:1])
    rows.backward(torch.full_like(rows, dist.get_world_size() * (rank == 0)))
    optimizer.step()
    return bool((layer.table[keys] == keys[:, None] - 1).all()), len(layer.table)


def checkpoints(rank, folder, earlier):
    """`earlier` is a checkpoint from another number of ranks."""
    (model, run, optimizer), results = new_run(admit_after=2), {}
    if rank == 0:
        shutil.copytree(earlier, folder / "extended")
    dist.barrier()
    load(folder / "extended", run, optimizer)
    results["loaded"] = copy.deepcopy(state_of(model))
    model.tied.table.erase([0]), model.tied.table.set([1], 5)
    save(folder / "extended", run, incremental=True)  # a delta in other parts than the earlier ones
    load(folder / "extended", again := new_run(admit_after=2)[0])
    results["extended"] = rows_of(model.tied.table), rows_of(again.tied.table)
    for step in range(2):
        fit(run, optimizer, [step])
        model.bag.table.erase(KEYS[step : step + 9])
        save(folder / "model", run, optimizer, incremental=True, metadata=step)
    model.tied.table.save(folder / "table", metadata="items")
    model.tied.table.save(folder / "small", state=False, dtype="qint8")
    results["saved"] = copy.deepcopy(state_of(model))
    other, other_run, other_optimizer = new_run(1, admit_after=2, cache_rows=4, spill=folder)
    results["foreign"] = refusal(lambda: save(folder / "model", other))
    results["metadata"] = load(folder / "model", other, other_optimizer)
    fit(run, optimizer, [4]), fit(other_run, other_optimizer, [4])
    results["resumed"] = state_of(model), state_of(other), state_of(copy.deepcopy(model))

    def full_disk(*_):
        raise OSError("No space left on device")

    target = "sparsetable._checkpoint.folder.File.write"
    is_last = rank == dist.get_world_size() - 1
    with mock.patch(target, full_disk) if is_last else contextlib.nullcontext():
        results["full"] = refusal(lambda: save(folder / "model", run, optimizer))
    save(folder / "damaged", run)
    if rank == 0:
        file = max((folder / "damaged").glob("*rows-values.npy"))
        data = file.read_bytes()
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    dist.barrier()
    fresh = new_run(2)[0]
    results["damaged"] = refusal(lambda: load(folder / "damaged", fresh)), len(fresh.tied.table)
    fresh.load_state_dict((whole := Model(3, **ADAGRAD)).state_dict())
    return results | {"from a state_dict": (state_of(fresh), state_of(whole))}


def seed_after_reset(rank):
    torch.manual_seed(rank)
    (layer := shard(Embedding(2, seed=0))).reset_parameters()
    return layer.table.seed


def partial_copies(folder):
    model, tiny = new_run()[0], shard(Embedding(2))
    tiny.table.insert([1])  # so that the other ranks have none of its rows
    actions = [
        tiny.state_dict,
        lambda: tiny.table.astype("qint8"),
        lambda: freeze(tiny, missing="zeros"),
        model.state_dict,
        lambda: model.bag.table.astype("qint8"),
        lambda: freeze(model, missing="zeros"),
        lambda: pickle.dumps(model),
        lambda: model.many.tables.save(folder / f"collection {dist.get_rank()}"),
    ]
    return [refusal(action) for action in actions]


def out_of_step(rank):
    model, keys = shard(Model(**ADAGRAD)), torch.tensor([[1]])
    optimizer = SparseOptimizer(model)
    return [
        refusal(optimizer.step if rank == 0 else lambda: model.tied(keys)),
        refusal(lambda: (model.bag if rank == 0 else model.tied)(keys)),
        refusal(lambda: shard(Embedding(4 + rank))),
    ]


def subgroup(rank):
    groups = [dist.new_group([0]), dist.new_group(list(range(1, dist.get_world_size())))]
    layer = Embedding(1)
    layer.table.set(np.arange(50), rank)
    return shard(layer, groups[rank > 0])(torch.arange(50)).unique().tolist()


def work(rank, folder, earlier):
    cases = cases_for(dist.get_world_size())
    results = {case: [trained(case, each, folder) for each in (False, True)] for case in cases}
    results |= {"refused": refused_step(rank), "bounded": bounded(), "by hand": by_hand(rank)}
    results |= {"exchanges": exchanges(), "large": large(rank), "copies": partial_copies(folder)}
    results |= checkpoints(rank, folder, earlier) | {"seed": seed_after_reset(rank)}
    results |= {"plain sums": plain_sums(rank)}
    if dist.get_world_size() > 1:
        results |= {"out of step": out_of_step(rank), "subgroup": subgroup(rank)}
    return results


def losses(rank):
    """The last rank stays away from a forward pass; and then it dies before one."""
    groups = [dist.new_group(), dist.new_group()]
    layers, results = [shard(Embedding(2), group) for group in groups], {}
    dist.barrier()
    groups[0].set_timeout(timedelta(seconds=TIMEOUT))
    is_last = rank == dist.get_world_size() - 1
    for name, layer in zip(("silent", "dead"), layers, strict=True):
        if is_last and name == "dead":
            os._exit(0)
        start = time.monotonic()
        errors = [refusal(lambda own=layer: own(torch.arange(9))) for _ in range(2 * (not is_last))]
        results[name] = errors, time.monotonic() - start
        if name == "silent":
            dist.barrier()
    return results
