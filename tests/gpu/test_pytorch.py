"""The layers on a GPU's table, beside the same on the CPU's.

With the emulator, tensors stay on the CPU, and share the emulated arrays' memory through DLPack.
"""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsetable as st
from sparsetable.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    SparseOptimizer,
    _bridge,
    load,
    save,
    shard,
)
from tests.gpu.devices import has_gpu, to_host
from tests.gpu.probes import count_waits, tensor_on
from tests.pytorch.ranks import as_one_rank

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs torch with a GPU")


@pytest.fixture
def tensors_on(gpu, torch_stream, monkeypatch):
    def empty(*shape, device=None, real=torch.empty, **options):
        if device == gpu.name:
            return tensor_on(gpu, real(*shape, **options))
        return real(*shape, device=device, **options)

    if has_gpu():
        return gpu.name
    monkeypatch.setattr(_bridge, "torch", SimpleNamespace(**{**vars(torch), "empty": empty}))
    return "cpu"


class Model(nn.Module):
    def __init__(self, device, mode, **more):
        super().__init__()
        settings = {"optimizer": st.optim.Adagrad(0.1), "seed": 1, "padding_key": 3, **more}
        self.items = Embedding(8, device=device, **settings)
        self.bags = EmbeddingBag(8, device=device, mode=mode, **settings)
        self.weights = nn.Parameter(torch.linspace(1, 2, 3000, device=self.items.anchor.device))

    def forward(self, keys):
        weights = None if self.bags.mode == "max" else self.weights
        pooled = self.bags(keys, torch.tensor([0, 0, 7, 90], device=keys.device), weights)
        return (self.items(keys).square().sum() + self.items(keys[:9]).sum()) * pooled.sin().mean()


def trained(model, steps=3):
    optimizer = SparseOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))
    for step in range(steps):
        optimizer.zero_grad()
        keys = torch.arange(3000, device=model.weights.device) ** 2 % (50 + step)
        model(keys).backward()
        if step % 2:
            optimizer.clip_grad_norm_(1.0)
        optimizer.step()
    return model


def assert_alike(model, other):
    assert_close(model.state_dict(), other.state_dict(), rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_model_trains_as_on_the_cpu(gpu, tensors_on, mode):
    here, there = trained(Model("cpu", mode)), trained(Model(gpu.name, mode))
    assert there.items.table.device == gpu.name
    assert there.items([1, 2]).device == torch.device(tensors_on)
    assert_alike(there, here)
    fresh = Model(gpu.name, mode)
    fresh.load_state_dict(here.state_dict())
    assert_alike(trained(fresh), trained(here))


@pytest.mark.parametrize("compiled", [False, True])
def test_rows_on_a_gpu_follow_a_torch_optimizer_and_are_saved(gpu, tensors_on, tmp_path, compiled):
    def new(rows_device):
        torch.manual_seed(0)
        layers = [EmbeddingBag(8, mode="max", rows_device=rows_device), nn.Linear(8, 1)]
        return (model := nn.Sequential(*layers)), torch.optim.AdamW(model.parameters(), 0.1)

    runs = new("cpu"), new(gpu.name)
    for model, optimizer in runs:
        run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
        for step in range(3):
            optimizer.zero_grad()
            run(torch.arange(12).view(4, 3) * step).square().sum().backward()
            optimizer.step()
    assert runs[1][0][0].table.device == gpu.name
    save(tmp_path, *runs[1])
    load(tmp_path, *(fresh := new(gpu.name)))
    assert_alike(fresh[0], runs[0][0])


def test_a_model_trains_through_a_cache_over_host_memory(gpu, tensors_on):
    there = trained(Model("cpu", "mean", rows_device=gpu.name, cache_rows=8))
    assert there.items.table.stats()["cached"] < len(there.items.table)
    whole, keys = trained(Model("cpu", "mean", rows_device=gpu.name)), torch.arange(60)
    assert torch.equal(there.items(keys), whole.items(keys))
    assert torch.equal(there.bags(keys[:, None]), whole.bags(keys[:, None]))


@pytest.mark.parametrize(
    "settings", [{}, {"admit_after": 2, "max_rows": 30}, {"cache_rows": 8}], ids=str
)
def test_a_collection_on_a_gpu_trains_under_a_model_on_the_host(
    gpu, tensors_on, torch_stream, settings
):
    def run(rows_device, settings):
        torch.manual_seed(0)
        features = {"a": "a", "b": st.Feature("b", "mean"), "c": st.Feature("a", "max")}
        more = {"rows_device": rows_device, "seed": 1, "capacity": 99, **settings}
        layer = EmbeddingBagCollection({"a": 4, "b": 8}, features, **more)
        model = nn.Sequential(layer, nn.Linear(16, 1))
        optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
        for step in range(4):
            optimizer.zero_grad()
            model({name: torch.randint(60, (9, 3)) for name in features}).square().sum().backward()
            if step == 3 and rows_device != "cpu" and not settings:
                with torch_stream:
                    assert count_waits(gpu, optimizer.step) == 1
            else:
                optimizer.step()
        assert layer.tables.device == rows_device
        return model(dict.fromkeys(features, torch.arange(60)))

    in_memory = {name: value for name, value in settings.items() if name != "cache_rows"}
    assert_close(run(gpu.name, settings), run("cpu", in_memory))


def test_a_table_moves_in_place(gpu):
    table = st.EmbeddingTable(2, optimizer=st.optim.SGD(1), admit_after=2)
    table[1] = 5
    table.update([2], [[1, 1]])
    table.move(gpu.name)
    table.update([1, 2], [[1, 1], [0, 0]])
    assert (table.device, table[1].tolist(), len(table)) == (gpu.name, [4, 4], 2)


@needs_cuda
def test_a_model_moves_and_trains_on_a_side_stream():
    here, there = trained(Model("cpu", "sum")), trained(Model("cpu", "sum"))
    table = there.items.table
    there.cuda()
    assert (there.items.table, table.device) == (table, str(there.weights.device))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        trained(there)
    torch.cuda.synchronize()
    assert_alike(there.cpu(), trained(here))


@needs_cuda
def test_rows_device_keeps_the_rows_on_the_host_under_a_model_on_a_gpu():
    here, there = Model("cpu", "sum"), Model("cpu", "sum", rows_device="cpu").cuda()
    assert_alike(trained(there), trained(here))
    assert (there.items.table.device, there.items([1]).device) == ("cpu", there.weights.device)


@needs_cuda
def test_a_table_takes_cuda_tensors_without_a_copy():
    table, keys = st.SparseTable(2, dtype="bfloat16", device="cuda"), torch.arange(3).cuda()
    rows = torch.rand(3, 2, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    table[keys] = rows
    out = torch.empty_like(rows)
    assert table.get(keys, out=out) is out
    assert_close(out, rows)


@pytest.mark.parametrize("clips", [False, True])
def test_a_table_that_is_divided_among_ranks_trains_as_on_the_cpu(gpu, tensors_on, clips):
    def trained(device, prepare):
        settings = {"optimizer": st.optim.Adagrad(0.1), "seed": 1, "padding_key": 3}
        table, keys = st.EmbeddingTable(4, device=device, **settings), torch.arange(12).view(4, 3)
        table.set([5, 6], 1)
        many = EmbeddingBagCollection({"a": table}, {"a": "a", "b": st.Feature("a", "max")})
        layers = [many, Embedding(table=table), EmbeddingBag(table=table, mode="max")]
        optimizer = SparseOptimizer(model := prepare(nn.ModuleList(layers)))
        for _ in range(2):
            inputs = zip(layers, [{"a": keys, "b": keys + 5}, keys, keys], strict=True)
            sum((layer(given) - 1).square().sum() for layer, given in inputs).backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        table.update([1, 1], [[1] * 4] * 2)
        return to_host([table.get(range(20), default=7), table.state(range(20))["sum"]])

    with as_one_rank():
        assert_close(trained(gpu.name, shard), trained("cpu", lambda model: model))
