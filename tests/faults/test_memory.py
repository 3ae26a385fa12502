"""A call that runs out of memory is whole or absent, at whichever allocation that happens."""

import platform
import subprocess
import sysconfig
from pathlib import Path

import pytest

import sparsetable as st
from sparsetable._backend import eviction
from tests.faults.scenes import SCENES
from tests.helpers import run_python

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="steers glibc's malloc")


@pytest.fixture(scope="module")
def failing_malloc(tmp_path_factory):
    library = tmp_path_factory.mktemp("malloc") / "failing_malloc.so"
    source = Path(__file__).with_name("failing_malloc.c")
    compiler = sysconfig.get_config_var("CC").split()
    subprocess.run([*compiler, "-shared", "-fPIC", source, "-o", library], check=True)
    return str(library)


def errors_in(method, size, scenes, **variables):
    """How many attempts raised, for each scene. The sweep itself checks the table after each."""
    code = f"from tests.faults.out_of_memory import *; sweep({method}, {size}, {scenes})"
    return [int(line.split()[-2]) for line in run_python(code, **variables).splitlines()]


@needs_glibc
@pytest.mark.measures_memory
def test_any_arrays_allocation_may_fail(failing_malloc):
    assert (
        min(errors_in("failing_each_allocation", 24, list(SCENES), LD_PRELOAD=failing_malloc)) > 0
    )


@needs_glibc
@pytest.mark.measures_memory
def test_a_mapped_column_or_index_may_fail_to_grow(failing_malloc):
    scenes = ["set", "update"]
    assert min(errors_in("failing_each_allocation", 60_000, scenes, LD_PRELOAD=failing_malloc)) > 0


@needs_glibc
@pytest.mark.measures_memory
def test_a_real_cap_may_be_reached():
    scenes = ["bounded update", "max_rows", "erase", "refresh"]
    variables = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_ARENA_MAX": "1"}
    assert min(errors_in("under_rising_caps", 8000, scenes, **variables)) > 0


@needs_glibc
@pytest.mark.measures_memory
def test_insert_needs_no_memory_once_it_has_written():
    code = """
        import resource, numpy as np, sparsetable as st

        st.set_num_threads(1)
        table, keys = st.EmbeddingTable(1, max_rows=10), np.arange(1 << 20) % 5
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        # The callback runs just after the write, and leaves no memory to be had.
        table.on_evict = lambda *_: resource.setrlimit(resource.RLIMIT_AS, (used, -1))
        table.insert(range(10, 20))
        slots = table.insert(keys)
        assert resource.getrlimit(resource.RLIMIT_AS)[0] == used
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert np.array_equal(table.keys()[slots], keys)
    """
    run_python(code)


def test_what_a_vast_call_has_no_memory_to_evict_goes_with_the_next_write(monkeypatch):
    gone = []
    table = st.EmbeddingTable(1, max_rows=4, on_evict=lambda keys, _: gone.extend(keys))
    table.insert([-1, -2])

    def lowest(store, count, order, spared=None):
        if spared is None:
            raise MemoryError
        return real(store, count, order, spared)

    with monkeypatch.context() as patch:
        real = eviction.lowest
        patch.setattr(eviction, "lowest", lowest)
        table.set(range(10), 1)
    assert (sorted(gone), sorted(table)) == ([-2, -1], list(range(10)))
    table.set(10, 1)
    assert (len(table), sorted([*gone, *table])) == (4, list(range(-2, 11)))
