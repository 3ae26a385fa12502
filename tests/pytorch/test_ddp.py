"""Two DistributedDataParallel ranks with uneven batches equal one process on the joined batch."""

import contextlib
import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sparsetable as st
from sparsetable.torch import Embedding, EmbeddingBag, LoadPlanner, SparseOptimizer, load, save
from tests.collections.test_pytorch import Twin, models, tensors
from tests.pytorch.ranks import on_two_ranks
from tests.pytorch.test_dcp import new_run
from tests.pytorch.twins import KEYS, draw, fit, new_net, with_optimizer

SPLITS = [5, 0, 8, 1]  # of each step's 8 samples, how many rank 0 gets
HABITS = ["aside", "accumulate", "no_sync", "clip", "scaler", "unused", "bucket_view", "compiled"]
HABITS += ["aside, clip rows", "boxed, clip", "boxed, scaler", "hook", "static", "inner", "early"]
HABITS += ["no hooks, clip", "copied, clip", "whole graph, clip", "rows_device"]
HABITS += [f"follow, {each}" for each in ("clip", "no_sync", "scaler", "unused", "aside", "static")]
COLLECTION_HABITS = ["plain", "own, clip", "no_sync, clip", "frozen", "unused", "static"]
COLLECTION_HABITS += ["compiled", "weights"]


class Model(nn.Module):
    def __init__(self, seed, follows=False, **settings):
        super().__init__()
        torch.manual_seed(seed)
        self.single = new_net(st.optim.Adam(0.1), admit_after=2, **settings)
        self.bags = new_net(st.optim.Adagrad(0.1), EmbeddingBag, padding_key=0, **settings)
        self.bags.layer.table.set(KEYS[3:6] + seed, 0.5)
        self.frozen = Embedding(()).requires_grad_(False)
        if seed == 0:
            self.frozen.table.set(KEYS, 0.25)
        if follows:
            self.single.layer = Embedding(6, admit_after=2)
            self.bags.layer = EmbeddingBag(6, padding_key=0)

    def forward(self, keys, skip_empty=False, box=dict):
        scores = self.single(keys[:, 0]) + self.frozen(keys[:, 0])
        return box(scores=scores if skip_empty and not len(keys) else scores + self.bags(keys))


def train(habit, rank=None):
    def new_optimizer(owner):
        if "follow" in habit:
            return torch.optim.SGD(owner.parameters(), 0.1, momentum=0.9)
        return with_optimizer(owner)[1]

    settings = {"rows_device": "cpu"} if habit == "rows_device" else {}
    model = run = Model(rank or 0, "follow" in habit, **settings)
    optimizer = new_optimizer(model) if habit == "early" else None
    box = SimpleNamespace if "boxed" in habit else dict  # torch finds no tensors in the first
    if habit == "hook":
        model.single.layer.anchor.register_hook(torch.neg)
    if rank is not None:
        run = DistributedDataParallel(
            torch.compile(model, fullgraph=True, backend="aot_eager")
            if "whole" in habit
            else model,
            find_unused_parameters="unused" in habit,
            gradient_as_bucket_view=habit == "bucket_view",
            static_graph="static" in habit,
        )
        run = torch.compile(run, backend="eager") if habit == "compiled" else run
        if "copied" in habit:
            model = (run := copy.deepcopy(run)).module
    is_inner = habit in ("inner", "copied, clip")
    optimizer = optimizer or new_optimizer(model if is_inner else run)
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in habit)
    for step, split in enumerate(SPLITS):
        optimizer.zero_grad()
        for part in range(3 if habit.endswith(("accumulate", "no_sync")) else 1):
            keys = KEYS[draw([step, part], (8, 3))]
            keys = keys if rank is None else keys.tensor_split([split])[rank]
            is_quiet = "no_sync" in habit and rank is not None and part < 2
            with run.no_sync() if is_quiet else contextlib.nullcontext():
                output = (run.forward if "no hooks" in habit else run)(keys, "unused" in habit, box)
                scores = output["scores"] if box is dict else output.scores
                loss = (scores - 1).square().sum() / (8 if rank is None else 4)
                scaler.scale(loss * (1e38 if "scaler" in habit and step == 2 else 1)).backward()
        if "aside" in habit and rank != 0:  # not through the wrapper, and on one rank only
            (model.single.layer(KEYS[:9]).square().sum() * (2 if rank else 1)).backward()
        if "clip rows" in habit:
            optimizer.clip_grad_norm_(0.1)
        elif "clip" in habit:
            nn.utils.clip_grad_norm_(run.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    return model


def train_collection(habit, rank=None, dense=False):
    """The rows and the head. With `dense`, the tables are torch's."""
    torch.manual_seed(0)
    model, twin = models(optimizer=st.optim.SGD(0.1) if "own" in habit else None)
    model = run = twin if dense else model
    if rank == 1:
        model[0].tables["item"][3] = 9  # rank 0's tables must replace these
    if "frozen" in habit:
        (model[0].rows["city"] if dense else model[0].table_city).requires_grad_(False)
    if rank is not None:
        options = {"find_unused_parameters": "unused" in habit, "static_graph": "static" in habit}
        run = DistributedDataParallel(model, **options)
        run = torch.compile(run, backend="eager") if "compiled" in habit else run
    optimizer = torch.optim.SGD(run.parameters(), 0.1)
    optimizer = SparseOptimizer(run, dense=optimizer) if "own" in habit and not dense else optimizer
    for step, split in enumerate(SPLITS):
        optimizer.zero_grad()
        start, stop = (0, 8) if rank is None else [(0, split), (split, 8)][rank]
        for part in range(3 if "no_sync" in habit else 1):
            batch = {}
            for name, (keys, offsets, weights) in tensors(step + 10 * part).items():
                own = slice(offsets[start], offsets[stop])
                weights = weights if weights is None else weights[own]
                if weights is not None and "weights" in habit:
                    weights.requires_grad_()
                batch[name] = keys[own], offsets[start : stop + 1] - offsets[start], weights
            is_quiet = "no_sync" in habit and rank is not None and part < 2
            with run.no_sync() if is_quiet else contextlib.nullcontext():
                ((run(batch) - 1).square().sum() / (80 if rank is None else 40)).backward()
        if "clip" in habit:
            nn.utils.clip_grad_norm_(run.parameters(), 0.1)
        optimizer.step()
    rows = twin[0].rows if dense else Twin(model[0]).rows
    return dict(rows.state_dict()) | model[1].state_dict()


def refusal(action):
    try:
        action()
    except (RuntimeError, FloatingPointError) as error:
        return str(error)
    return "nothing was refused"


def refusals(rank):
    inner = new_net()
    model = DistributedDataParallel(inner)
    optimizer = SparseOptimizer(model)
    (copy.deepcopy(model)(KEYS).sum() + model(KEYS).sum() * [1, torch.nan][rank]).backward()
    found = {"one rank's NaN": refusal(optimizer.step)}
    found["all_reduce"] = refusal(lambda: dist.all_reduce(inner.layer.anchor.grad))

    def join():
        with model.join():
            model(KEYS)

    return found | {"join": refusal(join)}


def wrap(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def resumed(rank, folder, own_rule):
    """Two runs' states: the second resumed the first, through torch.distributed.checkpoint."""
    first, second = (new_run(own_rule, torch.optim.AdamW, wrap) for _ in range(2))
    fit(first.model, first.optimizer, [rank, 5 + rank])
    dcp.save({"run": first}, checkpoint_id=folder)
    dcp.load({"run": second}, checkpoint_id=folder, planner=LoadPlanner(second.model))
    return [fit(run.model, run.optimizer, [9 + rank]).state_dict() for run in (first, second)]


def saved_and_loaded(rank, folder):
    """As `resumed`; and what each rank hears when rank 0 may not save."""
    first, second = (new_run(False, torch.optim.AdamW, wrap) for _ in range(2))
    for step in range(2):
        fit(first.model, first.optimizer, [rank, 5 + step])
        save(folder, first.model, first.optimizer, incremental=True)
    refused = refusal(lambda: save(folder, second.model))
    load(folder, second.model, second.optimizer)
    states = [fit(run.model, run.optimizer, [9 + rank]).state_dict() for run in (first, second)]
    return states, refused


def filled_late(rank):
    model = DistributedDataParallel(new_net())
    if rank == 0:
        model.module.layer.table.insert(KEYS)
    SparseOptimizer(model)
    return len(model.module.layer.table)


def alone_afterwards(rank):
    model = Model(rank, follows=True)
    optimizer, wrapper = torch.optim.SGD(model.parameters(), 0.1), DistributedDataParallel(model)
    for run in [wrapper] + [model] * (2 * rank):
        run(KEYS[draw(0)])["scores"].sum().backward()
        optimizer.step()
    return model.single.layer.table.step


def work(rank, folder):
    results = {habit: train(habit, rank).state_dict() for habit in HABITS}
    results |= {("collection", each): train_collection(each, rank) for each in COLLECTION_HABITS}
    for own_rule in False, True:
        results["resumed", own_rule] = resumed(rank, folder / f"dcp {own_rule}", own_rule)
    results["saved"] = saved_and_loaded(rank, folder / "saved")
    results |= {"filled late": filled_late(rank), "alone": alone_afterwards(rank)}
    return results | refusals(rank)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(work, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("own_rule", [False, True])
def test_torchs_distributed_checkpoint_resumes_to_the_same_bits(ranks, own_rule):
    for results in ranks:
        torch.testing.assert_close(*results["resumed", own_rule], rtol=0, atol=0)


def test_the_ranks_save_load_and_fail_together(ranks):
    for states, refused in (results["saved"] for results in ranks):
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert "overwrite=True" in refused


def test_a_sparse_optimizer_spreads_what_rank_0_wrote_after_wrapping(ranks):
    assert [results["filled late"] for results in ranks] == [len(KEYS)] * 2


def test_a_rank_may_go_on_alone_with_the_inner_model(ranks):
    assert [results["alone"] for results in ranks] == [1, 3]


@pytest.mark.parametrize("habit", HABITS)
def test_ranks_equal_each_other_and_one_process(ranks, habit):
    torch.testing.assert_close(ranks[0][habit], ranks[1][habit], rtol=0, atol=0)
    torch.testing.assert_close(ranks[0][habit], train(habit).state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("habit", COLLECTION_HABITS)
def test_a_collections_ranks_equal_each_other_and_dense_tables(ranks, habit):
    first, second = (results["collection", habit] for results in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, train_collection(habit, dense=True))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("one rank's NaN", "not finite"),
        ("all_reduce", "all_reduce cannot average"),
        ("join", "Join is not supported"),
    ],
)
def test_every_rank_refuses_what_would_let_them_drift(ranks, misuse, message):
    assert all(message in results[misuse] for results in ranks)
