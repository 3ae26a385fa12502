"""Several handles on one table. Those in threads speak to the shards just as processes would."""

import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import ray

import sparsetable as st
from sparsetable.distributed import ShardedTable
from tests.distributed.common import (
    ADAM,
    COUNTING,
    KEYS,
    count,
    handles,
    intercept,
    on_shard,
    record_calls,
    together,
)
from tests.helpers import contents, run_python, train


def batch_of(step, seed):
    """The keys and gradient that `train` would give a table."""
    batches = []
    recorder = SimpleNamespace(row_shape=(3,), update=lambda *batch: batches.append(batch))
    train(recorder, [step], seed)
    return batches[0]


def test_two_processes_give_the_bits_of_one_table_with_their_summed_gradients(cluster):
    trainer = """
        import os
        from sparsetable.distributed import ShardedTable
        from tests.helpers import train

        number = int(os.environ["NUMBER"])
        with ShardedTable.connect("items", address=os.environ["AT"], trainer_id=number) as table:
            train(table, 6, seed=number)
    """
    with ShardedTable(3, name="items", trainers=2, admit_after=2, **ADAM) as table:
        jobs = [partial(run_python, trainer, AT=table.address, NUMBER=str(i)) for i in range(2)]
        assert together(*jobs) == ["", ""]

        local = st.EmbeddingTable(3, admit_after=2, **ADAM)
        for step in range(6):
            batches = [batch_of(step, seed=number) for number in range(2)]
            first, second = (st.SelectedRows(*batch).merge() for batch in batches)
            # Every occurrence counts for admission. The first one of each key gets the whole sum.
            keys = np.concatenate([keys for keys, _ in batches])
            distinct, positions = np.unique(keys, return_index=True)
            grad = np.zeros((len(keys), 3), np.float32)
            grad[positions] = first.get(distinct) + second.get(distinct)
            local.update(keys, grad)
        assert contents(table) == contents(local)


def test_a_table_that_is_sent_to_another_process_is_the_same_table(cluster):
    with ShardedTable((), shards=1, **COUNTING) as table:
        ray.get(ray.remote(lambda sent: sent.add(KEYS, 1)).remote(table))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(count, table).result()
        assert set(table[KEYS]) == {2}
        table.missing, table.optimizer.lr = "error", 5
        sent = ray.get(ray.put(table))
        assert (sent.name, sent.missing, sent.optimizer.lr) == (table.name, "error", 5)


def test_the_shards_forget_handles_that_were_closed_or_dropped(new_sharded):
    table = new_sharded((), **COUNTING)
    for number in range(6):
        (passing,) = handles(table, 1)
        count(passing)
        if number % 2:
            passing.close()
    assert on_shard(table, 1, lambda shard: len(shard.done)) == 1
    assert set(table[KEYS]) == {6}


def test_a_step_sums_the_trainers_in_order_of_id(new_sharded):
    table = new_sharded((), trainers=3, **COUNTING)

    def update(handle, grad):
        time.sleep(0.2 * (2 - handle.trainer_id))
        handle.update(KEYS, np.full(len(KEYS), grad))

    trainers = handles(table, 3)
    for step in 1, 2:
        together(*map(partial, [update] * 3, trainers, [1e8, -1e8, -1]))
        assert (set(table[KEYS]), table.step) == ({step}, step)  # the other way, -1 is lost


def test_a_missing_trainer_is_named_and_the_step_can_be_tried_again(new_sharded):
    table = new_sharded((), trainers=3, **COUNTING)
    first, second, third = handles(table, 3, timeout=2)
    for error in together(partial(count, first), partial(count, third)):
        assert isinstance(error, TimeoutError)
        assert "trainer 1 " in str(error)
    assert (len(table), table.step) == (0, 0)
    jobs = partial(count, first), partial(count, second, []), partial(count, third)
    assert together(*jobs) == [None] * 3
    assert (set(table[KEYS]), table.step) == ({2}, 1)


def test_a_sum_that_overflows_is_refused_for_every_trainer(new_sharded):
    table = new_sharded((), trainers=2, **COUNTING)
    trainers, grad = handles(table, 2), np.where(KEYS == 7, 3e38, 1)
    errors = together(*(partial(each.update, KEYS, grad) for each in trainers))
    assert all(isinstance(e, FloatingPointError) and "key 7 " in str(e) for e in errors)
    assert (len(table), table.step) == (0, 0)
    assert together(*(partial(count, each) for each in trainers)) == [None, None]
    assert set(table[KEYS]) == {2}


def test_waiting_for_a_save_is_not_waiting_for_a_trainer(new_sharded):
    table = new_sharded((), trainers=2, **COUNTING)
    first, second = handles(table, 2, timeout=1.5)
    together(partial(count, first), partial(count, second))

    def hold_up():
        time.sleep(0.3)
        with table._backend.frozen:
            time.sleep(2.5)
        count(second)

    assert together(partial(count, first), hold_up) == [None, None]
    assert set(table[KEYS]) == {4}


def test_a_trainer_needs_an_id_of_its_own(new_sharded):
    table = new_sharded((), trainers=2, **COUNTING)
    with pytest.raises(RuntimeError, match="trainer_id"):
        count(type(table).connect(table.name))
    twin, other = handles(table, 2)

    def take_over():
        time.sleep(0.5)
        return together(partial(count, twin), lambda: (time.sleep(0.5), count(other)))

    error, _ = together(partial(count, table), take_over)
    assert "trainer_id=0" in str(error)
    assert (set(table[KEYS]), table.step) == ({2}, 1)


def test_free_running_trainers_lose_no_update_and_saves_are_of_one_step(new_sharded, tmp_path):
    table = new_sharded((), shards=3, **COUNTING)
    count(table)

    def run(handle):
        for _ in range(60):
            count(handle)
        handle.close()

    def save():
        for _ in range(8):
            table.save(tmp_path, incremental=True)
            loaded = st.load(tmp_path)
            assert set(loaded[KEYS]) == {loaded.step}

    assert together(save, *(partial(run, each) for each in handles(table, 3))) == [None] * 4
    assert (set(table[KEYS]), table.step) == ({181}, 181)


@pytest.mark.parametrize("trainers", [None, 2])
def test_trainers_keep_to_one_round_for_a_step(new_sharded, monkeypatch, trainers):
    both = handles(new_sharded(2, trainers=trainers, **ADAM), 2)
    together(*(partial(train, each, 2) for each in both))
    calls = record_calls(monkeypatch)
    together(*(partial(train, each, 5) for each in both))
    assert [method for method, _ in calls] == ["step"] * 20


def test_a_lease_lapses_when_its_holder_falls_silent(new_sharded):
    table = new_sharded((), **COUNTING)
    (silent,) = handles(table, 1, timeout=1)
    with pytest.raises(TimeoutError, match="silent"), silent._backend.frozen:
        count(table)
        len(silent)
    count(silent)
    assert set(table[KEYS]) == {2}


@pytest.mark.parametrize("by_steps", [False, True])
def test_an_overflow_changes_no_shard_though_another_handle_set_it_up(new_sharded, by_steps):
    table = new_sharded((), dtype="float16", **COUNTING)
    (other,) = handles(table, 1)
    count(table)
    if by_steps:
        for _ in range(65):
            other.update(7, -1000)
    else:
        other[7] = 65_000
    before = other[KEYS].tolist(), other.step
    with pytest.raises(FloatingPointError, match="key 7 "):
        table.update(KEYS, np.full(len(KEYS), -2000))
    assert (other[KEYS].tolist(), other.step) == before


def test_trainers_that_race_towards_an_overflow_change_all_shards_or_none(new_sharded, monkeypatch):
    table = new_sharded((), dtype="float16", **COUNTING)
    racers, grad = handles(table, 3), np.where(KEYS == 7, -30_000, -1)
    for racer in racers:
        count(racer, [])
    barrier, waited = threading.Barrier(3), set()

    def all_step_before_any_holds(method, shard, send):
        if method == "lease" and threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            barrier.wait(10)
        return send()

    with monkeypatch.context() as patch:
        intercept(patch, all_step_before_any_holds)
        errors = together(*(partial(racer.update, KEYS, grad) for racer in racers))
    assert [type(error) for error in errors if error] == [FloatingPointError]
    assert (set(table[KEYS]), table.step) == ({2, 60_000}, 5)


def test_a_long_read_of_one_shard_keeps_its_hold_on_the_others(new_sharded):
    table = new_sharded((), **COUNTING)
    count(table)
    (reader,) = handles(table, 1, timeout=1)

    def read():
        with reader._backend.frozen:
            started.set()
            return [time.sleep(0.1) or rows[0] for _, rows in reader.iter_batches(1)]

    started = threading.Event()
    table.erase(KEYS[30:])
    assert together(read, lambda: started.wait() and count(table)) == [[1] * 30, None]


def test_settings_that_one_handle_assigns_hold_for_all(new_sharded):
    table = new_sharded((), init=st.init.Constant(0))
    (other,) = handles(table, 1)
    table.optimizer = st.optim.SGD(1)
    count(other)
    table.optimizer, table.admit_after = st.optim.Adagrad(3), 2
    count(other, [0, 99])
    assert (other[0], 99 in other, other.admit_after) == (4, False, 2)
    assert other.optimizer == st.optim.Adagrad(3)
    other.close()
    assert len(table) == len(KEYS)
