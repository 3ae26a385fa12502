"""Mapped tables, refresh, and saves beside other threads."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import sparsetable as st
from sparsetable._checkpoint import reading
from sparsetable._store.cpu.store import CpuStore
from tests.checkpoints.common import chain, everything, manifest_of, rewrite, trained
from tests.helpers import contents, train

ONES = np.ones((1, 4), np.float32)
WRITES = {
    "set": lambda t, key: t.set(key, 1),
    "set a new key": lambda t, key: t.set(12345, 1),
    "add": lambda t, key: t.add(key, 1),
    "erase": lambda t, key: t.erase(key),
    "del": lambda t, key: t.__delitem__(key),
    "clear": lambda t, key: t.clear(),
    "update": lambda t, key: t.update([key], ONES),
    "update a new key": lambda t, key: t.update([12345], ONES),
    "update_pooled": lambda t, key: t.update_pooled([[key]], ONES),
    "insert": lambda t, key: t.insert(12345),
    "touch": lambda t, key: t.touch(key),
    "expire": lambda t, key: t.expire(0),
    "optimizer": lambda t, key: setattr(t, "optimizer", st.optim.AdamW()),
    "max_rows": lambda t, key: setattr(t, "max_rows", 2),
    "admit_after": lambda t, key: setattr(t, "admit_after", 1),
}
RESIZES = {"reserve": lambda t, key: t.reserve(1000), "shrink": lambda t, key: t.shrink()}


@pytest.mark.parametrize("write", [*WRITES, *RESIZES])
def test_a_mapped_table_refuses_every_write(tmp_path, write):
    table = trained(admit_after=2)
    table.save(tmp_path)
    mapped = st.load(tmp_path, mmap=True)
    with pytest.raises(ValueError, match="read-only"):
        (WRITES | RESIZES)[write](mapped, table.keys()[0])
    assert everything(mapped) == everything(table)


def test_a_mapped_table_is_copied_pickled_and_saved_like_any_other(tmp_path):
    table = trained(admit_after=2)
    table.save(tmp_path / "a")
    mapped = st.load(tmp_path / "a", mmap=True)
    for incremental in False, True:
        mapped.save(tmp_path / "b", incremental=incremental)
    train(table, [3])
    for other in mapped.copy(), pickle.loads(pickle.dumps(mapped)), st.load(tmp_path / "b"):
        assert everything(train(other, [3])) == everything(table)


def test_a_later_save_does_not_disturb_a_mapped_table(tmp_path):
    table = trained()
    table.save(tmp_path)
    mapped, old = st.load(tmp_path, mmap=True), everything(table)
    train(table, [3]).save(tmp_path)
    assert everything(mapped) == old


def test_an_index_that_is_growing_can_be_mapped(tmp_path):
    table, growing = st.SparseTable(1, dtype="int64"), 0
    for stop in range(500, 30_000, 500):
        keys = np.arange(stop)
        table.set(keys[-500:], keys[-500:, None])
        table.save(tmp_path)
        growing += table._backend.store.live_index().settings["cursor"] > 0
        np.testing.assert_array_equal(st.load(tmp_path, mmap=True)[keys].ravel(), keys)
    assert growing


def test_spare_capacity_is_not_saved(tmp_path):
    table = st.SparseTable(1, capacity=1_000_000)
    table.set([1, 2], 3)
    table.save(tmp_path)
    assert st.io.info(tmp_path)["bytes"] < 10_000
    assert contents(st.load(tmp_path, mmap=True)) == contents(table)


@pytest.mark.parametrize("obstacle", ["deltas", "another index"])
def test_what_cannot_be_mapped_says_how_to_get_there(tmp_path, obstacle):
    table = chain(tmp_path)
    if obstacle == "another index":
        table.save(tmp_path)
        document = manifest_of(tmp_path)
        document["saves"][0]["parts"][0]["stores"]["rows"]["index_settings"] = {"version": 99}
        rewrite(tmp_path, document)
    with pytest.raises(st.CheckpointError, match="sparsetable compact"):
        st.load(tmp_path, mmap=True)
    st.io.compact(tmp_path)
    assert everything(st.load(tmp_path, mmap=True)) == everything(table)


# ---- Refresh


@pytest.mark.parametrize("mmap", [False, True])
def test_refresh_follows_saves_compaction_and_replacement(tmp_path, mmap):
    table = trained(30, admit_after=2)
    table.save(tmp_path)
    replica = st.load(tmp_path, mmap=mmap)
    assert not replica.refresh()
    other = trained(optimizer=st.optim.FTRL(), init=st.init.Constant(2), padding_key=9, evict="lfu")
    for step, (source, incremental) in enumerate([(table, True), (table, False), (other, True)]):
        source.optimizer.lr /= 2
        source.erase(source.keys()[0])
        train(source, [30 + step])
        source.save(tmp_path, incremental=incremental, metadata=step, overwrite=True)
        st.io.compact(tmp_path)
        assert replica.refresh()
        assert (everything(replica), replica.metadata) == (everything(source), step)
        np.testing.assert_array_equal(replica[[9, 12345]], source[[9, 12345]])
    if mmap:
        with pytest.raises(ValueError, match="read-only"):
            replica.set(1, 1)
    else:
        train(replica, [40]).save(tmp_path, incremental=True)
        assert st.io.info(tmp_path)["deltas"] == 1
        assert everything(st.load(tmp_path)) == everything(train(other, [40]))


def test_after_compaction_trainers_and_replicas_carry_on_with_deltas(tmp_path):
    table = chain(tmp_path)
    replica = st.load(tmp_path)
    st.io.compact(tmp_path)
    assert not replica.refresh()
    base = list(tmp_path.glob("*.npy"))
    train(table, [4]).save(tmp_path, incremental=True)
    for path in base:
        path.unlink()  # so that only the delta can be read
    assert replica.refresh()
    assert everything(replica) == everything(table)


def test_an_evicted_key_leaves_a_serving_replica(tmp_path):
    table = st.EmbeddingTable(4, max_rows=3)
    table.insert([1, 2, 3])
    table.save(tmp_path, state=False)
    replica = st.load(tmp_path)
    table.insert([2, 3, 4])
    table.save(tmp_path, state=False, incremental=True)
    replica.refresh()
    assert (st.io.info(tmp_path)["deltas"], sorted(replica)) == (1, [2, 3, 4])


def test_refresh_follows_a_link_and_outlives_a_change_of_directory(tmp_path, monkeypatch):
    old, new = trained(1), trained(2)
    old.save(tmp_path / "old"), new.save(tmp_path / "new")
    (tmp_path / "current").symlink_to("old")
    monkeypatch.chdir(tmp_path)
    replica = st.load("current")
    monkeypatch.chdir(tmp_path / "old")
    (tmp_path / "current").unlink()
    (tmp_path / "current").symlink_to("new")
    replica.refresh()
    assert everything(replica) == everything(new)


def test_refresh_keeps_the_readers_choice_for_missing_keys(tmp_path):
    table = chain(tmp_path)
    chooser, follower = st.load(tmp_path), st.load(tmp_path)
    chooser.missing = "error"
    for table.missing in "init", "zeros":
        table.save(tmp_path, incremental=True)
        chooser.refresh(), follower.refresh()
        assert (chooser.missing, follower.missing) == ("error", table.missing)


@pytest.mark.parametrize("write", WRITES)
def test_refresh_never_discards_a_change(tmp_path, write):
    table = chain(tmp_path)
    replica = st.load(tmp_path)
    WRITES[write](replica, table.keys()[0])
    changed = everything(replica)
    train(table, [4]).save(tmp_path, incremental=True)
    with pytest.raises(st.CheckpointError, match="changed since"):
        replica.refresh()
    assert everything(replica) == changed


def test_a_table_whose_changes_were_saved_can_refresh_again(tmp_path):
    chain(tmp_path)
    first = train(st.load(tmp_path), [4])
    first.save(tmp_path, incremental=True)
    second = train(st.load(tmp_path), [5])
    second.save(tmp_path, incremental=True)
    assert first.refresh()
    assert everything(first) == everything(second)


def test_only_a_loaded_table_refreshes():
    with pytest.raises(st.CheckpointError, match=r"sparsetable\.load"):
        trained().refresh()


@pytest.mark.parametrize("fault", ["delta", "full", "width", "mapped delta", "memory"])
def test_a_refresh_that_fails_changes_nothing_and_can_be_repeated(tmp_path, monkeypatch, fault):
    table = trained(admit_after=2)
    table.save(tmp_path)
    replica, old = st.load(tmp_path, mmap=fault == "mapped delta"), everything(table)
    before = set(tmp_path.iterdir())
    table.erase(table.keys()[:3])
    train(table, [3]).save(tmp_path, incremental=fault != "full")
    if fault in ("delta", "full"):
        (path,) = set(tmp_path.glob("*waiting-usage.npy")) - before
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    elif fault == "width":
        st.EmbeddingTable(5).save(tmp_path, overwrite=True)
    elif fault == "memory":
        restore, calls = CpuStore.plan_put, []

        def failing(store, chunk):
            calls.append(1)
            if len(calls) == 4:
                raise MemoryError
            return restore(store, chunk)

        monkeypatch.setattr(CpuStore, "plan_put", failing)
    with pytest.raises(MemoryError if fault == "memory" else st.CheckpointError):
        replica.refresh()
    assert everything(replica) == old
    table.save(tmp_path, overwrite=True, incremental=fault == "memory")
    assert replica.refresh()
    assert everything(replica) == everything(table)


def test_a_load_starts_again_if_a_save_removes_its_files(tmp_path, monkeypatch):
    table, read_manifest = chain(tmp_path), reading.read_manifest

    def overtaken(folder):
        manifest = read_manifest(folder)
        if table.step < 7:
            train(table, [table.step]).save(tmp_path)
        return manifest

    monkeypatch.setattr(reading, "read_manifest", overtaken)
    assert everything(st.load(tmp_path)) == everything(table)


# ---- Threads


@contextmanager
def repeating(work):
    """Another thread calls `work` for as long as the block lasts."""
    stop = threading.Event()

    def loop():
        while not stop.is_set():
            work()

    with ThreadPoolExecutor() as pool:
        future = pool.submit(loop)
        try:
            yield
        finally:
            stop.set()
        future.result()


@pytest.mark.parametrize("mmap", [False, True])
def test_reader_threads_see_one_state_or_the_other_during_refresh(tmp_path, mmap):
    table, keys, seen = st.SparseTable(16, dtype="int32"), np.arange(40_000), set()
    table.set(keys[::2], 1)
    table.save(tmp_path)
    replica = st.load(tmp_path, mmap=mmap)

    def read():
        rows = replica.get(keys)[:, 0].reshape(-1, 2)
        assert (rows == rows[0]).all()
        assert rows[0].min() == 0 < rows[0].max()
        seen.add(rows[0].max())

    with repeating(read):
        for turn in range(1, 20):
            table.erase(keys[1 - turn % 2 :: 2])
            table.set(keys[turn % 2 :: 2], turn + 1)
            table.save(tmp_path, incremental=not mmap)
            replica.refresh()
    assert len(seen) > 1


def test_a_save_during_training_holds_one_moment(tmp_path):
    table, loads = trained(seed=1, max_rows=100), []
    with repeating(lambda: train(table, [table.step])):
        while len({loaded.step for loaded in loads}) < 8:
            table.save(tmp_path, incremental=True)
            loads.append(st.load(tmp_path))
    twin = trained(seed=1, max_rows=100)
    for loaded in loads:
        assert everything(loaded) == everything(train(twin, range(twin.step, loaded.step)))


def test_readers_go_on_during_a_save(tmp_path, monkeypatch):
    table, write, rows = trained(), os.write, []
    with ThreadPoolExecutor() as pool:

        def write_after_a_lookup(*arguments):
            rows.append(pool.submit(table.lookup, 1).result(timeout=60))
            return write(*arguments)

        monkeypatch.setattr(os, "write", write_after_a_lookup)
        table.save(tmp_path)
    assert len(rows) > 1


def test_savers_take_turns_at_a_folder(tmp_path):
    tables = [trained(steps) for steps in (1, 2, 3, 4)]

    def save(table):
        for _ in range(8):
            table.save(tmp_path, incremental=True, overwrite=True)
            loaded = st.load(tmp_path)
            assert everything(loaded) == everything(tables[loaded.step - 1])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, tables))
