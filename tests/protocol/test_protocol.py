"""The shards' protocol, under seeded orders of messages, repeats and deaths. It needs no Ray.

Each handle adds 1 to its own column of every row, so the rows tell how often each write was done.
SPARSETABLE_SEEDS runs more seeds.
"""

import os
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import sparsetable as st
from sparsetable._checkpoint.folder import Folder
from sparsetable._checkpoint.manifest import read_manifest
from sparsetable._shards.checkpoints import read_into_shards
from sparsetable._shards.messages import PartialWriteError, ShardLostError
from tests.helpers import run_python
from tests.protocol.network import TIMEOUT, Network, pause

HANDLES, SHARDS, WRITES = 3, 3, 6
KEYS = np.arange(12)
CONFIG = st.EmbeddingTable(
    HANDLES + 1, optimizer=st.optim.SGD(1), init=st.init.Constant(0)
)._backend.config
each_seed = pytest.mark.parametrize("seed", range(int(os.environ.get("SPARSETABLE_SEEDS", 10))))
pytestmark = pytest.mark.filterwarnings("ignore:a trainer died or stalled")


def start(network):
    """A handle for each trainer."""
    return network.run(lambda: [network.create(), *map(network.connect, range(1, HANDLES))])[0]


def write(table, number, kind="step"):
    """A "large" step cannot be proved safe, and so goes through a lease."""
    rows = np.zeros((len(KEYS), HANDLES + 1), np.float32)
    rows[:, number] = 1
    if kind == "large":
        rows[:, -1] = 1e36
    table.add(KEYS, rows) if kind == "add" else table.update(KEYS, -rows)


def counts_of(rows):
    """How often each handle's writes were done, which must be equally often to every row."""
    assert len(np.unique(rows[:, :HANDLES], axis=0)) <= 1, rows
    return rows[0, :HANDLES].tolist() if len(rows) else [0] * HANDLES


def any_kind(network):
    return network.random.choice(["step", "step", "add", "large"])


def restore(table, path):
    with table._backend.session.opening():
        read_into_shards(table._backend, read_manifest(Folder.at(path)), verify=True)


def busy(network, table, number, path):
    """Write, and look at the whole table now and then. Returns its steps."""
    steps = 0
    for done in range(1, WRITES + 1):
        write(table, number, kind := any_kind(network))
        steps += kind != "add"
        if (chance := network.random.random()) < 0.3:
            assert counts_of(table.values())[number] == done
        elif chance < 0.4:
            table.save(path / str(number), incremental=True)
            assert counts_of(st.load(path / str(number)).values())[number] == done
    return steps


@each_seed
def test_each_write_is_done_once_and_a_copy_is_of_one_moment(seed, tmp_path):
    with Network(seed, CONFIG, SHARDS, repeats=0.2) as network:
        tables = start(network)
        steps = network.run(*(partial(busy, network, t, i, tmp_path) for i, t in enumerate(tables)))
        assert counts_of(*network.run(tables[0].values)) == [WRITES] * HANDLES
        assert {host.shard.rows.backend.step for host in network.hosts} == {sum(steps)}


def test_the_protocol_imports_no_ray():
    assert (
        run_python("import sys, tests.protocol.network; print('ray' in sys.modules)") == "False\n"
    )


def test_a_seed_decides_the_whole_run(tmp_path):
    def log(seed, name):
        with Network(seed, CONFIG, SHARDS, repeats=0.2) as network:
            tables = enumerate(start(network))
            network.run(*(partial(busy, network, t, i, tmp_path / name) for i, t in tables))
            return network.log

    assert log(0, "a") == log(0, "b") != log(1, "c")


@each_seed
def test_trainers_take_each_step_together_or_all_refuse_it(seed):
    def train(table, number):
        refused = []
        for step in range(WRITES):
            try:
                if step == 3:  # neither part overflows, but their sum does, and on one shard only
                    table.update(KEYS[:1], np.full((1, HANDLES + 1), 2e38))
                else:
                    write(table, number, network.random.choice(["step", "step", "large"]))
            except FloatingPointError:
                refused.append(step)
            if network.random.random() < 0.3:
                assert set(counts_of(table.values())) == {step + 1 - len(refused)}
        return refused

    with Network(seed, CONFIG, SHARDS, HANDLES, repeats=0.2) as network:
        tables = start(network)
        assert network.run(*map(partial, [train] * HANDLES, tables, range(HANDLES))) == [[3]] * 3
        assert counts_of(*network.run(tables[0].values)) == [WRITES - 1] * HANDLES


def assert_whole_or_told(network, table, path):
    """The rows that a save gives; or None, if it refuses them as those of a partial write."""

    def save():
        with suppress(PartialWriteError):
            table.save(path)
            return counts_of(st.load(path).values())

    return network.run(save)[0]


@each_seed
@pytest.mark.parametrize("trainers", [None, HANDLES])
def test_a_handle_that_dies_leaves_its_write_whole_or_absent_or_reported(seed, trainers, tmp_path):
    def train(table, number):
        with suppress(*[TimeoutError, PartialWriteError] if trainers else ()):
            for _ in range(WRITES):
                kinds = ["step", "large"] if trainers else ["step", "add", "large"]
                write(table, number, network.random.choice(kinds))
                done[number] += 1

    with Network(seed, CONFIG, SHARDS, trainers, repeats=0.1) as network:
        tables, done = start(network), [0] * HANDLES
        tables[2]._backend.session.transport.sends_left = network.random.randrange(70)
        network.run(*map(partial, [train] * HANDLES, tables, range(HANDLES)))
        counts = assert_whole_or_told(network, tables[0], tmp_path)
        if counts is None:
            assert len(np.unique(network.run(tables[0].values)[0], axis=0)) > 1
        else:
            assert counts[:2] == done[:2] and counts[2] - done[2] in (0, 1)
        assert trainers or done[:2] == [WRITES] * 2


@each_seed
def test_a_shard_that_dies_is_reported_and_the_last_save_restores_all(seed, tmp_path):
    def train(table, number):
        with pytest.raises(ShardLostError):
            while True:
                write(table, number, any_kind(network))
                if number == 0:
                    table.save(tmp_path, incremental=True)
        assert network.time() < death + 2 * TIMEOUT

    with Network(seed, CONFIG, SHARDS, repeats=0.1) as network:
        tables = start(network)
        network.run(partial(tables[0].save, tmp_path))
        death = network.time() + network.random.uniform(0, 3 * TIMEOUT)
        network.call_at(death, network.random.choice(network.hosts).die)
        network.run(*map(partial, [train] * HANDLES, tables, range(HANDLES)))
        saved = counts_of(st.load(tmp_path).values())
        tables[1]._backend.session.transport.doomed_replacements = seed % 2
        network.run(partial(restore, tables[1], tmp_path))
        network.run(*map(partial, [write] * HANDLES, tables, range(HANDLES)))
        assert counts_of(*network.run(tables[2].values)) == [count + 1 for count in saved]


@each_seed
def test_late_messages_never_do_a_write_twice_or_tear_one_unseen(seed, tmp_path):
    def train(table, number):
        """After an error it makes the same call again, as the manual says."""
        for _ in range(WRITES):
            kind = any_kind(network)
            while True:
                try:
                    write(table, number, kind)
                    break
                except PartialWriteError:
                    return
                except (ShardLostError, TimeoutError):
                    pause(network.random.uniform(0, TIMEOUT))

    with Network(seed, CONFIG, SHARDS, repeats=0.1) as network:
        tables, network.stalls = start(network), 0.02
        network.run(*map(partial, [train] * HANDLES, tables, range(HANDLES)))
        network.stalls = 0
        assert assert_whole_or_told(network, tables[0], tmp_path) in ([WRITES] * HANDLES, None)
        assert network.run(tables[0].values)[0][:, :HANDLES].max() <= WRITES
