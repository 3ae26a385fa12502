"""Makes each scene's call run out of memory at every point in turn.

test_memory.py runs a quick part of this. For the rest, set the variables that it does, and run
python -m tests.faults.out_of_memory METHOD ROWS [SCENE...]
"""

import ctypes
import itertools
import resource
import sys
import tempfile
from pathlib import Path

import sparsetable as st
from sparsetable._store.cpu import recycle
from tests.faults.scenes import SCENES, Stage, without_fsync


def failing_each_allocation(stage):
    """Yields each attempt's error. It needs failing_malloc.c."""
    countdown, failures = (
        ctypes.c_long.in_dll(ctypes.CDLL(None), name) for name in ("countdown", "failures")
    )
    for number in itertools.count(1):
        stage.reset()
        error, failures.value, countdown.value = None, 0, number
        try:
            stage.play()
        except Exception as raised:
            error = raised
        countdown.value = 0
        if not failures.value:
            return
        yield error


def under_rising_caps(stage):
    """Yields each attempt's error, with ever more address space to spare, until there is none."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    for spare in (int(2**14 * 1.5**turn) for turn in itertools.count()):
        stage.reset()
        recycle.release()
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + spare, limits[1]))
        error = None
        try:
            stage.play()
        except MemoryError as raised:
            error = raised
        resource.setrlimit(resource.RLIMIT_AS, limits)
        yield error
        if error is None:
            return


def sweep(method, size, scenes):
    st.set_num_threads(1)  # OpenMP ends the process if it cannot start a thread
    for scene in scenes:
        with tempfile.TemporaryDirectory() as root, without_fsync():
            stage, attempts, refusals = Stage(Path(root), size, scene, modest=True), 0, 0
            for error in method(stage):
                attempts += 1
                try:
                    took_place = stage.check()
                    assert took_place or error, "the call was lost in silence"
                except Exception as fault:
                    fault.add_note(f"in attempt {attempts} of {scene}")
                    raise fault from error
                refusals += error is not None
            print(f"{scene}: {attempts} attempts, {refusals} errors")


if __name__ == "__main__":
    sweep(globals()[sys.argv[1]], int(sys.argv[2]), sys.argv[3:] or SCENES)
