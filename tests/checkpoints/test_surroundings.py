"""Checkpoints in the processes, paths and file systems that users really have."""

import errno
import fcntl
import io
import multiprocessing
import os
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import sparsetable as st
from sparsetable import cli
from tests.checkpoints.common import everything, listed, names, trained
from tests.helpers import run_python, train


def large(folder):
    table = st.EmbeddingTable(16, seed=0)
    table.insert(np.arange(1, 20_000))
    table.save(folder)
    return table


@pytest.mark.parametrize("column", ["keys", "values", "usage"])
@pytest.mark.parametrize("use", ["copy", "save", "pickle"])
def test_a_mapped_tables_damage_is_not_passed_on(tmp_path, column, use):
    large(tmp_path / "a")
    with open(next((tmp_path / "a").glob(f"*rows-{column}.npy")), "r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    mapped = st.load(tmp_path / "a", mmap=True)
    uses = {"copy": mapped.copy, "save": lambda: mapped.save(tmp_path / "b")}
    for _ in range(2):
        with pytest.raises(st.CheckpointError, match=f"{column}.npy is damaged"):
            uses.get(use, lambda: pickle.dumps(mapped))()
    assert not list(tmp_path.glob("b/*"))


def test_a_mapped_tables_damaged_index_is_not_saved(tmp_path):
    large(tmp_path / "a")
    with open(next((tmp_path / "a").glob("*index.npy")), "r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    with pytest.raises(st.CheckpointError, match=r"index\.npy is damaged"):
        st.load(tmp_path / "a", mmap=True).save(tmp_path / "b")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("saved_before", [False, True])
def test_a_forked_childs_checkpoint_is_not_its_parents(tmp_path, saved_before):
    table = trained(0)
    table.save(tmp_path / ("a" if saved_before else "elsewhere"))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: train(table, 5).save(tmp_path / "a")
    )
    child.start()
    child.join()
    with pytest.raises(st.CheckpointError, match="neither wrote nor came from"):
        table.save(tmp_path / "a")
    assert st.load(tmp_path / "a").step == 5


@pytest.mark.parametrize("change", ["optimizer", "erasures", "clear", "other folders"])
def test_a_copy_may_replace_its_originals_checkpoint_whatever_happened_since(tmp_path, change):
    table = trained()
    table.save(tmp_path / "a")
    if change == "optimizer":
        table.optimizer = st.optim.SGD()
    elif change == "erasures":
        table.max_rows = 10
        table.insert(np.arange(10_000))
    elif change == "clear":
        table.clear()
    else:
        for number in range(9):
            table.save(tmp_path / str(number))
    table.copy().save(tmp_path / "a")
    assert everything(st.load(tmp_path / "a")) == everything(table)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    table = trained()
    table.save("~/m")
    assert cli.main(["convert", "~/m", "~/rows"]) == 0
    assert names(tmp_path) == ["m", "rows"]
    assert everything(st.load("~/m")) == everything(table)


@pytest.mark.parametrize("kind", ["tee", "closed", "none"])
def test_stderr_need_not_be_an_open_file(tmp_path, monkeypatch, kind):
    (closed := io.StringIO()).close()
    streams = {"tee": type("Tee", (), {"write": len, "flush": int})(), "closed": closed}
    monkeypatch.setattr("sys.stderr", streams.get(kind))
    table = large(tmp_path)
    assert len(st.load(tmp_path)) == len(table)


@pytest.mark.parametrize(
    "when", ["atexit.register(work)", "threading.Timer(0.3, work).start()"], ids=["exit", "thread"]
)
def test_checkpoints_work_after_the_main_thread_has_returned(tmp_path, when):
    code = f"""
        import atexit, threading, numpy as np, sparsetable as st
        st.set_num_threads(2)
        table, folder = st.EmbeddingTable(64), {str(tmp_path)!r}
        table.insert(np.arange(50_000))

        def work():
            table.save(folder)
            replica = st.load(folder)
            table.insert(-1)
            table.save(folder)
            st.io.compact(folder)
            print(replica.refresh(), len(replica))

        {when}
    """
    assert run_python(code) == "True 50001\n"


@pytest.fixture
def bare_file_system(monkeypatch):
    """It has no locks, and cannot sync a folder."""

    def refuse(number):
        raise OSError(number, os.strerror(number))

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            refuse(errno.EINVAL)

    monkeypatch.setattr(fcntl, "flock", lambda *_: refuse(errno.ENOSYS))
    monkeypatch.setattr(os, "fsync", fsync)


def test_a_bare_file_system_takes_saves_from_several_threads(tmp_path, bare_file_system):
    table = trained()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: train(table, [n]).save(tmp_path / "a" / "b"), range(20)))
    assert names(tmp_path / "a" / "b") == listed(tmp_path / "a" / "b")
    assert st.load(tmp_path / "a" / "b").step == 23


def test_without_locks_a_save_whose_files_another_removed_is_not_committed(
    tmp_path, monkeypatch, bare_file_system
):
    table = trained()
    table.save(tmp_path)
    old, kept = everything(table), set(names(tmp_path))

    def sweep(descriptor):
        for path in tmp_path.glob("*keys.npy"):
            if path.name not in kept:
                path.unlink()

    monkeypatch.setattr(os, "fsync", sweep)
    with pytest.raises(st.CheckpointError, match="one process at a time"):
        train(table, 1).save(tmp_path)
    assert everything(st.load(tmp_path)) == old


def describe(table):
    with open("/proc/self/maps") as maps:
        return "values.npy" in maps.read(), table.missing, table[[1, 0]], table.refresh()


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_a_spawned_worker_maps_the_same_files(tmp_path):
    table, mapped = large(tmp_path), st.load(tmp_path, mmap=True)
    mapped.missing = "zeros"
    assert len(ForkingPickler.dumps(mapped)) < 10_000 < len(pickle.dumps(mapped)) / 100
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        is_mapped, missing, rows, was_behind = pool.apply(describe, [mapped])
    assert (is_mapped, missing, was_behind) == (True, "zeros", False)
    assert np.array_equal(rows, mapped[[1, 0]])
    expected = everything(mapped)
    table.save(tmp_path)  # which removes the mapped files
    assert everything(pickle.loads(ForkingPickler.dumps(mapped))) == expected
    assert everything(pickle.loads(ForkingPickler.dumps(table))) == everything(table)


def test_a_mapped_table_whose_files_go_on_its_way_says_so_and_can_be_sent_again(tmp_path):
    (table := trained()).save(tmp_path)
    sent = ForkingPickler.dumps(mapped := st.load(tmp_path, mmap=True))
    train(table, 1).save(tmp_path)
    with pytest.raises(st.CheckpointError, match=r"removed on the way.*Send it again"):
        pickle.loads(sent)
    assert everything(pickle.loads(ForkingPickler.dumps(mapped))) == everything(mapped)


def test_a_mapped_table_keeps_no_file_open(tmp_path):
    trained(admit_after=2).save(tmp_path)
    code = f"""
        import resource, sparsetable as st
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        tables = [st.load({str(tmp_path)!r}, mmap=True) for _ in range(250)]
        print(all(table.has_key(table.keys()).all() for table in tables))
    """
    assert run_python(code) == "True\n"
