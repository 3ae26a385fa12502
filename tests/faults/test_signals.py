"""Which blocks hold signal handlers back."""

import _signal
import _thread
import faulthandler
import os
import signal
import threading
import time
from contextlib import nullcontext

import pytest

from sparsetable._store.lock import Lock
from sparsetable._store.signals import handle_signals, uninterrupted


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


def test_handlers_run_where_a_block_allows_it_and_wait_again_afterwards(handled):
    with uninterrupted(), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            handle_signals()
        send()
        assert not handled
    assert handled == [1]


def test_a_simulated_interrupt_waits_too():
    reached = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        _thread.interrupt_main()
        reached.append(time.sleep(0))
    assert reached


def test_the_private_module_is_what_signal_wraps(handled):
    for number in signal.valid_signals():
        assert _signal.getsignal(number) == signal.getsignal(number)


def test_handlers_are_as_before_after_a_block_unless_it_set_one(handled):
    before = signal.getsignal(signal.SIGUSR1)
    with uninterrupted():
        pass
    assert signal.getsignal(signal.SIGUSR1) is before
    with uninterrupted():
        saved = signal.signal(signal.SIGUSR1, print)
    assert signal.signal(signal.SIGUSR1, saved) is print
    send()
    assert handled == [1]


def test_a_handler_that_was_installed_in_c_stays(handled, tmp_path):
    with open(tmp_path / "stacks", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        with uninterrupted():
            send()
        send()
        faulthandler.unregister(signal.SIGUSR1)
    assert ((tmp_path / "stacks").read_text().count("in send"), handled) == (2, [1, 1])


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


@pytest.mark.parametrize("in_handler", [False, True])
def test_a_handler_that_another_has_just_set_waits_too(handled, in_handler):
    """As in programs whose second Ctrl-C does more than the first."""
    second, seen = signal.getsignal(signal.SIGUSR1), []

    def write():
        with Lock().writing:
            send()
            seen.extend(handled)

    def first(*_):
        signal.signal(signal.SIGUSR1, second)
        if in_handler:
            write()

    signal.signal(signal.SIGUSR1, first)
    with uninterrupted():
        send()
        handle_signals()
        if not in_handler:
            write()
    assert (seen, handled) == ([], [1])
    assert signal.getsignal(signal.SIGUSR1) is second
