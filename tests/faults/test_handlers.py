"""What a signal handler does to a table, in the middle of another call on it, is never lost."""

import os
import pickle
import signal
import threading
from collections import Counter

import numpy as np
import pytest

import sparsetable as st
from sparsetable._store.cpu.store import CpuStore
from tests.checkpoints.common import everything, listed, names, trained
from tests.helpers import contents, train


@pytest.fixture
def on_call(monkeypatch):
    """Has a signal arrive during the `skip`th later call of owner.name, and run `handler`."""
    before = signal.getsignal(signal.SIGUSR1)

    def arm(owner, name, handler, skip=0):
        real, calls = getattr(owner, name), []

        def call(*arguments):
            calls.append(1)
            if len(calls) == skip + 1:
                signal.raise_signal(signal.SIGUSR1)
            return real(*arguments)

        signal.signal(signal.SIGUSR1, lambda *_: handler())
        monkeypatch.setattr(owner, name, call)

    yield arm
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("copy", [st.SparseTable.copy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_is_of_one_moment_although_a_handler_erases(on_call, copy):
    table, keys = st.SparseTable(16), np.arange(300_000)
    table[keys] = keys[:, None]
    on_call(CpuStore, "span", lambda: table.erase(keys[::2]), skip=2)
    twin = copy(table)
    assert len(table) == len(keys) // 2
    assert np.array_equal(twin[keys][:, 0], keys)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("skip", [0, 9])
def test_a_write_during_a_refresh_lasts_and_the_refresh_raises(
    on_call, tmp_path, incremental, skip
):
    table = trained()
    table.save(tmp_path)
    replica = st.load(tmp_path)
    train(table, [7], batch=4).save(tmp_path, incremental=incremental)
    on_call(os, "preadv", lambda: replica.set(12345, 1), skip)
    with pytest.raises(RuntimeError, match="changed during"):
        replica.refresh()
    assert (replica[12345].tolist(), replica.step) == ([1] * 4, 3)
    with pytest.raises(st.CheckpointError, match="was changed"):
        replica.refresh()


@pytest.mark.parametrize("exits", [False, True])
@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_handler_saves_to_the_folder_that_is_being_saved_to(
    on_call, tmp_path, exits, incremental, is_first
):
    def handler():
        table.save(tmp_path, incremental=incremental, metadata="handler")
        if exits:
            raise SystemExit

    table = trained(20)
    if not is_first:
        table.save(tmp_path)
    train(table, [30], batch=4)
    on_call(os, "write", handler, skip=1)
    try:
        table.save(tmp_path, incremental=incremental, metadata="periodic")
    except SystemExit:
        assert exits
    saved = st.load(tmp_path)
    assert everything(saved) == everything(table)
    assert saved.metadata == table.metadata == ("handler" if exits else "periodic")
    assert names(tmp_path) == listed(tmp_path)
    train(table, [31], batch=4).save(tmp_path, incremental=True)
    assert everything(st.load(tmp_path)) == everything(table)


@pytest.mark.parametrize("writes", [False, True])
def test_a_delta_starts_again_after_a_handler_saved_to_its_folder(on_call, tmp_path, writes):
    def handler():
        if writes:
            table.set(-3, 1)
        table.save(tmp_path, incremental=True)

    table = trained(20, admit_after=3)
    table.save(tmp_path)
    table.update([-1, -2], np.ones((2, 4)))  # which wait, and are written after the rows
    table.set(np.arange(5), 1)
    on_call(os, "write", handler)
    table.save(tmp_path, incremental=True, metadata="periodic")
    saved = st.load(tmp_path)
    assert (everything(saved), saved.metadata) == (everything(table), "periodic")
    assert (-3 in saved, names(tmp_path)) == (writes, listed(tmp_path))


def test_a_handler_may_write_between_a_steps_plan_and_its_commit(on_call):
    table, twin = trained(seed=0), trained(seed=0)
    gone = table.keys()[:20]
    on_call(CpuStore, "is_current", lambda: table.erase(gone))
    twin.erase(gone)
    assert contents(train(table, [5])) == contents(train(twin, [5]))


def test_a_delta_is_not_committed_if_a_handlers_save_took_its_record_of_changes(on_call, tmp_path):
    table = trained(20, admit_after=3)
    for number in range(8):
        table.save(tmp_path / str(number))
    old = everything(table)
    table.update([-1, -2], np.ones((2, 4)))  # which wait, and are written after the rows
    table.set(np.arange(5), 1)
    on_call(os, "write", lambda: table.save(tmp_path / "ninth"))
    with pytest.raises(RuntimeError, match="changed during"):
        table.save(tmp_path / "0", incremental=True)
    assert everything(st.load(tmp_path / "0")) == old
    table.save(tmp_path / "0", incremental=True)
    assert everything(st.load(tmp_path / "0")) == everything(table)


@pytest.mark.parametrize("method", ["plan_erase", "commit"])
def test_an_erasure_that_a_full_save_overtakes_is_in_the_next_delta(on_call, tmp_path, method):
    table = trained(20)
    table.save(tmp_path)
    table.optimizer = st.optim.Adagrad()  # after which no change is recorded
    on_call(CpuStore, method, lambda: table.save(tmp_path))
    table.erase(table.keys()[0])
    table.save(tmp_path, incremental=True)
    assert st.io.info(tmp_path)["deltas"] == 1
    assert everything(st.load(tmp_path)) == everything(table)


def test_a_step_is_not_refused_for_an_optimizer_that_was_replaced_meanwhile(on_call):
    table = st.EmbeddingTable(1, optimizer=st.optim.SGD(1e38), init=st.init.Constant(0))
    on_call(CpuStore, "plan_step", lambda: setattr(table, "optimizer", st.optim.SGD(1)))
    table.update([1], [[-10]])
    assert table[1] == 10


def test_on_evict_is_called_or_unset_after_its_assignment_was_interrupted(monkeypatch):
    def interrupted(**_):
        raise KeyboardInterrupt  # as in the wait for a save

    table = st.EmbeddingTable(1, max_rows=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(table._backend, "configure", interrupted)
        table.on_evict = print
    assert table.on_evict is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_does_not_wait_for_the_copy_that_a_selected_rows_first_set_makes(monkeypatch):
    """It would hold the copy's lock meanwhile, and so wait for ever."""
    rows, load, forked = st.SelectedRows([1, 2], np.ones(2)), CpuStore.load, []

    def fork():
        if not (child := os.fork()):
            os._exit(int(rows.get(2)))
        forked.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def forking_load(*arguments):
        (thread := threading.Thread(target=fork, daemon=True)).start()
        thread.join(30)
        assert forked == [1]
        return load(*arguments)

    monkeypatch.setattr(CpuStore, "load", forking_load)
    rows.set(2, 5)
    assert (forked, rows.get(2)) == ([1], 5)


def test_each_evicted_row_arrives_once_when_threads_write():
    torch = pytest.importorskip("torch")
    from sparsetable.torch import Embedding, SparseOptimizer

    gone = []
    layer = Embedding(
        2, optimizer=st.optim.SGD(), max_rows=64, on_evict=lambda keys, _: gone.append(keys)
    )
    optimizer, batches = SparseOptimizer(layer), np.arange(1, 20_001).reshape(-1, 20)
    setter = threading.Thread(target=lambda: [layer.table.set(-keys, 0) for keys in batches])
    setter.start()
    for keys in batches:
        layer(torch.from_numpy(keys)).sum().backward()
        optimizer.step()
    setter.join()
    seen = Counter(np.concatenate([*gone, layer.table.keys()]).tolist())
    assert seen == Counter([*batches.flat, *(-batches).flat])
