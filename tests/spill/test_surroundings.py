"""Spilled tables in checkpoints, collections, models and shards."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsetable as st
from sparsetable._backend.config import to_settings
from sparsetable._backend.routing import Routing
from sparsetable._checkpoint.folder import Folder
from sparsetable._checkpoint.npy import Writer
from sparsetable._checkpoint.saving import Lineage, Saving
from sparsetable._shards.rows import ShardRows
from tests.checkpoints.common import everything
from tests.helpers import contents, run_python, train
from tests.spill.test_same_table import twins


@pytest.mark.parametrize("state", [True, False])
@pytest.mark.parametrize("cache_rows", [5, 1000])
def test_a_spilled_replica_follows_a_trainer(spill, tmp_path, monkeypatch, state, cache_rows):
    monkeypatch.setattr("sparsetable._checkpoint.history._SMALL_DELTAS", 0)
    trainer = train(twins(spill, admit_after=2)[0], 30)
    trainer.save(tmp_path, state=state)
    assert np.array_equal(st.load(tmp_path, mmap=True)[trainer.keys()], trainer.values())
    replica, twin = st.load(tmp_path, cache_rows=cache_rows, spill=spill), st.load(tmp_path)
    seen = everything if state else lambda table: contents(table)["rows"]
    for batch in 2, 20, 2:
        replica.lookup(trainer.keys()[:5])
        trainer.erase(trainer.keys()[:2])
        train(trainer, [batch], batch=batch).save(tmp_path, state=state, incremental=True)
        assert replica.refresh() and twin.refresh()
        assert replica.stats()["cached"] <= max(cache_rows, 20)
        assert seen(replica) == seen(twin)
    assert st.io.info(tmp_path)["deltas"] == 3
    assert seen(st.load(tmp_path, cache_rows=cache_rows, spill=spill)) == seen(twin)


@pytest.mark.parametrize("dtype", ["float16", "qint4"])
def test_a_converted_replica_follows_a_spilled_trainer_at_a_url(spill, dtype):
    pytest.importorskip("fsspec")
    (table, twin), url = (train(each, 20) for each in twins(spill)), f"memory://{spill.name}"
    table.save(url, dtype=dtype)
    replica = st.load(url, cache_rows=5, spill=spill)
    for each in table, twin:
        train(each, [20], batch=5).erase(twin.keys()[:3])
    table.save(url, dtype=dtype, incremental=True)
    assert st.io.info(url)["deltas"] == 1 and replica.refresh()
    st.io.compact(url)
    keys, expected = twin.keys(), twin.astype(dtype)
    for each in replica, table.astype(dtype), st.load(url, cache_rows=5, spill=spill):
        assert each.cache_rows and len(each) == len(expected)
        assert np.array_equal(each.prefetch(keys).result(), expected[keys])
        assert each.describe() == expected.describe()


def test_a_loaded_table_refuses_a_step_that_would_overflow(spill, tmp_path):
    table = st.EmbeddingTable(1, optimizer=st.optim.SGD(1), dtype="float16")
    table.set(range(10), 65_000)
    table.save(tmp_path)
    with pytest.raises(FloatingPointError):
        st.load(tmp_path, cache_rows=2, spill=spill).update([3], [[-1000]])
    with pytest.raises(ValueError, match="mmap or cache_rows"):
        st.load(tmp_path, mmap=True, cache_rows=2, spill=spill)


def test_a_collection_may_spill_some_tables(spill, tmp_path):
    def trained(tables):
        for keys in np.random.default_rng(0).integers(100, size=(10, 16, 2)):
            tables.update_pooled(keys, tables.pool(keys) - 1)
        return {name: everything(table) for name, table in tables.items()}

    mixed, plain = (st.TableCollection({"a": a, "b": twins(spill)[1]}) for a in twins(spill))
    assert trained(mixed) == trained(plain)
    mixed.save(tmp_path)
    expected = trained(plain)
    for cache_rows, each in (7, [7, 7]), ({"b": 3}, [None, 3]):
        loaded = st.load(tmp_path, cache_rows=cache_rows, spill=spill)
        assert [table.cache_rows for table in loaded.values()] == each
        assert trained(loaded) == expected
    with pytest.raises(ValueError, match=r"names \['c'\]"):
        st.load(tmp_path, cache_rows={"c": 3}, spill=spill)


def test_a_collection_prefetches_each_features_rows(spill):
    table, twin = (train(each, 20) for each in twins(spill, 100))
    features = {"one": "a", "two": "a", "three": "b"}
    tables, keys = st.TableCollection({"a": table, "b": twin}, features), twin.keys()
    table.lookup(keys[60:160])
    before = table.stats()["cache_misses"]
    tables.prefetch({"one": keys[:10], "two": keys[10:40].reshape(10, 3), "three": keys[40:50]})
    assert table.stats()["cache_misses"] - before == 40


def test_a_model_trains_saves_and_resumes(spill, tmp_path):
    torch = pytest.importorskip("torch")
    from sparsetable.torch import Embedding, EmbeddingBagCollection, load, save

    def new(**tiers):
        torch.manual_seed(0)
        layers = Embedding(4, **tiers), EmbeddingBagCollection({"a": 2, "b": 2}, **tiers)
        model = torch.nn.ModuleList(layers)
        return model, torch.optim.AdamW(model.parameters(), 0.1)

    def trained(model, optimizer):
        for keys in torch.randint(80, (8, 16, 2), generator=torch.Generator().manual_seed(0)):
            optimizer.zero_grad()
            (model[0](keys[:, 0]) * model[1](keys) - 1).square().sum().backward()
            optimizer.step()
        return [contents(table) for table in (model[0].table, *model[1].tables.values())]

    spilled, plain, resumed, loaded = (new(**t) for t in _tiers(spill))
    assert trained(*spilled) == trained(*plain)
    save(tmp_path, *spilled)
    load(tmp_path, *resumed)
    loaded[0].load_state_dict(plain[0].state_dict())
    loaded[1].load_state_dict(copy.deepcopy(plain[1].state_dict()))
    expected = trained(*plain)
    assert trained(*resumed) == expected
    assert trained(*loaded) == expected
    assert resumed[0][0].table.cache_rows == loaded[0][1].tables["a"].cache_rows == 6
    assert resumed[0].to("meta")[0].table.device == "cpu"


def _tiers(spill):
    tiers = {"cache_rows": 6, "spill": spill}
    return tiers, {}, tiers, tiers


def test_each_shard_spills(new_sharded, spill, tmp_path):
    settings, tiers = {"optimizer": st.optim.Adam(0.01), "seed": 0}, {"cache_rows": 10}
    twin = train(st.EmbeddingTable(4, **settings), 20)
    with new_sharded(4, shards=2, spill=spill, **tiers, **settings) as table:
        assert everything(train(table, 20)) == everything(twin)
        table.lookup(twin.keys()[:4])
        assert table.stats()["spill_bytes"] > 0 and table.stats()["cached"] < len(twin) / 2
        table.save(tmp_path)
    assert not os.listdir(spill)
    with new_sharded.load(tmp_path, shards=3, spill=spill, **tiers) as table:
        assert everything(train(table, 5, 1)) == everything(train(twin, 5, 1))
        assert table.cache_rows == 10 and os.listdir(spill)


def test_a_shard_is_read_while_it_saves(spill, tmp_path, monkeypatch):
    twin = train(twins(spill)[1], 20)
    shard = ShardRows(twin._backend.snapshot(), {"cache_rows": 20, "spill": spill}, Routing(1), 0)
    shard.backend.restore(twin._backend.snapshot())

    def write(self, rows, real=Writer.write):
        with ThreadPoolExecutor() as pool:
            pool.submit(shard.read, twin.keys()[len(rows) % 50 :][:15], "init", False).result()
        real(self, rows)

    monkeypatch.setattr(Writer, "write", write)
    with Saving(Folder.at(tmp_path), Lineage()) as saving:
        settings = to_settings(twin._backend.config, twin._backend.counters)
        saving.commit(settings, None, [shard.save(saving.order)], False)
    assert everything(st.load(tmp_path)) == everything(twin)


@pytest.mark.slow
@pytest.mark.measures_memory
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's peak memory")
def test_nothing_needs_the_whole_table_in_memory(spill, tmp_path):
    code = f"""
        import re
        import numpy as np, torch
        import sparsetable as st, sparsetable.torch

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

        def train(keys):
            for batch in np.array_split(keys, len(keys) // 500):
                table.update(batch, table.lookup(batch) - 1)

        folder, tiers = {str(tmp_path)!r}, dict(cache_rows=1000, spill={str(spill)!r})
        keys, before = np.arange(200_000), peak()
        table = st.EmbeddingTable(1024, optimizer=st.optim.SGD(0.5), **tiers)  # 780 MiB
        train(keys)
        table.save(folder + "/a")
        replica = st.load(folder + "/a", **tiers)
        train(keys[::3])
        table.save(folder + "/a", incremental=True)
        assert st.io.info(folder + "/a")["deltas"] == 1 and replica.refresh()
        st.io.compact(folder + "/a")
        layer = st.torch.Embedding(table=st.load(folder + "/a", **tiers))
        st.torch.save(folder + "/b", layer)
        st.torch.load(folder + "/b", layer)
        for own, rows in replica.iter_batches(1000):
            assert np.array_equal(rows, layer.table[own])
            assert np.allclose(rows.mean(1), np.where(own % 3, 0.5, 0.75), atol=0.01)
        print(peak() - before)
        import shutil; shutil.rmtree(folder)
    """
    assert int(run_python(code)) < 250
