"""Which blocks hold signal handlers back."""

import os
import signal
import threading
import time
from contextlib import nullcontext

import pytest

from sparsetable._store.lock import Lock
from sparsetable._store.signals import interruptible, uninterrupted


@pytest.fixture
def handled():
    """Grows each time that SIGUSR1 is handled."""
    calls = []
    before = signal.signal(signal.SIGUSR1, lambda *_: calls.append(1))
    yield calls
    signal.signal(signal.SIGUSR1, before)


def send():
    signal.raise_signal(signal.SIGUSR1)


def in_thread(job):
    thread = threading.Thread(target=job)
    thread.start()
    thread.join()


@pytest.mark.parametrize("sender", [send, lambda: in_thread(send)])
def test_a_handler_waits_for_the_outermost_block(handled, sender):
    with Lock().writing:
        with uninterrupted():
            sender()
        assert not handled
    assert handled == [1]


def test_a_long_hold_can_be_interrupted_and_a_read_ends_first(handled):
    with Lock().frozen:
        send()
        assert handled == [1]
    with Lock().reading:
        send()
        assert handled == [1]
    assert handled == [1, 1]


def test_a_second_signal_is_handled_although_the_first_raised(handled):
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        send()
    for _ in range(10):
        pass
    assert handled == [1]


@pytest.mark.parametrize("wanted", ["reading", "frozen", "writing"])
@pytest.mark.parametrize("held", ["reading", "frozen", "writing"])
@pytest.mark.timeout(30)
def test_a_handler_gets_the_lock_that_its_thread_is_waiting_for(held, wanted):
    lock, inside, began, got = Lock(), threading.Event(), threading.Event(), []

    def handler(*_):
        began.set()
        with lock.writing:
            got.append(1)

    def hold():
        with getattr(lock, held):
            inside.set()
            time.sleep(0.03)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            began.wait()

    before, holder = signal.signal(signal.SIGUSR1, handler), threading.Thread(target=hold)
    holder.start()
    inside.wait()
    with getattr(lock, wanted):
        pass
    holder.join()
    signal.signal(signal.SIGUSR1, before)
    assert got == [1]
    in_thread(lambda: lock.writing.__enter__())  # nothing is left held


@pytest.mark.parametrize("early", [False, True])
def test_handlers_run_in_an_interruptible_block_and_wait_again_after_it(handled, early):
    with uninterrupted(), uninterrupted():
        with pytest.raises(KeyboardInterrupt):
            if early:
                signal.raise_signal(signal.SIGINT)
            with interruptible():
                signal.raise_signal(signal.SIGINT)
                pytest.fail("the handler waited")
        send()
        assert not handled
    assert handled == [1]


def test_a_write_on_another_thread_holds_no_handler_back(handled):
    inside, done = threading.Event(), threading.Event()

    def write():
        with Lock().writing:
            inside.set()
            done.wait()

    threading.Thread(target=write, daemon=True).start()
    inside.wait()
    send()
    seen = handled.copy()
    done.set()
    assert seen == [1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("where", [lambda job: job(), in_thread])
def test_a_child_forked_inside_a_block_handles_and_defers_its_own_signals(handled, where):
    statuses = []

    def fork():
        if not (child := os.fork()):
            seen = []
            for block in nullcontext, uninterrupted, nullcontext:
                with block():
                    send()
                    seen.append(len(handled))
            os._exit(seen != [1, 1, 3])
        statuses.append(os.waitpid(child, 0)[1])

    with uninterrupted():
        where(fork)
    assert statuses == [0]


def test_a_frozen_hold_that_is_dropped_lets_writers_in():
    lock = Lock()
    lock.frozen.__enter__()
    writer = threading.Thread(target=lambda: lock.writing.__enter__(), daemon=True)
    writer.start()
    writer.join(30)
    assert not writer.is_alive()
