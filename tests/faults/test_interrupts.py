"""A signal handler that raises leaves no call half done and no lock held, wherever it strikes."""

import contextlib
import ctypes
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import sparsetable as st
from sparsetable._checkpoint.folder import Folder
from sparsetable._checkpoint.saving import Lineage, Saving
from tests.faults.scenes import SCENES, Stage, without_fsync
from tests.suites import slow_if

# These only read and convert, so a signal in them is like one at their call.
PURE = {"manifest", "npy", "_checks", "config", "_arrays", "optim", "init"}
WATCHED = {str(path) for path in Path(st.__file__).parent.rglob("*.py") if path.stem not in PURE}
WATCHED.add(contextlib.__file__)
ON_DISK = {"save", "refresh", "refresh in full", "spilled update"}  # which take seconds


class Send:
    """Python looks for signals after a call but not after a subscript, so this one stays pending.

    It is then handled at the next place where the traced code would handle a real one.
    """

    __getitem__ = staticmethod(ctypes.PyDLL(None)["raise"])


def traced(job, target=None):
    """Run `job`, with SIGINT sent at the place `target`. Returns the places on the way."""
    places, send, number = {}, Send(), int(signal.SIGINT)

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in WATCHED:
            return None
        place = frame.f_code, frame.f_lasti, event
        places[place] = None
        if place == target:
            sys.settrace(None)
            send[number]
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        job()
    finally:
        sys.settrace(before)
    return list(places)


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning"
)  # a file that was just opened, and is dropped
@pytest.mark.parametrize("scene", [slow_if(name in ON_DISK, name) for name in SCENES])
def test_an_interrupted_call_is_whole_or_absent(scene, tmp_path):
    with without_fsync():
        stage, outcomes = Stage(tmp_path, 24, scene), set()
        stage.reset()
        for place in traced(stage.play):
            stage.reset()
            try:
                assert place not in traced(stage.play, place), "the interrupt was lost"
            except KeyboardInterrupt:  # its traceback keeps alive whatever was not cleaned up
                try:
                    outcomes.add(stage.check())
                except AssertionError as error:
                    error.add_note(f"the signal came at {place}")
                    raise error from None
    assert True in outcomes


def test_a_save_can_be_interrupted_between_its_writes(tmp_path, monkeypatch):
    table, written = st.SparseTable(2), []
    table[[1, 2]] = 1

    def write(descriptor, data):
        written.append(len(data))
        signal.raise_signal(signal.SIGINT)
        return len(data)

    monkeypatch.setattr("os.write", write)
    with pytest.raises(KeyboardInterrupt):
        table.save(tmp_path)
    assert len(written) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("held", ["folder", "table"])
def test_a_save_can_be_interrupted_while_it_waits(held, tmp_path):
    table, inside, done = st.SparseTable(2), threading.Event(), threading.Event()

    def hold_and_interrupt():
        with Saving(Folder.at(tmp_path), Lineage()) if held == "folder" else table._backend.frozen:
            inside.set()
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            done.wait(30)
            inside.clear()

    signal.siginterrupt(signal.SIGINT, False)  # as importing Polars does
    threading.Thread(target=hold_and_interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        inside.wait()
        table.save(tmp_path)
    signal.siginterrupt(signal.SIGINT, True)
    assert inside.is_set()
    done.set()
    table.save(tmp_path)


def test_a_save_refuses_rows_that_a_handler_changed_under_it(tmp_path, monkeypatch):
    table = st.SparseTable(2)
    table[[1, 2]] = 1
    table.save(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="changed during"):
        patch.setattr("sparsetable._checkpoint.folder.File.write", lambda *_: table.add(1, 1))
        table.save(tmp_path)
    assert st.load(tmp_path)[1].tolist() == [1, 1]
