"""Ranks and Ray shards on several hosts, with delay, partitions and deaths. Run `make hosts`."""

import socket
import sys
import threading
import time
from subprocess import DEVNULL, PIPE, check_call

import numpy as np
import pytest

import sparsetable as st
from sparsetable.distributed import ShardedTable, ShardLostError
from sparsetable.torch import SparseOptimizer, load
from tests.distributed.common import ADAM, on_shard
from tests.helpers import ROOT, contents, train
from tests.hosts import network, rank
from tests.hosts.network import HUB, Host

DELAY, TIMEOUT = 20, 8  # milliseconds each way; seconds
SLACK = 5  # seconds, for a busy machine
NODE = sys.executable, "-m", "tests.hosts.node"


@pytest.fixture(scope="session", autouse=True)
def hub():
    network.start_hub()
    yield
    tries = network.tries_to_leave()
    assert set(tries.values()) == {0}, tries


def test_the_wire_delays_packets_and_a_cut_loses_them():
    def seconds_to_be_refused():
        start = time.monotonic()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((host.address, 9), 5)
        return time.monotonic() - start

    host = Host(DELAY)
    assert min(seconds_to_be_refused() for _ in range(3)) > 1.5 * DELAY / 1000
    host.cut()
    with pytest.raises(TimeoutError):
        socket.create_connection((host.address, 9), 1)
    host.heal()
    seconds_to_be_refused()
    assert network.run(f"ip route show default; ip -n {host.name} route show default") == ""


# ---- Ranks


def start_ranks(folder, point, paused=1):
    """Two hosts and their ranks, once one of them has paused."""
    hosts, options = [Host(), Host(DELAY)], {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
    command = sys.executable, "-m", "tests.hosts.rank"
    ranks = [
        host.start(*command, i, folder, point * (i == paused), cwd=ROOT, text=True, **options)
        for i, host in enumerate(hosts)
    ]
    assert ranks[paused].stdout.readline() == "paused\n", ranks[paused].stderr.read()
    return hosts, ranks


def assert_saved(folder, steps):
    """The checkpoint has the rows of one process that took both ranks' batches."""
    optimizer = SparseOptimizer(expected := rank.new_layer())
    for step in range(steps):
        for number in range(2):
            (rank.loss_of(expected, step, number) / 2).backward()
        optimizer.step()
    found = rank.new_layer()
    assert load(folder / "run", found) == steps
    assert found.table.step == steps and sorted(found.table) == sorted(expected.table)
    np.testing.assert_allclose(found.table[range(5000)], expected.table[range(5000)], atol=1e-5)


@pytest.mark.parametrize("point", ["step", "save"])
def test_ranks_go_on_after_a_partition_that_heals(tmp_path, point):
    hosts, ranks = start_ranks(tmp_path, point)
    hosts[1].cut()
    threading.Timer(3, hosts[1].heal).start()
    for process, (_, errors) in [(each, each.communicate("\n")) for each in ranks[::-1]]:
        assert process.returncode == 0, errors
    assert_saved(tmp_path, rank.STEPS)


@pytest.mark.parametrize(("point", "dead"), [("step", 1), ("save", 1), ("save", 0)])
def test_a_rank_hears_of_a_dead_host_and_the_last_save_is_whole(tmp_path, point, dead):
    hosts, ranks = start_ranks(tmp_path, point, dead)
    hosts[dead].die()
    _, errors = ranks[1 - dead].communicate(timeout=rank.TIMEOUT + SLACK)
    assert "A rank may have died" in errors.splitlines()[-1], errors
    assert_saved(tmp_path, rank.STEP_OF_FAULT)


# ---- Ray shards. This process is the trainer, on the head's host.


@pytest.fixture(scope="session")
def head():
    options = "--head", "--port=6379", "--include-dashboard=false"
    check_call(
        [*NODE, HUB, *options, f"--temp-dir={network.folder()}/ray"], cwd=ROOT, stdout=DEVNULL
    )
    return f"{HUB}:6379"


def node(head, delay=0):
    host = Host(delay)
    assert (
        host.start(*NODE, host.address, f"--address={head}", cwd=ROOT, stdout=DEVNULL).wait() == 0
    )
    return host


@pytest.fixture(scope="session")
def near(head):
    return node(head)


@pytest.fixture
def far(head):
    yield (host := node(head, DELAY))
    host.die()


@pytest.fixture
def table(head, near, far, tmp_path):
    """It has saved 3 steps, and taken one more."""
    places = [near.address, far.address]
    with ShardedTable(16, address=head, epmap=places, timeout=TIMEOUT, **ADAM) as table:
        assert table.epmap == places
        train(table, 3).save(tmp_path)
        yield train(table, [3])


def local(steps):
    return contents(train(st.EmbeddingTable(16, **ADAM), steps))


def assert_lost(call):
    start = time.monotonic()
    with pytest.raises(ShardLostError):
        call()
    assert time.monotonic() - start < TIMEOUT + SLACK


def test_shards_take_each_step_once_through_partitions_that_heal(table, far, tmp_path):
    far.cut()
    threading.Timer(TIMEOUT / 8, far.heal).start()
    train(table, [4])
    far.cut()
    assert_lost(lambda: train(table, [5]))
    far.heal()
    for _ in range(5):  # TCP takes a while to try again
        try:
            train(table, [5])
            break
        except ShardLostError:
            pass
    table.save(tmp_path, incremental=True)
    assert contents(table) == contents(st.load(tmp_path)) == local(6)


def pause_in(method, marker, shard):
    """It stops once it has done the work, and before it answers."""
    work = getattr(shard.rows, method)
    setattr(shard.rows, method, lambda *a: (work(*a), marker.touch(), time.sleep(3))[0])


@pytest.mark.parametrize(("method", "fault"), [("update", "die"), ("save", "die"), ("save", "cut")])
def test_shards_are_restored_after_a_host_is_lost(table, far, tmp_path, method, fault):
    def strike():
        while not marker.exists():
            time.sleep(0.01)
        getattr(far, fault)()

    marker = tmp_path / "paused"
    on_shard(table, 1, lambda shard: pause_in(method, marker, shard))
    threading.Thread(target=strike, daemon=True).start()
    assert_lost(lambda: train(table, [4]) if method == "update" else table.save(tmp_path))
    assert contents(st.load(tmp_path)) == local(3)
    start = time.monotonic()
    table.restore(tmp_path)
    print(f"restored in {time.monotonic() - start:.0f} s")
    assert far.address not in table.epmap
    if fault == "cut":  # the old shard comes back, and must do no harm
        far.heal()
    train(table, range(3, 6)).save(tmp_path, incremental=True)
    assert contents(table) == contents(st.load(tmp_path)) == local(6)
