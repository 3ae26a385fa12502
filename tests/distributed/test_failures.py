"""Tables on actors of their own, which these tests end."""

import gc
import os
import signal
import time
from contextlib import suppress

import pytest
import ray

import sparsetable as st
from sparsetable.distributed import ShardedTable, ShardLostError
from tests.distributed.common import ADAM, KEYS, count, on_shard
from tests.helpers import contents, run_python, train

TIMEOUT = 6


@pytest.fixture
def saved(cluster, tmp_path):
    with ShardedTable(2, timeout=TIMEOUT, **ADAM) as table:
        train(table, 3).save(tmp_path)
        yield train(table, [3])


def assert_lost(call):
    began = time.monotonic()
    with pytest.raises(ShardLostError, match=r"shard '.*/1' .*restore"):
        call()
    assert time.monotonic() - began < TIMEOUT


def assert_restored(table, path, trainer=None):
    expected = train(st.EmbeddingTable(2, **ADAM), 3)
    assert contents(st.load(path)) == contents(expected)
    table.restore(path)
    assert contents(train(trainer or table, range(3, 6))) == contents(train(expected, range(3, 6)))


@pytest.mark.parametrize("during", ["read", "update", "save"])
def test_a_shard_that_dies_in_a_call_is_reported_and_restored(saved, tmp_path, during):
    def doom(shard):
        work = getattr(shard.rows, during)
        setattr(shard.rows, during, lambda *arguments: (work(*arguments), os._exit(1)))

    calls = {
        "read": lambda: saved.lookup(KEYS),
        "update": lambda: count(saved),
        "save": lambda: saved.save(tmp_path, incremental=True),
    }
    on_shard(saved, 1, doom)
    assert_lost(calls[during])
    for call in *calls.values(), lambda: len(saved):
        assert_lost(call)
    assert_restored(saved, tmp_path)
    saved.save(tmp_path, incremental=True)
    assert contents(st.load(tmp_path)) == contents(saved)


def test_a_shard_that_was_ended_for_good_is_replaced_for_every_handle(saved, tmp_path):
    other = ShardedTable.connect(saved.name)
    process = on_shard(saved, 1, lambda shard: os.getpid())
    ray.kill(ray.get_actor(saved.table_names[1], saved.namespace))
    while is_running(process):
        time.sleep(0.05)
    assert_lost(lambda: count(saved))
    assert "unusable" in repr(saved)
    rescuer = ShardedTable.connect(saved.name)
    assert_restored(rescuer, tmp_path, trainer=other)
    saved.close()
    assert names() == []


def test_shards_are_not_restartable_which_would_make_them_the_first_that_ray_kills(saved):
    os.kill(on_shard(saved, 1, lambda shard: os.getpid()), signal.SIGKILL)
    with pytest.raises(ray.exceptions.ActorDiedError):
        on_shard(saved, 1, lambda shard: None)
    assert names() == saved.table_names[:1]


@pytest.mark.parametrize("detached", [False, True])
def test_a_table_that_has_lost_every_shard_is_restored(cluster, tmp_path, detached):
    table = train(ShardedTable(2, shards=1, detached=detached, timeout=TIMEOUT, **ADAM), 3)
    table.save(tmp_path)
    os.kill(on_shard(table, 0, lambda shard: os.getpid()), signal.SIGKILL)
    while names():
        time.sleep(0.05)
    assert_restored(ShardedTable.connect(table.name) if detached else table, tmp_path, table)
    table.close(destroy=True)
    assert names() == []


def test_a_shard_that_hangs_is_reported_and_replaced(saved, tmp_path):
    process = on_shard(saved, 1, lambda shard: os.getpid())
    os.kill(process, signal.SIGSTOP)
    try:
        assert_lost(lambda: count(saved))
        assert_restored(saved, tmp_path)
    finally:
        with suppress(ProcessLookupError):  # Ray may have killed it by now
            os.kill(process, signal.SIGKILL)


def test_a_call_may_outlast_the_timeout_while_the_shards_are_alive(new_sharded, tmp_path):
    table = train(new_sharded(2, timeout=1.5, **ADAM), 1)

    def slow_down(shard):
        save = shard.rows.save
        shard.rows.save = lambda order: (time.sleep(3), save(order))[1]

    on_shard(table, 1, slow_down)
    table.save(tmp_path)
    assert contents(st.load(tmp_path)) == contents(table)


def names():
    return sorted(actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True))


def is_running(process):
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return True


def test_shards_are_named_and_placed_and_close_leaves_none(cluster):
    options = {"table_names": ["left", "right"], "epmap": [cluster] * 2, "namespace": "ours"}
    with ShardedTable(2, name="items", **options) as table:
        processes = [on_shard(table, i, lambda shard: os.getpid()) for i in range(2)]
        assert (names(), table.epmap) == (["left", "right"], ["127.0.0.1"] * 2)
        with pytest.raises(ValueError, match="'items' exists"):
            ShardedTable(2, name="items", namespace="ours")
        with pytest.raises(ValueError, match="right"):
            ShardedTable(2, table_names=["middle", "right"], namespace="ours")
        with pytest.raises(ValueError, match="no table named 'items'"):
            ShardedTable.connect("items")
        other = ShardedTable.connect("items", namespace="ours")
    assert names() == []
    while any(map(is_running, processes)):
        time.sleep(0.05)
    with pytest.raises(RuntimeError, match="closed"):
        len(table)
    with pytest.raises(ShardLostError):
        len(other)
    table.close()
    other.close()


def test_a_handle_of_an_ended_table_cannot_harm_the_one_that_has_its_names(cluster, tmp_path):
    old = ShardedTable(1, shards=1, name="items")
    old.save(tmp_path)
    process = on_shard(old, 0, lambda shard: os.getpid())
    ShardedTable.connect("items").close(destroy=True)
    with ShardedTable(1, shards=1, name="items") as new:
        new[5] = 7
        while is_running(process):
            time.sleep(0.05)
        with pytest.raises(ShardLostError):
            len(old)
        with pytest.raises(RuntimeError, match="has ended"):
            old.restore(tmp_path)
        old.close()
        assert (names(), ShardedTable.connect("items")[5]) == (["items/0"], 7)


def test_a_dropped_table_ends_unless_others_can_know_its_name(cluster):
    tables = [ShardedTable(1, shards=1, name=name) for name in ("named", None, None)]
    known = [tables[1].name, "named"]
    del tables
    gc.collect()
    while len(names()) > 2:
        time.sleep(0.05)
    for name in known:
        table = ShardedTable.connect(name)
        assert len(table) == 0
        table.close(destroy=True)


def test_only_a_detached_table_outlives_its_process(cluster):
    code = """
        from sparsetable.distributed import ShardedTable

        tables = [ShardedTable(1, shards=1, name=str(d), detached=d) for d in (False, True)]
        tables[1][5] = 7
        tables[1].close()
    """
    run_python(code, RAY_ADDRESS=cluster)
    while names() != ["True/0"]:
        time.sleep(0.05)
    with pytest.raises(ValueError, match="no table named"):
        ShardedTable.connect("False")
    table = ShardedTable.connect("True")
    assert table[5] == 7
    table.close(destroy=True)
    assert names() == []
