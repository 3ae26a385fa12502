"""However a save ends, the folder opens as the old state or the new one."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import sparsetable as st
from sparsetable._store.base import PackingError
from sparsetable._store.cpu.store import CpuStore
from tests.checkpoints.common import chain, everything, listed, names, trained
from tests.helpers import ROOT, run_python, train

CALLS = ("write", "fsync", "replace", "unlink")


def intercept(patch, before=None, after=None):
    """Run functions of (name, arguments) around every call that changes the disk."""

    def wrap(name, real):
        def call(*arguments):
            before and before(name, arguments)
            result = real(*arguments)
            after and after(name, arguments)
            return result

        return call

    for name in CALLS:
        patch.setattr(os, name, wrap(name, getattr(os, name)))


def at_call(number, action):
    calls = itertools.count()
    return lambda *_: next(calls) == number and action()


def throw(error):
    raise error


def pending(folder):
    """A table with changes that its folder lacks, and the folder's state."""
    table = chain(folder, seed=0)
    old = everything(table)
    table.erase(table.keys()[0])
    return train(table, [4]), old


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(
    ("when", "error"), [("before", OSError(errno.ENOSPC, "full")), ("after", KeyboardInterrupt())]
)
def test_a_fault_at_any_call_leaves_a_whole_state(tmp_path, incremental, when, error):
    outcomes = set()
    for number in itertools.count():
        folder, fired = tmp_path / str(number), []
        table, old = pending(folder)
        new, before, raised = everything(table), names(folder), False
        with pytest.MonkeyPatch.context() as patch:
            fault = at_call(number, lambda fired=fired: fired.append(1) or throw(error))
            intercept(patch, **{when: fault})
            try:
                table.save(folder, incremental=incremental)
            except type(error):
                raised = True
        state = everything(st.load(folder))
        assert everything(table) == new
        assert state == new or (raised and state == old and names(folder) == before)
        outcomes.add((raised, state == new))
        train(table, [5]).save(folder, incremental=True)
        assert everything(st.load(folder)) == everything(table)
        assert names(folder) == listed(folder)
        if not fired:
            break
    assert outcomes == {(True, False), (True, True), (False, True)}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("work", ["full", "delta", "compact"])
def test_a_kill_at_any_call_leaves_a_whole_state_and_the_next_save_tidies(tmp_path, work):
    table, old = pending(tmp_path / "start")
    seen, littered = [], False
    for number in itertools.count():
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(number))
        if not (child := os.fork()):
            try:
                kill = at_call(number, lambda: os.kill(os.getpid(), signal.SIGKILL))
                intercept(pytest.MonkeyPatch(), kill)
                if work == "compact":
                    st.io.compact(folder)
                else:
                    table.save(folder, incremental=work == "delta")
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        loaded = st.load(folder)
        seen.append([old, everything(table)].index(everything(loaded)))
        littered |= names(folder) != listed(folder)
        loaded.save(folder, incremental=True)
        assert names(folder) == listed(folder)
        if not status:
            break
    assert littered
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == (0, work != "compact")


SAVER = """
import itertools, sys, numpy as np, sparsetable as st
table = st.load(sys.argv[1])
for turn in itertools.count(table.metadata + 1):
    table.erase(turn - 1)
    table.set(np.arange(turn, turn + 20_000), turn)
    table.save(sys.argv[1], incremental=turn % 3 > 0, metadata=turn)
    print(turn, flush=True)
"""


def start_saver(folder):
    if not (folder / "manifest.json").exists():
        table = st.SparseTable(8, dtype="int32")
        table.set(np.arange(20_000), 0)
        table.save(folder, metadata=0)
    command = [sys.executable, "-c", SAVER, folder]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)


def turn_of(table):
    """Which of the saver's states this is; it must be one of them."""
    turn = table.metadata
    assert len(table) == 20_000
    assert (table[np.arange(turn, turn + 20_000)] == turn).all()
    return turn


def test_a_saving_process_can_be_killed_at_any_time(tmp_path):
    for delay in 0.0, 0.003, 0.011, 0.029:
        with start_saver(tmp_path) as saver:
            try:
                saved = int(saver.stdout.readline())
                time.sleep(delay)
            finally:
                saver.kill()
        assert turn_of(st.load(tmp_path)) >= saved


def test_a_reader_in_another_process_always_sees_a_whole_state(tmp_path):
    with start_saver(tmp_path) as saver:
        try:
            replica, turns = st.load(tmp_path), [0]
            while turns[-1] < 60:
                assert saver.poll() is None
                replica.refresh()
                turns += [turn_of(replica), turn_of(st.load(tmp_path))]
                st.io.verify(tmp_path)
        finally:
            saver.kill()
    assert turns == sorted(turns)


def test_all_is_on_disk_before_the_commit_and_nothing_goes_before_that_is(tmp_path, monkeypatch):
    table, _ = pending(tmp_path)
    events = []
    intercept(
        monkeypatch,
        lambda name, given: events.append(os.fstat(given[0]).st_ino if name == "fsync" else name),
    )
    table.save(tmp_path)
    commit, folder = events.index("replace"), tmp_path.stat().st_ino
    assert {folder, *(path.stat().st_ino for path in tmp_path.iterdir())} <= set(events[:commit])
    assert "unlink" not in events[:commit]
    assert events[commit + 1] == folder


def test_short_writes_are_finished(tmp_path, monkeypatch):
    table, write = trained(), os.write
    monkeypatch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:100]))
    table.save(tmp_path)
    assert everything(st.load(tmp_path)) == everything(table)


def test_a_disk_that_takes_no_more_raises_and_keeps_the_next_save_a_delta(tmp_path):
    printed = run_python(f"""
        import os, resource, numpy as np, sparsetable as st
        folder, table = {str(tmp_path)!r}, st.SparseTable(64)
        table.set(np.arange(5000), 1)
        table.save(folder)
        before, limits = sorted(os.listdir(folder)), resource.getrlimit(resource.RLIMIT_FSIZE)
        table.set(np.arange(1000), 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            table.save(folder, incremental=True)
        except OSError:
            print(sorted(os.listdir(folder)) == before, st.load(folder).values().max())
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        table.save(folder, incremental=True)
        print(st.io.info(folder)["deltas"], st.load(folder)[999][0])
    """)
    assert printed.split() == ["True", "1.0", "1", "2.0"]


def test_a_table_can_be_saved_as_the_interpreter_exits(tmp_path):
    run_python(f"""
        import atexit, numpy as np, sparsetable as st
        table = st.SparseTable(64)
        table.set(np.arange(50_000), 1)
        atexit.register(table.save, {str(tmp_path)!r})
    """)
    assert len(st.load(tmp_path)) == 50_000


@pytest.mark.parametrize("incremental", [False, True])
def test_a_new_table_does_not_wipe_an_old_checkpoint(tmp_path, incremental):
    old, new = chain(tmp_path), trained(0)
    with pytest.raises(st.CheckpointError, match="overwrite=True") as refusal:
        new.save(tmp_path, incremental=incremental)
    assert isinstance(refusal.value, FileExistsError)
    assert everything(st.load(tmp_path)) == everything(old)
    new.save(tmp_path, incremental=incremental, overwrite=True)
    assert everything(st.load(tmp_path)) == everything(new)


def test_a_table_does_not_wipe_what_another_saved_since_it_was_loaded(tmp_path):
    trainer = chain(tmp_path)
    stale = st.load(tmp_path)
    train(trainer, [4]).save(tmp_path)
    with pytest.raises(st.CheckpointError, match="overwrite=True"):
        stale.save(tmp_path)


def test_a_moved_or_deleted_folder_is_saved_to_rightly(tmp_path):
    table = chain(tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "b")
    for name, deltas in ("b", 2), ("a", 0):
        train(table, [4], batch=1).save(tmp_path / name, incremental=True)
        assert st.io.info(tmp_path / name)["deltas"] == deltas
        assert everything(st.load(tmp_path / name)) == everything(table)


def test_rows_that_lost_their_manifest_are_not_wiped_by_a_new_table(tmp_path):
    table = chain(tmp_path)
    (tmp_path / "manifest.json").unlink()
    before = names(tmp_path)
    with pytest.raises(st.CheckpointError, match=r"manifest\.json is missing"):
        st.EmbeddingTable(4).save(tmp_path)
    assert names(tmp_path) == before
    table.save(tmp_path, incremental=True)
    assert everything(st.load(tmp_path)) == everything(table)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_first_save_is_in_nobodys_way(tmp_path):
    if not (child := os.fork()):
        pytest.MonkeyPatch().setattr(os, "replace", lambda *_: os._exit(0))
        try:
            trained().save(tmp_path)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert len(names(tmp_path)) > 3
    trained().save(tmp_path)
    assert names(tmp_path) == listed(tmp_path)


def test_a_delta_of_no_rows_leaves_the_folder_mappable(tmp_path):
    table = trained()
    table.save(tmp_path)
    table.save(tmp_path, incremental=True, metadata=5)
    mapped = st.load(tmp_path, mmap=True)
    assert (mapped.metadata, everything(mapped)) == (5, everything(table))


def test_a_save_leaves_other_files_alone(tmp_path):
    others = ["keys.npy", "model.pt", "st-notes.npy", "manifest.tmp"]
    for name in others:
        (tmp_path / name).write_text(name)
    chain(tmp_path).save(tmp_path)
    st.io.compact(tmp_path)
    assert [(tmp_path / name).read_text() for name in others] == others


def test_another_programs_manifest_is_never_replaced(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(st.CheckpointError, match="not sparsetable's"):
        trained().save(tmp_path, overwrite=True)
    assert (tmp_path / "manifest.json").read_text() == '{"name": "an app"}'


def test_a_damaged_manifest_is_replaced_only_when_asked(tmp_path):
    table = chain(tmp_path)
    (tmp_path / "manifest.json").write_text("{")
    before = names(tmp_path)
    with pytest.raises(st.CheckpointError, match="overwrite=True"):
        table.save(tmp_path)
    assert names(tmp_path) == before
    table.save(tmp_path, incremental=True, overwrite=True)
    assert everything(st.load(tmp_path)) == everything(table)
    assert names(tmp_path) == listed(tmp_path)


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 130)])
def test_a_delta_is_not_put_on_files_that_are_missing_or_cut(tmp_path, harm):
    table = chain(tmp_path)
    harm(next(tmp_path.glob("*values.npy")))
    table.save(tmp_path, incremental=True)
    assert everything(st.load(tmp_path)) == everything(table)


@pytest.fixture
def long_table():
    """Its values take more blocks than wait to be written."""
    before, table = st.get_num_threads(), st.SparseTable(1000)
    st.set_num_threads(2)
    table.set(np.arange(5000), np.random.default_rng(0).random((5000, 1000), np.float32))
    yield table
    st.set_num_threads(before)


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_slow_disk_gets_every_block_in_order(long_table, has_threads, tmp_path, monkeypatch):
    intercept(monkeypatch, lambda *_: time.sleep(0.005))
    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", lambda _: throw(RuntimeError()))
    long_table.save(tmp_path)
    assert np.array_equal(st.load(tmp_path).values(), long_table.values())


@pytest.mark.parametrize("block", [0, 4, 9])
def test_a_disk_that_fills_behind_the_saver_fails_the_save(
    long_table, block, tmp_path, monkeypatch
):
    st.SparseTable(3).save(tmp_path)
    before, threads = sorted(os.listdir(tmp_path)), threading.active_count()
    fail = at_call(block, lambda: throw(OSError(errno.ENOSPC, "no space")))
    intercept(monkeypatch, lambda name, given: name == "write" and len(given[1]) > 1e6 and fail())
    with pytest.raises(OSError, match="no space"):
        long_table.save(tmp_path, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == before and threading.active_count() <= threads
    assert st.load(tmp_path).dim == 3


def test_an_index_that_cannot_be_packed_is_made_anew(tmp_path, monkeypatch):
    def export_index(store):
        monkeypatch.undo()
        return store.export_index()._replace(pieces=(throw(PackingError) for _ in range(1)))

    table = trained()
    monkeypatch.setattr(CpuStore, "export_index", export_index)
    table.save(tmp_path)
    assert sum("index" in name for name in os.listdir(tmp_path)) == 1
    assert np.array_equal(st.load(tmp_path, mmap=True)[table.keys()], table.values())
