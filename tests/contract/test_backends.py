"""Whatever holds a table's rows, it saves, loads, steps beside others and trains under torch."""

import numpy as np
import pytest

import sparsetable as st
from sparsetable._store.base import Gradient
from tests.checkpoints.common import everything
from tests.contract.halves import in_halves
from tests.helpers import contents, train

SETTINGS = {"optimizer": st.optim.Adam(0.01), "seed": 0, "admit_after": 2}


def gradient_for(table, keys, value):
    asarray = table._backend.device.asarray
    return Gradient(asarray(np.array(keys)), asarray(np.full((len(keys), 4), value, np.float32)))


def test_it_saves_deltas_that_load_as_one_table(new_embedding, tmp_path):
    table, twin = (train(new(4, **SETTINGS), 20) for new in (new_embedding, st.EmbeddingTable))
    table.save(tmp_path)
    assert everything(st.load(tmp_path)) == everything(twin)
    gone = twin.keys()[:5]
    for each in table, twin:
        each.erase(gone)
        train(each, [20], batch=8)
    table.save(tmp_path, incremental=True)
    assert st.io.info(tmp_path)["deltas"] == 1
    assert everything(st.load(tmp_path)) == everything(twin)


def test_a_new_backends_save_can_be_mapped(tmp_path):
    table = train(in_halves(st.EmbeddingTable)(4, **SETTINGS), 20)
    table.save(tmp_path)
    assert contents(st.load(tmp_path, mmap=True)) == contents(table)


@pytest.mark.parametrize("bounds", [{}, {"admit_after": 2}, {"max_rows": 20}], ids=str)
def test_a_prepared_step_changes_nothing_until_it_is_committed(new_embedding, bounds):
    table, twin = (
        train(new_embedding(4, **SETTINGS | {"admit_after": 1} | bounds), 3) for _ in "ab"
    )
    keys, before = [*range(30), 5, 5], everything(table)
    step = table._backend.prepare(gradient_for(table, keys, 1))
    with pytest.raises(FloatingPointError):
        table._backend.prepare(gradient_for(table, keys, 1e30))
    assert everything(table) == before
    table._backend.commit(step)
    twin.update(keys, np.ones((len(keys), 4)))
    assert everything(table) == everything(twin)


BETWEEN = {
    "erase": lambda table: table.erase(np.arange(0, 10**8, 1_000_003)),
    "update": lambda table: train(table, [9]),
    "shrink": lambda table: table.shrink(),
    "clear": lambda table: table.clear(),
    "optimizer": lambda table: setattr(table, "optimizer", st.optim.Adagrad()),
    "max_rows": lambda table: setattr(table, "max_rows", 10),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
@pytest.mark.parametrize("admit_after", [1, 2])
def test_a_write_may_come_between_prepare_and_commit(new_embedding, between, admit_after):
    table, twin = (
        train(new_embedding(4, **SETTINGS | {"admit_after": admit_after}), 3) for _ in "ab"
    )
    keys = np.tile(np.arange(-150, 150) * 1_000_003, 2)
    step = table._backend.prepare(gradient_for(table, keys, 1))
    between(table)
    table._backend.commit(step)
    between(twin)
    twin.update(keys, np.ones((len(keys), 4)))
    assert everything(table) == everything(twin)


def test_evicted_rows_come_back_with_all_their_columns(new_embedding):
    table = new_embedding(4, optimizer=st.optim.Adagrad(), max_rows=4, on_evict=lambda *_: None)
    table.update(np.arange(4), np.full((4, 4), 3))
    evicted = table._backend.update(gradient_for(table, np.arange(10, 40), 3)).evicted
    assert sorted([*evicted["keys"].tolist(), *table]) == [*range(4), *range(10, 40)]
    assert list(evicted) == ["keys", "values", "usage", "sum"]
    assert set(map(tuple, evicted["sum"].tolist())) == {(9,) * 4}


def test_a_new_backend_trains_under_torch():
    torch = pytest.importorskip("torch")
    from sparsetable.torch import Embedding, EmbeddingBag, SparseOptimizer

    def trained(new, state=None):
        torch.manual_seed(0)
        items = Embedding(table=new(4, **SETTINGS))
        model = torch.nn.ModuleList([items, EmbeddingBag(table=items.table), torch.nn.Linear(4, 1)])
        assert type(items.table) is st.EmbeddingTable
        if state:
            model.load_state_dict(state)
        optimizer = SparseOptimizer(model, dense=torch.optim.SGD(model[2].parameters(), 0.1))
        for keys in torch.randint(50, (5, 8, 3)):
            optimizer.zero_grad()
            model[2](model[0](keys).sum(1) * model[1](keys)).square().sum().backward()
            optimizer.step()
        return model

    halves, whole = trained(in_halves(st.EmbeddingTable)), trained(st.EmbeddingTable)
    assert len(whole[0].table) > 20
    assert contents(halves[0].table) == contents(whole[0].table)
    halves = trained(in_halves(st.EmbeddingTable), whole.state_dict())
    whole = trained(st.EmbeddingTable, whole.state_dict())
    assert contents(halves[0].table) == contents(whole[0].table)
