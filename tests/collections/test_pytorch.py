"""EmbeddingBagCollection, beside torch's own layers and TorchRec's."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparsetable as st
import sparsetable.torch
from sparsetable.torch import Embedding, EmbeddingBagCollection, SparseOptimizer
from tests.collections.common import FEATURES, WIDTHS, draw, gradient, modes, new_tables, train
from tests.helpers import contents

ROWS = 60


def tensors(step, weighted=("query",)):
    """A batch whose keys are also row numbers."""
    return {
        name: (torch.tensor(k + 1), torch.tensor(o), torch.tensor(w) if name in weighted else None)
        for name, (k, o, w) in draw(step).items()
    }


class Twin(nn.Module):
    """The same model in dense tables."""

    def __init__(self, layer):
        super().__init__()
        rows = {name: torch.tensor(t[np.arange(ROWS)]) for name, t in layer.tables.items()}
        self.rows = nn.ParameterDict(rows)

    def forward(self, batch):
        parts = []
        for name, feature in modes(FEATURES).items():
            keys, offsets, weights = batch[name]
            options = {"mode": feature.mode, "per_sample_weights": weights}
            rows = self.rows[feature.table]
            parts.append(nn.functional.embedding_bag(keys, rows, offsets[:-1], **options))
        return torch.cat(parts, 1)


def models(**settings):
    layer = EmbeddingBagCollection(WIDTHS, FEATURES, seed=0, init=st.init.Normal(std=1), **settings)
    head = nn.Linear(layer.embedding_dim, 1)
    return nn.Sequential(layer, head), nn.Sequential(Twin(layer), copy.deepcopy(head))


def fit(model, optimizer, steps=range(3), run=None):
    for step in steps:
        optimizer.zero_grad()
        for part in 0, 10:  # accumulated
            (run or model)(tensors(step + part)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


def assert_alike(model, twin):
    for name, rows in twin[0].rows.items():
        assert_close(torch.tensor(model[0].tables[name][np.arange(ROWS)]), rows.detach())
    assert_close(model[1].weight, twin[1].weight)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.parametrize("how", ["torch", "own", "compiled"])
def test_it_trains_as_dense_tables_do(kind, how):
    own = getattr(st.optim, kind.__name__)(0.1) if how == "own" else None
    model, twin = models(optimizer=own)
    optimizer = kind(model.parameters(), 0.1)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else None
    fit(model, SparseOptimizer(model, dense=optimizer) if own else optimizer, run=run)
    fit(twin, kind(twin.parameters(), 0.1))
    assert_alike(model, twin)


def test_it_has_the_bits_of_a_table_collection_and_one_node():
    layer, plain = EmbeddingBagCollection(new_tables(), FEATURES), new_tables()
    optimizer = SparseOptimizer(layer)
    for step in range(3):
        pooled = layer(draw(step))
        assert {type(node).__name__ for node, _ in pooled.grad_fn.next_functions} == {
            "AccumulateGrad"
        }
        pooled.backward(grad := torch.tensor(gradient(step)))
        grad.zero_()  # the caller's buffer
        optimizer.step()
    train(st.TableCollection(plain, FEATURES), 3)
    assert list(map(contents, layer.tables.values())) == list(map(contents, plain.values()))


def test_a_sequence_layer_shares_a_table_and_another_table_is_frozen():
    model, twin = models()
    sequence = Embedding(table=model[0].tables["item"])
    Embedding(table=model[0].tables["city"]).requires_grad_(False)
    twin[0].rows["city"].requires_grad_(False)
    keys = torch.tensor([[1, 2], [2, 59]])
    for each, rows in (model, sequence(keys)), (twin, twin[0].rows["item"][keys]):
        (each(tensors(0)).square().mean() + rows.sin().sum()).backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_alike(model, twin)
    assert [table.step for table in model[0].tables.values()] == [1, 0, 1, 1]


@pytest.mark.parametrize("way", ["layer", "table"])
def test_it_pools_and_trains_a_table_that_replaces_another(way):
    layer = EmbeddingBagCollection({"a": 4, "b": 1}, init=st.init.Constant(1))
    other = Embedding(2, init=st.init.Constant(7))
    if way == "layer":
        layer.table_a = other
    else:
        layer.table_a.table = other.table
    assert layer.embedding_dim == 3
    layer(keys := torch.tensor([[5, 6]])).sum().backward()
    torch.optim.SGD(layer.parameters(), 1).step()
    assert layer(keys).tolist() == [[6, 6, 0]]
    with pytest.raises(TypeError, match="table_b must be"):
        layer.table_b = nn.Embedding(9, 1)


def test_a_table_is_never_taken_for_a_width():
    (fixed := st.SparseTable(2))[3] = [1, 2]
    with pytest.raises(TypeError, match=r"table 'fixed'.*EmbeddingTable"):
        EmbeddingBagCollection(st.TableCollection({"fixed": fixed}))
    with pytest.raises(TypeError, match="table=table"):
        Embedding(st.EmbeddingTable(2))


def test_a_tuple_that_a_data_loader_made_into_a_list_is_not_taken_for_two_bags():
    layer = EmbeddingBagCollection({"a": 1}, init=st.init.Constant(1))
    bags = torch.tensor([7, 8, 9, 10]), torch.tensor([0, 1, 1, 4])
    (batch,) = torch.utils.data.DataLoader([{"a": bags}], batch_size=None)
    with pytest.raises(TypeError, match=r"feature 'a'.*tuple\(value\)"):
        layer(batch)
    assert layer({"a": tuple(batch["a"])}).tolist() == [[1], [0], [3]]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_must_be_jagged():
    nested = torch.nested.nested_tensor([torch.arange(2), torch.arange(1)])
    with pytest.raises(ValueError, match=r"feature 'a'.*torch\.jagged"):
        EmbeddingBagCollection({"a": 1})({"a": nested})


def test_a_device_that_would_move_no_table_is_refused():
    with pytest.raises(TypeError, match="device is for new tables"):
        EmbeddingBagCollection(new_tables(), device="meta")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (torch.ones(3, 2, 2).long(), "feature 'b': keys must have the shape"),
        (torch.ones(2).long(), "feature 'b' has 2 samples"),
        ((torch.ones(3).long(),), "feature 'b': a tuple must be"),
        ((torch.ones(3).long(), None, torch.ones(3)), "feature 'b'.*not with 'max'"),
    ],
)
def test_a_compiled_layer_refuses_a_wrong_batch_too(wrong, message):
    layer = EmbeddingBagCollection({"t": 4}, {"a": "t", "b": st.Feature("t", "max")})
    with pytest.raises(ValueError, match=message):
        torch.compile(layer, backend="eager")({"a": torch.arange(3), "b": wrong})


def test_scaled_hooked_and_accumulated_gradients_survive_reused_buffers():
    model, twin = models()
    for each, rows in (model, model[0].table_item.anchor), (twin, twin[0].rows["item"]):
        rows.register_hook(torch.neg)
        optimizer, scaler = torch.optim.SGD(each.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for step in range(3):
            optimizer.zero_grad()
            for part in range(5):
                loss = each(batch := tensors(step + 9 * part)).square().mean()
                for buffers in batch.values() if each is model else ():
                    torch._foreach_zero_([own for own in buffers if own is not None])
                scaler.scale(loss * (1e38 if step == 1 else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_(each.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
    assert_alike(model, twin)


def test_weights_learn():
    grads = []
    for model in models():
        batch = tensors(0)
        batch["query"][2].requires_grad_()
        model(batch).square().sum().backward()
        grads.append(batch["query"][2].grad)
    assert_close(*grads)


def test_a_refused_step_names_its_table_and_moves_nothing():
    model, _ = models(optimizer=st.optim.SGD(1))
    optimizer = SparseOptimizer(model, dense=torch.optim.SGD(model[1].parameters(), 1))
    before, pooled = model[1].weight.clone(), model[0](tensors(0))
    (model[1](pooled).sum() + (model[0].split(pooled)["tags"] * torch.inf).sum()).backward()
    with pytest.raises(FloatingPointError, match="table_tag"):
        optimizer.step()
    assert torch.equal(model[1].weight, before)
    assert not any(map(len, model[0].tables.values()))


@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle", "save"])
def test_a_copy_trains_on_by_itself(way, tmp_path):
    (model, twin), other = models(), models()[0]
    for each in model, twin:
        fit(each, torch.optim.SGD(each.parameters(), 0.1))
    if way == "state_dict":
        other.load_state_dict(model.state_dict())
    elif way == "save":
        sparsetable.torch.save(tmp_path, model)
        sparsetable.torch.load(tmp_path, other)
    elif way == "pickle":
        torch.save(model, file := io.BytesIO())
        other = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        other = copy.deepcopy(model)
    for each in other, twin:
        fit(each, torch.optim.SGD(each.parameters(), 0.1), [7])
    assert_alike(other, twin)
    assert (model[0].tables["item"].step, other[0].tables["item"].step) == (3, 4)


def test_it_serves_a_saved_collection_in_any_dtype(tmp_path):
    (layer := EmbeddingBagCollection({"items": 2, "a.b": 3}, seed=0)).tables.save(tmp_path)
    served = EmbeddingBagCollection(st.load(tmp_path, mmap=True)).requires_grad_(False).double()
    keys = torch.tensor([[1, 1]])
    assert_close(served(keys), layer(keys).double())
    assert layer.tables["items"].seed != layer.tables["a.b"].seed
    assert not served.tables.refresh()


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
def test_it_equals_torchrec_on_its_own_input(weighted):
    torchrec = pytest.importorskip("torchrec")
    pooling = torchrec.PoolingType.SUM if weighted else torchrec.PoolingType.MEAN
    configs = [
        torchrec.EmbeddingBagConfig(ROWS, 4, "item", feature_names=["item", "history"]),
        torchrec.EmbeddingBagConfig(ROWS, 8, "word", feature_names=["words"], pooling=pooling),
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)
    words = st.Feature("word", pooling.name.lower())
    ours = EmbeddingBagCollection(
        {"item": 4, "word": 8}, {"item": "item", "history": "item", "words": words}
    )
    for name, bag in theirs.embedding_bags.items():
        ours.tables[name][np.arange(ROWS)] = bag.weight
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (ours, theirs)]
    for step in range(3):
        batch, results = tensors(step), []
        keys = torch.cat([each[0] for each in batch.values()])
        lengths = torch.cat([each[1].diff() for each in batch.values()]).int()
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            weights = keys.sin().requires_grad_(step == 1) if weighted else None
            jagged = torchrec.KeyedJaggedTensor(list(batch), keys, weights, lengths)
            pooled = model(jagged)
            pooled = ours.split(pooled) if model is ours else pooled.to_dict()
            optimizer.zero_grad()
            sum(part.square().mean() for part in pooled.values()).backward()
            optimizer.step()
            results.append((pooled, getattr(weights, "grad", None)))
        assert_close(*results)
    ragged = torchrec.KeyedJaggedTensor(
        ["item", "history"],
        keys[:3],
        lengths=torch.ones(3).int(),
        stride_per_key_per_rank=[[1], [2]],
    )
    with pytest.raises(ValueError, match="a stride for each key"):
        ours(ragged)


def test_numbered_keys_outlive_the_callers_buffer():
    layer = EmbeddingBagCollection({"a": 4}, init=st.init.Constant(0), optimizer=st.optim.SGD(1))
    pooled = layer({"a": (keys := torch.tensor([[7, 7, 7], [7, 8, 7]]))})
    keys.zero_()
    pooled.sum().backward()
    SparseOptimizer(layer).step()
    assert layer.tables["a"].keys().tolist() == [7, 8]
    assert layer.tables["a"][[7, 8]].tolist() == [[-5] * 4, [-1] * 4]
