"""How much of a GPU's memory a table takes, and what happens when there is no more."""

import itertools
import threading
from contextlib import suppress

import numpy as np
import pytest

import sparsetable as st
from sparsetable._store import get_device
from tests.gpu.devices import pair
from tests.gpu.probes import Allocator, hold, is_held
from tests.helpers import contents


def test_growth_needs_little_more_than_the_final_memory(gpu, small_pages):
    small_pages(1 << 18)
    table = st.EmbeddingTable(32, optimizer=st.optim.Adagrad(), device=gpu.name)
    with gpu.xp.cuda.using_allocator(allocator := Allocator(gpu)):
        for start in range(0, 60_000, 500):
            table.insert(np.arange(start, start + 500))
        assert table.nbytes <= allocator.peak < 1.15 * table.nbytes < 1.15 * 60_000 * (256 + 80)
        table.clear()
    assert allocator.pool.used_bytes() < 4096


CALLS = {
    "set": lambda table, keys: table.set(keys, 1),
    "add": lambda table, keys: table.add(keys, 1),
    "insert": lambda table, keys: table.insert(keys),
    "touch": lambda table, keys: table.touch(keys),
    "update": lambda table, keys: table.update(keys, np.ones((len(keys), 4))),
    "erase": lambda table, keys: table.erase(keys),
    "reserve": lambda table, keys: table.reserve(1000),
    "shrink": lambda table, keys: table.shrink(),
    "clear": lambda table, keys: table.clear(),
    "optimizer": lambda table, keys: setattr(table, "optimizer", st.optim.Adam()),
}


BOUNDED = {"admit_after": 2, "max_rows": 200}


@pytest.mark.parametrize(
    ("name", "settings"), [*((name, {}) for name in CALLS), ("update", BOUNDED)], ids=str
)
def test_running_out_of_memory_loses_nothing(gpu, small_pages, name, settings):
    small_pages(1024)
    expected, start = pair(gpu, 4, optimizer=st.optim.Adagrad(0.1), **settings)
    keys = np.arange(300) // 2 * 3
    for each in expected, start:
        each.insert(np.arange(100))
    before = contents(expected)
    CALLS[name](expected, keys)
    for left in itertools.count():
        table = start.copy()  # a new one, since what a failed call has grown may stay
        with suppress(MemoryError), gpu.xp.cuda.using_allocator(Allocator(gpu, left)):
            CALLS[name](table, keys)
            break
        # `insert` looks up its result once it has written.
        assert contents(table) in ([before, contents(expected)] if name == "insert" else [before])
    assert left or name in ("clear", "shrink")
    assert contents(table) == contents(expected)


@pytest.mark.usefixtures("torch_stream")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_allocation_can_have_what_torch_only_caches(gpu, monkeypatch, call):
    expected, table = pair(gpu, 4, optimizer=st.optim.Adagrad(0.1), admit_after=2, max_rows=120)
    allocator, keys = Allocator(gpu, left=0), np.arange(300) // 2 * 3
    monkeypatch.setattr("torch.cuda.empty_cache", lambda: setattr(allocator, "left", 1))
    with gpu.xp.cuda.using_allocator(allocator):
        for each in expected, table:
            each.insert(np.arange(100))
            call(each, keys)
        assert gpu.xp.cuda.get_allocator() is allocator
    assert allocator.peak
    assert contents(table) == contents(expected)


def test_pages_that_a_reader_joins_last_until_every_stream_is_done_with_them(gpu, small_pages):
    small_pages(1024)
    with gpu.xp.cuda.using_allocator(allocator := Allocator(gpu)), gpu.xp.cuda.Device(gpu.number):
        table = st.EmbeddingTable(64, device=gpu.name)
        table.insert(np.arange(400))
        store, reader = table._backend.store, gpu.xp.cuda.Stream(non_blocking=True)
        with reader:
            table.lookup(keys := gpu.put(np.arange(4)))
            hold(gpu, reader)
            table.lookup(keys)
        before = allocator.pool.used_bytes()
        with store.lock.reading:
            nbytes = store.column("values").nbytes
        assert allocator.pool.used_bytes() >= before + nbytes
        table.insert([1])
        assert not is_held(reader)
        assert allocator.pool.used_bytes() < before + nbytes / 2


@pytest.mark.parametrize("is_in_use", [False, True])
def test_a_call_makes_no_context_on_another_gpu(emulated, monkeypatch, is_in_use):
    table, seen = st.EmbeddingTable(2, optimizer=st.optim.SGD(1), device=emulated.name), []
    monkeypatch.setattr(emulated.machine, "contexts", contexts := {0, 1} if is_in_use else {1})

    def work():
        table.update([1], table.lookup([1]))
        with get_device(emulated.name).active():
            seen.append(emulated.xp.cuda.runtime.getDevice())
        seen.append(emulated.xp.cuda.runtime.getDevice())

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert (seen, contexts) == (([1, 0], {0, 1}) if is_in_use else ([1, 1], {1}))
