"""A collection is one checkpoint, with one commit."""

import copy
import json
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsetable as st
from sparsetable import cli
from tests.checkpoints.common import everything
from tests.checkpoints.test_faults import at_call, intercept, throw
from tests.collections.common import FEATURES, draw, new_collection, new_tables, train
from tests.collections.test_training import KEYS, ONES, counters
from tests.test_concurrency import in_background


def whole(tables):
    return {n: (everything(t), t.metadata) for n, t in tables.items()}, list(
        tables.features.items()
    )


def trained():
    tables = new_tables(optimizer=st.optim.Adam(0.01))
    tables["city"].admit_after, tables["word"].max_rows, tables["tag"].metadata = 2, 20, "own"
    return train(st.TableCollection(tables, FEATURES), 5)


@pytest.mark.parametrize("incremental", [False, True])
def test_training_resumes_with_the_same_bits(tmp_path, incremental):
    tables = trained()
    tables.save(tmp_path)
    for step in 5, 6:
        loaded = st.load(tmp_path)
        for each in tables, loaded:
            train(each, [step], samples=2)["item"].erase(step)
        loaded.save(tmp_path, incremental=incremental, metadata={"step": step})
    loaded = st.load(tmp_path)
    assert whole(loaded) == whole(tables)
    info = st.io.verify(tmp_path)
    assert (loaded.metadata, info["deltas"]) == ({"step": 6}, 2 * incremental)
    assert info["rows"] == sum(map(len, tables.values()))


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda tables: pickle.loads(pickle.dumps(tables))]
)
def test_a_copy_is_independent(twin):
    tables = trained()
    tables.metadata, before = [1], whole(tables)
    other = twin(tables)
    assert (whole(other), other.metadata) == (before, [1])
    train(other, 1)
    assert whole(tables) == before


def test_a_save_that_fails_anywhere_leaves_all_tables_old_or_all_new(tmp_path, monkeypatch):
    tables = trained()
    for number in range(0, 10**6, 3):
        tables.save(tmp_path)
        old, new = whole(tables), whole(train(tables, [number], samples=2))
        with monkeypatch.context() as patch:
            intercept(patch, at_call(number, lambda: throw(OSError("disk full"))))
            try:
                tables.save(tmp_path, incremental=True)
                break
            except OSError:
                pass
        assert whole(st.load(tmp_path)) in (old, new)
    assert number > 20


@pytest.mark.parametrize("incremental", [False, True])
def test_a_replica_refreshes_all_tables_or_none(tmp_path, incremental):
    tables = trained()
    tables.save(tmp_path, state=False)
    replica, batch = st.load(tmp_path), draw(9)
    replica["tag"].missing = tables["tag"].missing = "zeros"
    old, before = replica.pool(batch), set(tmp_path.iterdir())
    train(tables, [7], samples=3).save(tmp_path, state=False, incremental=incremental, metadata=7)
    (last,) = set(tmp_path.glob("*-3-rows-values.npy")) - before
    last.write_bytes((data := last.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(st.CheckpointError, match="checksum"):
        replica.refresh()
    assert_array_equal(replica.pool(batch), old)
    last.write_bytes(data)
    assert (replica.refresh(), replica.refresh(), replica.metadata) == (True, False, 7)
    assert_array_equal(replica.pool(batch), tables.pool(batch))
    replica["city"].insert(1234)
    with pytest.raises(st.CheckpointError, match=r"table 'city'.*was changed"):
        replica.refresh()


def test_a_reader_never_sees_tables_of_two_saves(tmp_path):
    tables = counters()
    tables.save(tmp_path)
    replica = st.load(tmp_path)

    def read():
        assert np.ptp(replica.pool(KEYS)) == 0

    with in_background(read):
        for _ in range(12):
            tables.update_pooled(KEYS, -ONES)
            tables.save(tmp_path, incremental=True)
            assert replica.refresh()
    assert (replica.pool(KEYS) == 12).all()


def test_it_is_mapped_once_compacted_and_workers_share_it(tmp_path):
    tables = trained()
    tables["item"].insert(np.arange(100, 10_000))
    tables.save(tmp_path)
    mapped = st.load(tmp_path, mmap=True)
    train(tables, [7], samples=2).save(tmp_path, incremental=True)
    with pytest.raises(st.CheckpointError, match="compact"):
        mapped.refresh()
    st.io.compact(tmp_path)
    assert mapped.refresh()
    sent = ForkingPickler.dumps(mapped)
    assert len(sent) < 50_000
    for each in mapped, pickle.loads(sent):
        assert_array_equal(each.pool(draw(1)), tables.pool(draw(1)))
    with pytest.raises(ValueError, match=r"table 'item'.*read-only"):
        train(mapped, 1)
    train(tables, [8], samples=2).save(tmp_path, incremental=True)
    assert st.io.info(tmp_path)["deltas"] == 1


def test_it_replaces_only_its_own_checkpoint(tmp_path):
    trained().save(tmp_path)
    loaded = st.load(tmp_path)
    for other in new_collection(), loaded["item"]:
        with pytest.raises(st.CheckpointError, match="neither wrote nor came from"):
            other.save(tmp_path)
    with pytest.raises(st.CheckpointError, match=r"from sparsetable\.load"):
        new_collection().refresh()
    loaded.copy().save(tmp_path)
    st.TableCollection(new_tables()).save(tmp_path, overwrite=True)
    with pytest.raises(st.CheckpointError, match="other tables or features"):
        loaded.refresh()


def test_a_sharded_member_is_saved_with_the_rest(new_sharded, tmp_path):
    tables = new_tables() | {"item": new_sharded(16, optimizer=st.optim.Adam())}
    train(tables := st.TableCollection(tables, FEATURES), 2).save(tmp_path)
    train(tables, [2]).save(tmp_path, incremental=True)
    assert whole(st.load(tmp_path)) == whole(tables)


def test_the_command_knows_collections(tmp_path, capsys):
    (tables := trained()).save(folder := str(tmp_path / "model"))
    assert not any(cli.main([verb, folder]) for verb in ("verify", "compact", "info"))
    assert f"city: {len(tables['city'])} rows" in capsys.readouterr().out
    cli.main(["info", folder, "--json"])
    assert json.loads(capsys.readouterr().out)["features"]["tags"] == {
        "table": "tag",
        "mode": "max",
    }
    file = os.fspath(tmp_path / "rows")
    assert cli.main(["convert", folder, file]) == 1
    assert "name one with --table" in capsys.readouterr().err
    assert cli.main(["convert", folder, file, "--table", "tag"]) == 0
    assert_array_equal(st.io.read_paddle(file).value, tables["tag"].values())
