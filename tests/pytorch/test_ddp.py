"""Two DistributedDataParallel ranks with uneven batches equal one process on the joined batch."""

import contextlib
import copy
import os
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sparsetable as st
from sparsetable.torch import EmbeddingBag, SparseOptimizer
from tests.pytorch.twins import KEYS, draw, fit, new_net, with_optimizer

SPLITS = [5, 0, 8, 1]  # of each step's 8 samples, how many rank 0 gets
HABITS = ["aside", "accumulate", "no_sync", "clip", "scaler", "unused", "bucket_view", "compiled"]
HABITS += ["aside, clip rows", "boxed, clip", "boxed, scaler", "hook"]


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.single = new_net(st.optim.Adam(0.1), admit_after=2)
        self.bags = new_net(st.optim.Adagrad(0.1), EmbeddingBag, padding_key=0)
        self.bags.layer.table.set(KEYS[3:6] + seed, 0.5)

    def forward(self, keys, skip_empty=False, box=dict):
        scores = self.single(keys[:, 0])
        return box(scores=scores if skip_empty and not len(keys) else scores + self.bags(keys))


def train(habit, rank=None):
    model = run = Model(seed=rank or 0)
    box = SimpleNamespace if "boxed" in habit else dict  # torch finds no tensors in the first
    if habit == "hook":
        model.single.layer.anchor.register_hook(torch.neg)
    if rank is not None:
        run = DistributedDataParallel(
            model,
            find_unused_parameters=habit == "unused",
            gradient_as_bucket_view=habit == "bucket_view",
        )
        run = torch.compile(run, backend="eager") if habit == "compiled" else run
    _, optimizer = with_optimizer(run)
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in habit)
    for step, split in enumerate(SPLITS):
        optimizer.zero_grad()
        for part in range(3 if habit in ("accumulate", "no_sync") else 1):
            keys = KEYS[draw([step, part], (8, 3))]
            keys = keys if rank is None else keys.tensor_split([split])[rank]
            is_quiet = habit == "no_sync" and rank is not None and part < 2
            with run.no_sync() if is_quiet else contextlib.nullcontext():
                output = run(keys, habit == "unused", box)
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


def outcome(model):
    """The state, with rows in order of key."""
    state = model.state_dict()
    for name, keys in list(state.items()):
        if name.endswith(".keys"):
            part = name.removesuffix("keys")
            state |= {n: v[keys.argsort()] for n, v in state.items() if n.startswith(part)}
    return state


def refusal(action):
    try:
        action()
    except (RuntimeError, FloatingPointError) as error:
        return str(error)
    return "nothing was refused"


def refusals(rank):
    inner = new_net()
    model = DistributedDataParallel(inner)
    found = {"inner model": refusal(lambda: fit(model, SparseOptimizer(inner), 1))}
    optimizer = SparseOptimizer(model)
    (copy.deepcopy(model)(KEYS).sum() + model(KEYS).sum() * [1, torch.nan][rank]).backward()
    found["one rank's NaN"] = refusal(optimizer.step)
    found["all_reduce"] = refusal(lambda: dist.all_reduce(inner.layer.anchor.grad))

    def join():
        with model.join():
            model(KEYS)

    return found | {"join": refusal(join)}


def work(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    results = {habit: outcome(train(habit, rank)) for habit in HABITS}
    torch.save(results | refusals(rank), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(work, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("habit", HABITS)
def test_ranks_equal_each_other_and_one_process(ranks, habit):
    torch.testing.assert_close(ranks[0][habit], ranks[1][habit], rtol=0, atol=0)
    torch.testing.assert_close(ranks[0][habit], outcome(train(habit)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("inner model", "give SparseOptimizer the wrapped model"),
        ("one rank's NaN", "not finite"),
        ("all_reduce", "all_reduce cannot average"),
        ("join", "Join is not supported"),
    ],
)
def test_every_rank_refuses_what_would_let_them_drift(ranks, misuse, message):
    assert all(message in results[misuse] for results in ranks)
