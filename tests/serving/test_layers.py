import copy

import numpy as np
import pytest

import sparsetable as st
from tests.serving.common import each_quantization, random_table, rows_of

torch = pytest.importorskip("torch")
stt = pytest.importorskip("sparsetable.torch")


@each_quantization
def test_layers_serve_a_quantized_table_while_the_rest_trains(dtype):
    small = random_table(6).astype(dtype)
    keys = torch.tensor([[0, -1], [2**63 - 1, 99]])
    layers = [stt.Embedding(table=small), stt.EmbeddingBag(table=small, mode="sum")]
    np.testing.assert_array_equal(layers[0](keys), small[keys])
    np.testing.assert_array_equal(layers[1](keys), small.pool(keys))
    both = stt.EmbeddingBagCollection({"served": small, "new": 2})
    model = torch.nn.Sequential(both, torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    model({"served": keys, "new": keys}).sum().backward()
    optimizer.step()
    assert (len(both.tables["new"]), len(small)) == (4, 308)


def test_asking_it_to_train_raises_and_names_the_remedy():
    layer = stt.Embedding(4)
    layer.table = random_table(4).astype("qint8")
    assert not layer(torch.tensor([1])).requires_grad
    optimizer = torch.optim.SGD(layer.requires_grad_().parameters())
    with pytest.raises(ValueError, match="astype"):
        layer(torch.tensor([1])).sum().backward()
        optimizer.step()


@each_quantization
def test_a_state_dict_keeps_the_codes_and_loads_into_any_dtype(dtype, tmp_path):
    wide = stt.Embedding(table=random_table(6, optimizer=st.optim.Adam()))
    layer = stt.Embedding(table=wide.table.astype(dtype))
    torch.save(layer.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt")
    assert state["rows.values"].dtype == torch.uint8
    for source in state, wide.state_dict():
        (fresh := stt.Embedding(6, dtype=dtype)).load_state_dict(source)
        assert rows_of(fresh.table) == rows_of(layer.table)
    (fresh := stt.Embedding(6, optimizer=st.optim.Adam())).load_state_dict(state)
    assert rows_of(fresh.table) == rows_of(layer.table.astype("float32"))
    assert rows_of(copy.deepcopy(layer).table) == rows_of(layer.table)

    layer.table.save(tmp_path / "table")
    stt.Embedding(table=st.load(tmp_path / "table", mmap=True)).load_state_dict(state)
    stt.save(tmp_path / "model", layer)
    stt.load(tmp_path / "model", fresh := stt.Embedding(6, dtype=dtype))
    assert rows_of(fresh.table) == rows_of(layer.table)
    with pytest.raises(st.CheckpointError, match=f"of {dtype}, and the module's are"):
        stt.load(tmp_path / "model", wide)
