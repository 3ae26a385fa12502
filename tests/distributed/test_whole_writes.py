"""A write reaches every shard once; or if it cannot, somebody is told."""

import copy
import pickle
import signal
import threading
import time

import numpy as np
import pytest

import sparsetable as st
from sparsetable._shards import calls
from sparsetable.distributed import PartialWriteError, ShardLostError
from tests.distributed.common import COUNTING, KEYS, count, handles, intercept, keys_of, on_shard

WRITES = {
    "step": count,
    "write": lambda table: table.add(KEYS, 1),
    "conclude": lambda table: table.update(KEYS, np.where(KEYS == 0, 3e38, -1)),
}


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def interrupt(monkeypatch, call, at):
    """Press Ctrl-C just before `call` sends the method `at` to the second shard."""

    def meddle(method, shard, send):
        if (method, shard) == (at, 1):
            ctrl_c()
        return send()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        intercept(patch, meddle)
        call()


def assert_prompt(call):
    """It did not wait for a lease to lapse, which takes a minute."""
    began = time.monotonic()
    call()
    assert time.monotonic() - began < 30


@pytest.mark.parametrize("method", WRITES)
def test_ctrl_c_between_two_sends_leaves_the_write_whole(new_sharded, monkeypatch, method):
    table = new_sharded((), **COUNTING)
    (other,) = handles(table, 1)
    interrupt(monkeypatch, lambda: WRITES[method](table), method)
    assert set(other[KEYS[KEYS != 0]]) == {1}
    assert_prompt(other.keys)


def test_ctrl_c_during_a_write_loses_no_evicted_row(new_sharded, monkeypatch):
    gone = []
    table = new_sharded((), **COUNTING, max_rows=4, on_evict=lambda keys, _: gone.extend(keys))
    interrupt(monkeypatch, lambda: count(table), "step")
    assert sorted([*gone, *table.keys()]) == sorted(KEYS)


@pytest.mark.parametrize("method", ["lease", "read", "release"])
def test_ctrl_c_anywhere_in_a_lease_ends_it(new_sharded, monkeypatch, method):
    table = new_sharded((), **COUNTING)
    count(table)
    interrupt(monkeypatch, table.keys, method)
    for each in *handles(table, 1), table:
        assert_prompt(lambda each=each: count(each))
    assert set(table[KEYS]) == {3}


def test_ctrl_c_stops_the_wait_for_a_lease_which_then_never_begins(new_sharded):
    table = new_sharded((), **COUNTING)
    (other,) = handles(table, 1)
    with other._backend.frozen, pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, ctrl_c).start()
        table.clear()
    assert_prompt(lambda: count(other))
    assert len(table) == len(KEYS)


@pytest.mark.parametrize("method", ["step", "write"])
def test_ctrl_c_stops_a_write_that_waits_and_its_retry_is_applied_once(new_sharded, method):
    table = new_sharded((), **COUNTING)
    (other,) = handles(table, 1)
    with other._backend.frozen, pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, ctrl_c).start()
        WRITES[method](table)
    WRITES[method](table)
    assert set(table[KEYS]) == {1}


def test_calls_that_arrive_twice_are_done_once(new_sharded, monkeypatch):
    table = new_sharded((), **COUNTING)
    intercept(monkeypatch, lambda method, shard, send: [send(), send()][1])
    for _ in range(5):
        count(table)
        table.add(KEYS, 10)
    table.update(KEYS, np.where(KEYS == 0, -3e38, 0))  # which goes through a lease
    assert table.set([50, 51], 1).all()
    assert (set(table[KEYS[KEYS != 0]]), table[0], table.step) == ({55}, np.float32(3e38), 6)


def fail_between_shards(monkeypatch, table):
    def meddle(method, shard, send):
        if (method, shard) == ("step", 1):
            raise OSError
        return send()

    with monkeypatch.context() as patch, pytest.raises(OSError):
        intercept(patch, meddle)
        count(table)


@pytest.mark.parametrize(("following", "steps"), [(KEYS, 1), ([], 2)])
def test_a_half_sent_update_is_finished_and_its_retry_is_applied_once(
    new_sharded, monkeypatch, following, steps
):
    table = new_sharded((), **COUNTING)
    fail_between_shards(monkeypatch, table)
    count(table, following)
    assert (set(table[KEYS]), table.step) == ({1}, steps)


NOT_EVICTING = {
    "erase": lambda table, _: table.erase(1000),
    "reserve": lambda table, _: table.reserve(4),
    "shrink": lambda table, _: table.shrink(),
    "optimizer": lambda table, _: setattr(table, "optimizer", st.optim.Adagrad()),
    "save": lambda table, path: table.save(path),
}


@pytest.mark.parametrize("call", NOT_EVICTING.values(), ids=NOT_EVICTING)
def test_a_half_sent_updates_evicted_rows_arrive_whichever_call_finishes_it(
    new_sharded, monkeypatch, tmp_path, call
):
    gone = []
    table = new_sharded((), **COUNTING, max_rows=4, on_evict=lambda keys, _: gone.extend(keys))
    fail_between_shards(monkeypatch, table)
    call(table, tmp_path)
    table.touch([])
    assert sorted([*gone, *table.keys()]) == sorted(KEYS)


def test_evicted_rows_arrive_although_the_end_of_their_lease_failed(new_sharded, monkeypatch):
    gone, failures = [], [OSError]
    table = new_sharded((), **COUNTING, on_evict=lambda keys, _: gone.extend(keys))
    count(table)

    def meddle(method, shard, send):
        if method == "release" and failures:
            raise failures.pop()
        return send()

    intercept(monkeypatch, meddle)
    with pytest.raises(OSError):
        table.max_rows = 4
    table.touch([])
    assert sorted([*gone, *table.keys()]) == sorted(KEYS)


def test_evicted_rows_arrive_once_if_a_handler_finishes_their_write(new_sharded, monkeypatch):
    gone, answer = [], calls._answer
    table = new_sharded((), **COUNTING, max_rows=4, on_evict=lambda keys, _: gone.extend(keys))

    def slow_answer(*arguments):
        monkeypatch.setattr(calls, "_answer", answer)
        table.keys()  # as a signal handler may, once the wait has lasted half a second
        return answer(*arguments)

    monkeypatch.setattr(calls, "_answer", slow_answer)
    count(table)
    assert sorted([*gone, *table.keys()]) == sorted(KEYS)


@pytest.mark.parametrize("copy", [copy.copy, pickle.dumps, lambda table: table.values()])
def test_a_copy_raises_rather_than_mixes_the_rows_around_a_handlers_step(
    new_sharded, monkeypatch, copy
):
    table, signals = new_sharded((), **COUNTING), [signal.SIGUSR1]
    count(table)
    read = table._backend.session.read

    def signalling(method, arguments):
        if method == "copy_span" and signals:
            signal.raise_signal(signals.pop())
        return read(method, arguments)

    monkeypatch.setattr(table._backend.session, "read", signalling)
    before = signal.signal(signal.SIGUSR1, lambda *_: count(table))
    try:
        with pytest.raises(RuntimeError, match="changed during"):
            copy(table)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert set(table.values()) == {2}


def assert_saved_only_when_asked_twice(table, path):
    before = st.load(path).step
    with pytest.raises(PartialWriteError, match="nothing was saved"):
        table.save(path)
    assert st.load(path).step == before
    table.save(path)
    assert st.load(path).step == table.step > before


def test_a_trainer_that_dies_between_two_shards_does_not_stop_the_rest(
    new_sharded, monkeypatch, tmp_path
):
    table = new_sharded((), timeout=2, **COUNTING)
    (doomed,) = handles(table, 1)
    count(doomed)
    table.save(tmp_path)
    fail_between_shards(monkeypatch, doomed)
    while table[keys_of(table, 0)[0]] < 2:
        pass
    with pytest.warns(RuntimeWarning, match="only some shards"):
        table.keys()
    count(table)
    assert [on_shard(table, i, lambda shard: shard.rows.backend.step) for i in range(2)] == [3, 3]
    assert_saved_only_when_asked_twice(table, tmp_path)


def starve(shard):
    """Its next write, and only that one, runs out of memory."""

    def run(*_):
        del shard.rows.run
        raise MemoryError

    shard.rows.run = run


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("method", WRITES)
def test_a_write_that_one_shard_has_no_memory_for_is_reported(
    new_sharded, tmp_path, method, restored
):
    table = new_sharded((), **COUNTING)
    table.save(tmp_path)
    on_shard(table, 1, starve)
    with pytest.raises(PartialWriteError, match=r"1 of the 2 shards .* MemoryError"):
        WRITES[method](table)
    assert sorted(table) == keys_of(table, 0).tolist()
    if restored:
        table.restore(tmp_path)
        table.save(tmp_path)
        assert (len(table), table.step) == (0, 0)
    else:
        count(table)
        assert_saved_only_when_asked_twice(*handles(table, 1), tmp_path)


def test_running_out_of_memory_is_only_that_if_no_row_changed(new_sharded, tmp_path):
    table = new_sharded((), **COUNTING)
    on_shard(table, 1, starve)
    with pytest.raises(MemoryError):
        table.reserve(100)
    for shard in range(2):
        on_shard(table, shard, starve)
    with pytest.raises(MemoryError):
        table.add(KEYS, 1)
    table.save(tmp_path)
    assert len(st.load(tmp_path)) == 0


def test_a_table_that_was_filled_only_in_part_is_lost(new_sharded, monkeypatch):
    table, source = new_sharded((), **COUNTING), st.EmbeddingTable((), **COUNTING)
    (other,) = handles(table, 1)
    count(source)

    def meddle(method, shard, send):
        if (method, shard) == ("write", 1):
            early.append(other.prefetch(KEYS))
            raise OSError
        return send()

    early = []
    with monkeypatch.context() as patch, pytest.raises(OSError):
        intercept(patch, meddle)
        table._backend.restore(source._backend.snapshot())  # as load_state_dict does
    for read in early[0].result, lambda: other[KEYS]:
        with pytest.raises(ShardLostError, match="lost its rows"):
            read()
    table._backend.restore(source._backend.snapshot())
    assert set(other[KEYS]) == {1}
