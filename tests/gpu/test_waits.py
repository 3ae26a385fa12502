"""How often a call makes the host wait for the GPU, and how often a step reads its gradient."""

import itertools
from functools import partial

import numpy as np
import pytest

import sparsetable as st
from sparsetable._store.base import Gradient
from tests.gpu.devices import SeenFromTheHost, pair
from tests.gpu.probes import Allocator, count_waits
from tests.helpers import contents, each_optimizer


def test_lookup_and_pool_do_not_wait_for_the_gpu(gpu):
    table, host = st.EmbeddingTable(8, device=gpu.name, padding_key=0), np.arange(100)
    table.insert(np.arange(50))

    def read():
        for keys in host, gpu.put(host), gpu.put(host.astype(np.int32)):
            table.lookup(keys, out=table[keys])
            table.index(keys), table.has_key(keys)
            table.pool(keys.reshape(10, 10), mode="max")
            table.pool(keys, [0, 30, 100], mode="mean", weights=gpu.put(np.ones(100)))

    read()
    assert count_waits(gpu, read) == 0
    assert count_waits(gpu, lambda: table.lookup(host[:50], missing="error")) > 0


def batches(size=600):
    """Each has hot keys, keys that the last ones had, and new keys."""
    for step in itertools.count():
        rng = np.random.default_rng(step)
        keys = np.where(rng.random(size) < 0.3, 7, rng.integers(0, 400, size) + 150 * step)
        yield keys, rng.integers(-9, 9, (size, 8)).astype(np.float32) / 8  # sums are exact


POLICIES = {
    "plain": ({}, 1),
    "within its bound": ({"max_rows": 10_000}, 1),
    "admission": ({"admit_after": 2}, 2),
    "lru": ({"max_rows": 500}, 4),
    "lfu": ({"max_rows": 500, "evict": "lfu"}, 4),
    "admission and lru": ({"admit_after": 2, "max_rows": 400}, 5),
}


def warmed(gpu, **settings):
    """Twins that will not grow, which is a wait; and their next batch."""
    tables, given = pair(gpu, 8, **settings), batches()
    for keys, grad in itertools.islice(given, 6):
        for table in tables:
            table.update(keys, grad)
    for log in tables[1]._backend.stores.logs.values():
        with log.store.lock.writing:
            log.store.reserve(len(log.store) + 200)
    return *tables, *next(given)


@pytest.mark.parametrize(("settings", "waits"), POLICIES.values(), ids=POLICIES)
def test_a_step_waits_seldom(gpu, settings, waits):
    here, there, keys, grad = warmed(gpu, optimizer=st.optim.Adagrad(0.1), **settings)
    given, before = (gpu.put(keys), gpu.put(grad)), here.stats()
    assert count_waits(gpu, lambda: there.table.update(*given)) == waits
    here.update(keys, grad)
    assert here.stats()["admitted"] > before["admitted"]
    assert (here.stats()["evicted"] > before["evicted"]) == (waits > 2)
    assert contents(there) == contents(here)
    assert there.keys().tolist() == here.keys().tolist()


@each_optimizer
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_ordinary_step_is_proved_safe_and_not_tried(gpu, optimizer, dtype):
    _, there, keys, grad = warmed(gpu, optimizer=optimizer, dtype=dtype)
    assert count_waits(gpu, lambda: there.table.update(keys, grad)) == 1


@pytest.mark.parametrize("settings", [each for each, _ in POLICIES.values()], ids=POLICIES)
def test_a_step_reads_its_gradient_once(gpu, monkeypatch, settings):
    here, there, keys, grad = warmed(gpu, optimizer=st.optim.Adagrad(0.1), **settings)
    from sparsetable._store.cuda.kernels import Module

    rows, readers, bind = gpu.put(grad), [], Module.bind

    def has_rows(given):
        if isinstance(given, gpu.xp.ndarray):
            return given.data.ptr == rows.data.ptr
        return isinstance(given, tuple) and any(map(has_rows, given))

    def watched(module, name, work, *arguments):
        readers.extend([name] * has_rows(arguments))
        return bind(module, name, work, *arguments)

    monkeypatch.setattr(Module, "bind", watched)
    step = there._backend.prepare(Gradient(gpu.put(keys), rows))
    with gpu.xp.cuda.Device(gpu.number):
        rows.fill(np.nan)
    there._backend.commit(step)
    assert readers == ["sum_later_pieces", "sum_and_measure"]  # which share out the terms
    here.update(keys, grad)
    assert contents(there) == contents(here)


def test_a_collections_step_waits_once_and_is_refused_whole(gpu):
    def new(device):
        settings = {"optimizer": st.optim.Adagrad(0.1), "capacity": 999, "device": device}
        tables = {name: st.EmbeddingTable(4, seed=1, **settings) for name in "abc"}
        features = {"a": "a", "b": "b", "c": st.Feature("c", "mean"), "d": st.Feature("a", "max")}
        return st.TableCollection(tables, features)

    here, there, rng = new("cpu"), new(gpu.name), np.random.default_rng(0)
    for step in range(3):
        batch = {name: rng.integers(0, 99 * (step + 1), (50, 3)) for name in "abcd"}
        here.update_pooled(batch, grad := rng.standard_normal((50, 16), np.float32))
        waits = count_waits(gpu, partial(there.update_pooled, batch, gpu.put(grad)))
        assert waits == 1 or not step
    grad[9, 9] = np.inf
    with pytest.raises(FloatingPointError, match="the table 'c'"):
        there.update_pooled(batch, grad)
    for name in here:
        assert contents(SeenFromTheHost(there[name])) == contents(here[name])


def test_a_collection_names_its_table_that_cannot_step(gpu):
    learns = st.EmbeddingTable(1, optimizer=st.optim.SGD(1), device=gpu.name)
    tables = st.TableCollection({"a": learns, "b": st.SparseTable(1, device=gpu.name)})
    with pytest.raises(RuntimeError, match=r"the table 'b'.* no optimizer"):
        tables.update_pooled({"a": [1], "b": [1]}, [[1, 1]])
    assert not len(learns)


def test_a_checked_gradient_is_not_grouped_again(gpu):
    table = st.EmbeddingTable(2, optimizer=st.optim.SGD(1), device=gpu.name, capacity=9)
    table[[1, 2]] = 0
    gradient = Gradient(gpu.put([1, 2, 1]), gpu.put(np.ones((3, 2), np.float32)))
    step = table._backend.prepare(gradient)
    assert count_waits(gpu, lambda: table._backend.commit(step)) == 0
    table.erase(1)  # which moves key 2 to another slot
    table[3] = 0
    table._backend.commit(step)
    assert table[[2, 3]].tolist() == [[-2, -2], [0, 0]]


def test_a_survey_that_a_write_has_overtaken_is_made_again(gpu):
    table = st.EmbeddingTable(1, optimizer=st.optim.SGD(1), device=gpu.name)
    table[[1, 2]], backend = 0, table._backend
    gradient = Gradient(gpu.put([2, 3]), gpu.put(np.ones((2, 1), np.float32)))
    (surveyed,) = backend.device.look_ahead([backend.store], [gradient])
    table.erase(1)
    table[3] = 5
    backend.update(surveyed)
    assert (len(table), table[[2, 3]].tolist()) == (2, [[-1], [4]])


def test_a_huge_batch_is_counted_before_its_sums_get_memory(gpu, monkeypatch):
    here, there = pair(gpu, 256, optimizer=st.optim.SGD(1))
    monkeypatch.setattr("sparsetable._store.cuda.survey.UNCOUNTED_BYTES", 1 << 20)
    bags, grad = np.arange(4000).reshape(2, -1) % 50, np.ones((2, 256), np.float32)
    with gpu.xp.cuda.using_allocator(allocator := Allocator(gpu)):
        for table in here, there:
            table.update_pooled(bags, grad)
    assert allocator.peak < 1 << 20
    assert contents(there) == contents(here)


LARGE = {
    "set": lambda table: table.set([1], 65000),
    "add": lambda table: [table.add([1], 13000) for _ in range(5)],
    "steps": lambda table: [table.update([1], [[-1000] * 4]) for _ in range(65)],
}


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("grow", LARGE.values(), ids=LARGE)
def test_the_bounds_follow_every_write(gpu, grow, copied):
    _, table = pair(gpu, 4, optimizer=st.optim.SGD(1), dtype="float16", init=st.init.Constant(0))
    grow(table)
    before = contents(table := table.copy() if copied else table)
    with pytest.raises(FloatingPointError, match="key 1 "):
        table.update([2, 1], [[-1000] * 4] * 2)
    assert contents(table) == before


@pytest.mark.parametrize("copied", [False, True])
def test_the_bounds_follow_the_optimizers_state(gpu, copied):
    optimizer = st.optim.SGD(1, momentum=0.9)
    _, table = pair(gpu, 4, optimizer=optimizer, dtype="float16", init=st.init.Constant(0))
    table.optimizer.lr = 0
    table.update([1], [[1e6] * 4])
    table = table.copy() if copied else table
    table.optimizer.lr = 1
    with pytest.raises(FloatingPointError, match="key 1 "):
        table.update([1], [[0] * 4])
