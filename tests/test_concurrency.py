import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import sparsetable as st
from sparsetable._store.futures import side_by_side
from sparsetable._store.lock import Lock

KEYS = np.arange(20_000)
ONES = np.ones((len(KEYS), 8), np.float32)


def counter():
    """A table in which, between calls, every element of KEYS' rows equals its step."""
    return st.EmbeddingTable(8, optimizer=st.optim.SGD(1), init=st.init.Constant(0))


@contextmanager
def in_background(*jobs):
    """Repeat each job on a thread of its own. An error sets the event, and is raised at the end."""
    stop = threading.Event()

    def repeat(job):
        try:
            while not stop.is_set():
                job()
        finally:
            stop.set()

    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(repeat, job) for job in jobs]
        try:
            yield stop
        finally:
            stop.set()
    for future in futures:
        future.result()


def test_readers_see_whole_steps_and_starve_no_writer():
    table = counter()

    def read():
        assert np.ptp(table.lookup(KEYS)) == 0
        assert np.ptp(table.pool(KEYS.reshape(-1, 4))) == 0

    def copy():
        twin = table.copy()
        assert (twin[KEYS] == twin.step).all()

    def churn():
        table.insert(KEYS + 10**6)
        table.erase(KEYS + 10**6)
        table.shrink()

    with in_background(read, read, copy, churn), ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: table.update(KEYS, -ONES), range(60)))
    assert (table[KEYS] == 60).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_writers_to_a_bounded_table_lose_none_of_its_counts():
    table = st.EmbeddingTable(4, max_rows=100_000, evict="lfu")

    def write(first):
        for start in range(first, first + 40_000, 50):
            table.insert(np.arange(start, start + 50))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(0, 160_000, 40_000)))
    counters = table._backend.counters
    assert counters.writes == counters.admitted == len(table) + counters.evicted == 160_000
    assert len(table) <= 100_000


def test_a_child_forked_during_training_has_a_whole_table():
    table = counter()
    with in_background(lambda: table.update(KEYS, -ONES), lambda: table.lookup(KEYS), table.keys):
        for _ in range(15):
            child = os.fork()
            if not child:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    table.update(KEYS, -ONES)
                    os._exit(0 if (table[KEYS] == table.step).all() else 1)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0


def enters(hold):
    """Start a thread that takes `hold`; the event says that it got in."""
    inside = threading.Event()

    def run():
        with hold:
            inside.set()

    threading.Thread(target=run, daemon=True).start()
    return inside


@pytest.mark.parametrize(
    ("held", "admitted"),
    [("reading", {"reading", "frozen"}), ("frozen", {"reading"}), ("writing", set())],
)
@pytest.mark.parametrize("wanted", ["reading", "frozen", "writing"])
def test_who_may_enter_together(held, admitted, wanted):
    lock = Lock()
    with getattr(lock, held), getattr(lock, held):
        inside = enters(getattr(lock, wanted))
        assert inside.wait(30 if wanted in admitted else 0.05) == (wanted in admitted)
    assert inside.wait(30)


def test_no_reader_overtakes_a_waiting_writer():
    lock, order = Lock(), []

    def enter(mode):
        with getattr(lock, mode):
            order.append(mode)

    with ThreadPoolExecutor(2) as pool, lock.reading:
        pool.submit(enter, "writing")
        assert any(not enters(lock.reading).wait(0.1) for _ in range(10_000))
        pool.submit(enter, "reading")
    assert order == ["writing", "reading"]


def test_a_frozen_table_is_read_while_a_writer_waits():
    lock = Lock()
    with lock.frozen:
        writer = enters(lock.writing)
        time.sleep(0.05)
        assert enters(lock.reading).wait(30)
    assert writer.wait(30)


@pytest.mark.parametrize(
    ("held", "wanted"), [("writing", "reading"), ("frozen", "writing"), ("reading", "writing")]
)
def test_an_interrupted_wait_leaves_the_lock_usable(held, wanted):
    lock, inside, done = Lock(), threading.Event(), threading.Event()

    def hold_and_interrupt():
        with getattr(lock, held):
            inside.set()
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            done.wait()

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=hold_and_interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        inside.wait()
        getattr(lock, wanted).__enter__()
    signal.signal(signal.SIGUSR1, before)
    done.set()
    assert enters(lock.writing).wait(30)


@pytest.mark.parametrize("room", [0, 1, 3])
def test_jobs_side_by_side_are_waited_for_however_few_threads_can_start(monkeypatch, room):
    def start(thread, real=threading.Thread.start):
        if next(started) >= room:
            raise RuntimeError("can't start new thread")
        real(thread)

    started, done = iter(range(9)), []
    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda: 1 / 0, [lambda: done.append(time.sleep(0.05))] * 3)
    assert len(done) == room
