import numpy as np
import pytest

import sparsetable as st
from tests.distributed.common import ADAM, COUNTING, KEYS, count, intercept, keys_of, on_shard
from tests.helpers import contents, train

SETTINGS = {**ADAM, "admit_after": 2, "dtype": "bfloat16", "padding_key": 0}


@pytest.mark.parametrize("writers", [None, 1, 2])
@pytest.mark.parametrize("readers", [None, 1, 2, 3])
def test_any_shards_or_a_local_table_go_on_from_any_save(new_sharded, tmp_path, writers, readers):
    def halfway(table):
        train(table, 3)
        table.save(tmp_path / type(table).__name__, overwrite=True)
        table.erase(np.sort(table.keys())[:3])
        table.optimizer.lr = 0.2
        train(table, [3], batch=8).optimizer.lr = 0.3
        table.save(tmp_path / type(table).__name__, incremental=True, metadata={"offset": 4})
        return table

    expected = train(halfway(st.EmbeddingTable(6, **SETTINGS)), range(4, 8))
    if writers:
        halfway(new_sharded(6, shards=writers, **SETTINGS)).close()
    path = tmp_path / ("ShardedTable" if writers else "EmbeddingTable")
    info = st.io.verify(path)
    assert (info["shards"], info["deltas"]) == (writers or 1, 1)
    table = new_sharded.load(path, shards=readers) if readers else st.load(path)
    assert table.metadata == {"offset": 4}
    assert contents(train(table, range(4, 8))) == contents(expected)
    table.save(path, incremental=True)
    assert st.io.info(path)["deltas"] == 2
    assert contents(new_sharded.load(path, shards=2)) == contents(expected)


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_bounded_table_resumes_to_the_same_bits(new_sharded, tmp_path, evict):
    table = train(new_sharded(2, shards=3, max_rows=20, evict=evict, **ADAM), 7)
    table.save(tmp_path)
    loaded = new_sharded.load(tmp_path)
    assert (loaded.shards, loaded.max_rows, loaded.evict) == (3, 20, evict)
    assert contents(train(loaded, range(7, 20))) == contents(train(table, range(7, 20)))
    assert loaded.stats()["evicted"] == table.stats()["evicted"] > 0


def test_loading_a_full_table_on_other_shards_evicts_nothing(new_sharded, tmp_path):
    local = train(st.EmbeddingTable(2, max_rows=20, **ADAM), 5)
    local.save(tmp_path)
    assert contents(new_sharded.load(tmp_path, shards=3)) == contents(local)


def test_nobody_connects_to_a_table_that_is_still_loading(new_sharded, tmp_path, monkeypatch):
    train(st.EmbeddingTable(2, **ADAM), 1).save(tmp_path)

    def meddle(method, shard, send):
        with pytest.raises(ValueError, match="no table named"):
            new_sharded.connect("loading")
        return send()

    with monkeypatch.context() as patch:
        intercept(patch, meddle)
        table = new_sharded.load(tmp_path, name="loading")
    assert len(new_sharded.connect("loading")) == len(table) > 0


def test_restore_takes_every_handle_back(new_sharded, tmp_path):
    table = new_sharded((), **COUNTING)
    other = new_sharded.connect(table.name)
    count(other)
    other.save(tmp_path, metadata=1)
    count(other, np.arange(100))
    table.restore(tmp_path)
    count(other)
    assert (set(table.values()), len(table), table.step, table.metadata) == ({2}, len(KEYS), 2, 1)
    table.save(tmp_path, incremental=True)  # the folder is the table's, not one handle's
    assert new_sharded.connect(table.name).metadata == 1


def test_a_new_table_does_not_replace_an_old_checkpoint(new_sharded, tmp_path):
    table = train(new_sharded(2, **ADAM), 1)
    table.save(tmp_path)
    with pytest.raises(st.CheckpointError, match="overwrite=True"):
        new_sharded(2).save(tmp_path)
    table.copy().save(tmp_path)
    assert contents(st.load(tmp_path)) == contents(table)


def test_a_checkpoint_that_will_not_do_leaves_the_table_as_it_was(new_sharded, tmp_path):
    table = new_sharded(2, height_sections=[10, 10], **ADAM)
    count(table, np.arange(20))
    table.save(tmp_path / "damaged")
    victim = next(tmp_path.glob("damaged/*-1-rows-values.npy"))
    victim.write_bytes(victim.read_bytes()[:-1] + b"?")
    st.EmbeddingTable(3).save(tmp_path / "wider")
    st.SparseTable(2).save(tmp_path / "plain")
    train(st.EmbeddingTable(2, **ADAM), 1).save(tmp_path / "outside")
    count(table, [1, 11])
    before = contents(table)
    for name, error, message in [
        ("damaged", st.CheckpointError, victim.name),
        ("nothing", st.CheckpointError, "missing"),
        ("wider", ValueError, "3 of float32"),
        ("plain", st.CheckpointError, "SparseTable"),
        ("outside", IndexError, "height_sections"),
    ]:
        with pytest.raises(error, match=message):
            table.restore(tmp_path / name)
    assert contents(table) == before
    with pytest.raises(st.CheckpointError, match=victim.name):
        new_sharded.load(tmp_path / "damaged", name="free")
    assert new_sharded(2, name="free").name == "free"
    with pytest.raises(TypeError, match="optimizer comes from the checkpoint"):
        new_sharded.load(tmp_path / "wider", optimizer=st.optim.SGD())


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_path_that_a_shard_does_not_share_is_refused(new_sharded, tmp_path, has_folder):
    table, path, elsewhere = train(new_sharded(2, **ADAM), 1), tmp_path / "a", tmp_path / "b"
    table.save(path)
    before, files = contents(table), set(path.iterdir())
    if has_folder:
        elsewhere.mkdir()

    def move(shard):
        from dataclasses import replace

        save = shard.rows.save
        shard.rows.save = lambda order: save(replace(order, folder=type(order.folder)(elsewhere)))

    on_shard(train(table, 2), 1, move)
    with pytest.raises(st.CheckpointError, match="all the machines share"):
        table.save(path)
    assert (contents(st.load(path)), set(path.iterdir())) == (before, files)


def test_a_save_for_serving_is_refreshed(new_sharded, tmp_path):
    trainer = train(new_sharded(2, **ADAM), 1)
    trainer.save(tmp_path, state=False)
    server = new_sharded.load(tmp_path, shards=3)
    assert (server.optimizer, server.refresh()) == (None, False)
    train(trainer, [1]).save(tmp_path, state=False, incremental=True)
    assert server.refresh()
    assert np.array_equal(server[trainer.keys()], trainer.values())
    server[1] = 0
    for table, message in (server, "changed since"), (trainer, "loaded or restored"):
        with pytest.raises(st.CheckpointError, match=message):
            table.refresh()


def test_a_pickle_that_holds_a_key_twice_is_refused(new_sharded):
    state = train(new_sharded(2, **ADAM), 1).__getstate__()
    keys = state["stores"]["rows"]["keys"]
    keys[0] = keys[1]
    with pytest.raises(ValueError, match="a key twice"):
        object.__new__(new_sharded).__setstate__(state)


@pytest.mark.parametrize("way", ["copy", "load"])
def test_each_shard_of_a_twin_halves_its_counts_when_the_originals_does(new_sharded, tmp_path, way):
    table = new_sharded((), **COUNTING, max_rows=20, evict="lfu")
    hot = np.repeat(keys_of(table, 0)[:3], 30)  # 90 of the 100 writes after which it halves them
    count(table, hot)
    table.save(tmp_path)
    twin = table.copy() if way == "copy" else new_sharded.load(tmp_path)
    for each in table, twin:
        count(each, hot[:10])
        assert each.usage(hot[::30])[1].tolist() == [20, 15, 15]


def test_a_handle_keeps_its_missing_through_a_refresh(new_sharded, tmp_path):
    trainer = st.EmbeddingTable(2, missing="zeros")
    trainer.save(tmp_path)
    server = new_sharded.load(tmp_path)
    trainer.missing = "error"
    trainer.save(tmp_path)
    assert (server.refresh(), server.missing) == (True, "zeros")
