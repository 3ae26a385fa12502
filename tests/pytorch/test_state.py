"""Saving, loading and copying models."""

import copy
import io
import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import sparsetable as st
from sparsetable.torch import Embedding, EmbeddingBag, SparseOptimizer
from tests.helpers import FLOAT_DTYPES, contents, each_optimizer
from tests.pytorch.twins import KEYS, LR, WIDTH, fit, loss_of, new_net, with_optimizer


def through_a_file(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def assert_same_bits(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_resumes(order=1, **settings):
    def start():
        model, optimizer = with_optimizer(new_net(**settings), torch.optim.Adam)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def run(model, optimizer, scheduler, steps):
        for step in steps:
            fit(model, optimizer, [step])
            scheduler.step()
        return model

    first, second = start(), start()
    run(*first, range(3))
    table, saved = second[0].layer.table, through_a_file([part.state_dict() for part in first])
    for part, state in list(zip(second, saved, strict=True))[::order]:
        part.load_state_dict(state)
    assert_same_bits(run(*second, range(3, 6)), run(*first, range(3, 6)))
    assert contents(table) == contents(first[0].layer.table)


@each_optimizer
@pytest.mark.parametrize("order", [1, -1])
def test_training_resumes_to_the_same_bits(optimizer, order):
    assert_resumes(order, optimizer=optimizer)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_a_bounded_table_of_any_dtype_resumes(dtype):
    assert_resumes(dtype=dtype, admit_after=2, max_rows=8, evict="lfu", padding_key=0)


@pytest.mark.parametrize("model_first", [False, True])
def test_momentum_that_a_scheduler_gave_resumes(model_first):
    def start(model):
        _, optimizer = with_optimizer(model)
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=9)

    def run(model, optimizer, scheduler):
        for _ in range(3):
            fit(model, optimizer, 1)
            scheduler.step()
        return model

    first, fresh = start(new_net()), new_net()
    run(*first)
    saved = through_a_file([part.state_dict() for part in first])
    if model_first:
        fresh.load_state_dict(saved[0])
    second = start(fresh)
    for part, state in list(zip(second, saved, strict=True))[model_first:]:
        part.load_state_dict(state)
    assert_same_bits(run(*second), run(*first))


def test_an_optimizer_refuses_the_rates_of_another_kind():
    _, source = with_optimizer(new_net(st.optim.Adam(0.001)))
    source.param_groups[0]["lr"] = 7
    _, target = with_optimizer(new_net(st.optim.Adagrad(0.05)))
    before = target.state_dict()
    with pytest.raises(ValueError, match="is Adagrad, but the state is for Adam"):
        target.load_state_dict(through_a_file(source.state_dict()))
    assert target.state_dict() == before


def test_the_optimizers_state_dict_hooks_run_as_in_torch():
    def calls(optimizer):
        seen = []
        optimizer.register_state_dict_pre_hook(lambda _: seen.append("saving"))
        optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
        optimizer.register_state_dict_post_hook(lambda _, state: seen.append(list(state)))
        optimizer.register_load_state_dict_pre_hook(lambda _, state: state.pop("wrapped"))
        optimizer.register_load_state_dict_post_hook(
            lambda o: seen.append(o.param_groups[-1]["lr"])
        )
        state = optimizer.state_dict()
        optimizer.param_groups[-1]["lr"] = 7
        optimizer.load_state_dict(state)
        return seen, list(state)

    assert calls(with_optimizer(new_net())[1]) == calls(with_optimizer(new_net())[1].dense)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("change", ["value", "key", "fewer keys", "seed"])
def test_a_mapped_table_takes_only_its_own_state_and_stays_mapped(tmp_path, change, dtype):
    def table(keys, values, seed=0):
        rows = torch.tensor(values)[:, None]
        return Embedding.from_pretrained(keys, rows, seed=seed, dtype=dtype).table

    table([1, 2], [1.0, 0.0]).save(tmp_path)
    layer = Embedding(table=st.load(tmp_path, mmap=True))
    layer.load_state_dict(Embedding(table=table([2, 1], [0.0, 1.0])).state_dict())
    other = {
        "value": table([1, 2], [1.0, 2.0]),
        "key": table([1, 3], [1.0, 0.0]),
        "fewer keys": table([1], [1.0]),
        "seed": table([1, 2], [1.0, 0.0], seed=1),
    }[change]
    with pytest.raises(RuntimeError, match="mmap=True"):
        layer.load_state_dict(Embedding(table=other).state_dict())
    with pytest.raises(ValueError, match="read-only"):
        layer.table.set(1, 5)
    assert layer.table.refresh() is False


def test_a_held_optimizer_controls_its_table_after_loads_which_restore_its_rate():
    model, optimizer = with_optimizer(new_net(st.optim.SGD(0.5)))
    table, saved = model.layer.table, optimizer.state_dict()
    held = table.optimizer
    for _ in range(2):
        model.load_state_dict(model.state_dict())
    held.lr = 9
    assert table.optimizer.lr == 9
    optimizer.load_state_dict(saved)
    assert held.lr == table.optimizer.lr == 0.5


def test_rows_that_a_load_has_no_room_for_are_reported():
    source, gone = Embedding.from_pretrained(range(9), torch.arange(9.0)[:, None]), {}
    target = Embedding(
        1, max_rows=4, on_evict=lambda keys, rows: gone.update(zip(keys, rows[:, 0], strict=True))
    )
    target.load_state_dict(source.state_dict())
    assert len(target.table) == 4
    assert gone == {key: key for key in range(9) if key not in target.table}


def test_a_state_dict_takes_the_metadata_that_a_checkpoint_takes():
    source, target = Embedding(1), Embedding(1)
    source.table.metadata = {"offset": np.int64(3)}
    target.load_state_dict(source.state_dict())
    assert target.table.metadata == {"offset": 3}


def test_an_empty_table_brings_its_seed():
    source, target = new_net(), new_net()
    target.load_state_dict(through_a_file(source.state_dict()), assign=True)
    assert torch.equal(target(KEYS), source(KEYS))


def test_loading_replaces_the_rows_and_keeps_how_the_table_is_used():
    source = fit(*with_optimizer(new_net(st.optim.Adagrad(0.5))), 1)
    target = new_net(st.optim.Adagrad(0.01), missing="zeros", max_rows=99, on_evict=print)
    table = target.layer.table
    table.insert(12345)
    target.load_state_dict(source.state_dict())
    assert contents(table) == contents(source.layer.table)
    assert (table.optimizer.lr, table.missing) == (0.01, "zeros")
    assert (table.max_rows, table.on_evict) == (99, print)


def test_a_state_dict_is_a_copy_made_of_tensors():
    model, optimizer = with_optimizer(new_net())
    state, before = fit(model, optimizer, 1).layer.state_dict(), contents(model.layer.table)
    fit(model, optimizer, 2).layer.load_state_dict({k: v.cpu().clone() for k, v in state.items()})
    assert contents(model.layer.table) == before


def as_bytes(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


STORED_SETTINGS = {
    "version": 1,
    "metadata": None,
    "kind": "EmbeddingTable",
    "shape": [2],
    "dtype": "bfloat16",
    "optimizer": {
        "kind": "Adagrad",
        "lr": 0.5,
        "eps": 1e-10,
        "initial_accumulator_value": 0.0,
        "weight_decay": 0.0,
    },
    "init": {"kind": "Constant", "value": 1.0},
    "seed": 7,
    "missing": "init",
    "padding_key": None,
    "admit_after": 2,
    "max_rows": None,
    "evict": "lru",
    "step": 1,
    "optimizer_from": 0,
    "counters": {"admitted": 1, "evicted": 0, "writes": 0, "clock": 0},
}
STORED = {
    "settings": as_bytes(STORED_SETTINGS),
    "rows.keys": torch.tensor([-5]),
    "rows.values": torch.tensor([[0.5, 0.5]], dtype=torch.bfloat16),
    "rows.usage": torch.tensor([2**28 + 2]),
    "rows.sum": torch.tensor([[4.0, 4.0]]),
    "waiting.keys": torch.tensor([9]),
    "waiting.usage": torch.tensor([2**28 + 1]),
}


def test_the_stored_layout_stays_as_it_is():
    settings = {"dtype": "bfloat16", "admit_after": 2}
    layer = Embedding(
        2, optimizer=st.optim.Adagrad(0.5), init=st.init.Constant(1), seed=7, **settings
    )
    layer(torch.tensor([-5, -5, 9])).sum().backward()
    SparseOptimizer(layer).step()
    state, sizes = layer.state_dict(), {"sizes": {"rows": 1, "waiting": 1}}
    assert json.loads(bytes(state["settings"].tolist())) == STORED_SETTINGS | sizes
    torch.testing.assert_close({**state, "settings": STORED["settings"]}, STORED, rtol=0, atol=0)

    fresh = Embedding(2, **settings)
    fresh.load_state_dict(STORED)
    assert_same_bits(fresh, layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": None}, "lacks 'settings'"),
        ({"settings": as_bytes({**STORED_SETTINGS, "version": 99})}, "newer sparsetable"),
        ({"settings": STORED["settings"][:-3]}, "cannot be loaded"),
        ({"rows.sum": None}, "lacks 'rows.sum'"),
        ({"rows.keys": torch.tensor([1, 2])}, "damaged"),
        ({"waiting.usage": torch.tensor([1.0])}, "damaged"),
        (dict.fromkeys(STORED), 'Missing key.*"settings"'),
        ({**dict.fromkeys(STORED), "weight": torch.ones(3, 2)}, 'Unexpected key.*"weight"'),
        (Embedding(3, dtype="bfloat16").state_dict() | {"rows.sum": None}, "same dim and dtype"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(change, message):
    layer = Embedding(2, dtype="bfloat16")
    layer.table.insert(KEYS)
    before = copy.deepcopy(layer)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({k: v for k, v in (STORED | change).items() if v is not None})
    assert_same_bits(layer, before)


def test_a_load_that_is_not_strict_may_leave_a_table_out():
    model = new_net()
    dense = {name: v for name, v in new_net().state_dict().items() if name.startswith("head")}
    assert model.load_state_dict(dense, strict=False).missing_keys == ["layer.settings"]


def test_a_subclass_stores_its_own_parameters_too():
    class Scaled(Embedding):
        def __init__(self):
            super().__init__(WIDTH)
            self.scale = nn.Parameter(torch.randn(WIDTH))

    source, target = Scaled(), Scaled().double()
    target.load_state_dict(source.state_dict())
    assert torch.equal(target.scale, source.scale.double())
    assert target.scale.dtype == torch.float64


def test_an_optimizer_refuses_the_state_of_another_model():
    _, optimizer = with_optimizer(new_net())
    with pytest.raises(ValueError, match="the state is for 0 tables"):
        optimizer.load_state_dict(optimizer.dense.state_dict())


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: through_a_file(x, False)],
)
def test_a_copy_trains_alike_and_apart(clone):
    model = new_net(st.optim.Adam(0.1))
    model.tied = EmbeddingBag(table=model.layer.table)
    model.frozen = Embedding(2).requires_grad_(False)
    model, optimizer = with_optimizer(model, torch.optim.Adam)
    loss_of(fit(model, optimizer, 2), KEYS).backward()
    other, other_optimizer = clone((model, optimizer))
    assert other.tied.table is other.layer.table
    assert other.tied.anchor is other.layer.anchor
    assert not other.frozen.anchor.requires_grad
    assert fit(other, other_optimizer, 2).layer.table.step == 4
    assert model.layer.table.step == 2
    assert_same_bits(fit(model, optimizer, 2), other)


def eight_layers(**settings):
    table = st.EmbeddingTable(WIDTH, **settings)
    return nn.ModuleList(Embedding(table=table).requires_grad_(at % 2 == 0) for at in range(8))


@pytest.mark.parametrize("form", ["as saved", "cloned"])
def test_a_table_under_eight_layers_is_stored_once_and_loaded_once(form):
    source, gone = eight_layers(), []
    source[0].table.insert(KEYS)
    state = through_a_file(source.state_dict())
    assert len({state[f"{at}.rows.values"].data_ptr() for at in range(8)}) == 1
    state = {name: v.clone() if form == "cloned" else v for name, v in state.items()}
    target = eight_layers(max_rows=20, on_evict=lambda keys, rows: gone.extend(keys))
    target.load_state_dict(state)
    assert sorted([*gone, *target[3].table.keys()]) == sorted(KEYS.tolist())


def test_keeping_the_entries_whose_shapes_match_is_refused():
    saved, fresh = fit(*with_optimizer(new_net()), 3).state_dict(), new_net()
    own = fresh.state_dict()
    own.update({name: v for name, v in saved.items() if name in own and v.shape == own[name].shape})
    with pytest.raises(RuntimeError, match="from different state_dicts"):
        fresh.load_state_dict(own)


def test_averaging_two_state_dicts_pairs_equal_keys():
    rows = torch.tensor([[10.0], [20.0]])
    one = Embedding.from_pretrained([1, 2], rows).state_dict()
    layer = Embedding.from_pretrained([2, 1], rows.flip(0))
    other = layer.state_dict()
    layer.load_state_dict(
        {k: (v + other[k]) / 2 if v.is_floating_point() else v for k, v in one.items()}
    )
    assert layer.table[[1, 2]].tolist() == [[10], [20]]


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.half, torch.float), (torch.float, torch.half)]
)
def test_rows_are_cast_to_the_layers_dtype(stored, dtype):
    source = fit(*with_optimizer(new_net(st.optim.Adagrad(LR))), 2)
    state = {
        k: v.to(stored) if v.is_floating_point() else v for k, v in source.state_dict().items()
    }
    target = new_net(st.optim.Adagrad(LR), dtype=dtype)
    target.load_state_dict(state)
    keys = state["layer.rows.keys"]
    assert torch.equal(target.layer(keys), source.layer(keys).half().float())
    assert fit(*with_optimizer(target), 1).layer.table.step == 3


def test_rows_that_the_layers_dtype_cannot_hold_are_refused():
    state = Embedding.from_pretrained([1], torch.tensor([[1e6]])).state_dict()
    with pytest.raises(RuntimeError, match=r"float16.* cannot hold"):
        Embedding(1, dtype=torch.half).load_state_dict(state)


@pytest.mark.parametrize("way", ["assign", "to_empty"])
def test_a_model_that_was_built_on_the_meta_device_loads_and_trains(way):
    source = fit(*with_optimizer(new_net()), 2)
    with torch.device("meta"):
        model = new_net()
        model.tied = EmbeddingBag(table=model.layer.table)
    source.tied = EmbeddingBag(table=source.layer.table)
    if way == "to_empty":
        model.to_empty(device="cpu")
    model.load_state_dict(through_a_file(source.state_dict()), assign=way == "assign")
    assert model.tied.anchor is model.layer.anchor
    assert_same_bits(fit(*with_optimizer(model), 2), fit(*with_optimizer(source), 2))


def test_a_table_whose_entries_are_in_several_files_names_the_way():
    state = fit(*with_optimizer(new_net()), 1).state_dict()
    for names in ["layer.settings", "layer.rows.keys"], ["layer.rows.values"]:
        with pytest.raises(RuntimeError, match="join their dicts"):
            new_net().load_state_dict({name: state[name] for name in names}, strict=False)


def test_an_added_group_resumes_in_an_optimizer_that_has_it_from_the_start():
    model = new_net(st.optim.SGD(1))
    first = SparseOptimizer(model, dense=torch.optim.Adam([model.head.weight], 2))
    first.add_param_group({"params": [model.head.bias], "lr": 3})
    fit(model, first, 1)
    groups = [{"params": [model.head.weight]}, {"params": [model.head.bias]}]
    second = SparseOptimizer(model, dense=torch.optim.Adam(groups))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert [group["lr"] for group in second.param_groups] == [2, 1, 3]
    torch.testing.assert_close(second.state[model.head.bias], first.state[model.head.bias])
