"""A call that runs out of memory is whole or absent, at whichever allocation that happens."""

import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import sparsetable as st
from sparsetable._store.whole import whole
from tests.faults.scenes import SCENES
from tests.helpers import run_python

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="steers glibc's malloc")
needs_sound_python = pytest.mark.skipif(
    sys.version_info >= (3, 12), reason="Python itself crashes if a function or dict cannot be made"
)
WITH_FILES = ["save", "refresh", "refresh in full"]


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
@needs_sound_python
@pytest.mark.measures_memory
def test_any_allocation_may_fail(failing_malloc):
    scenes = [name for name in SCENES if name not in WITH_FILES]
    variables = {"LD_PRELOAD": failing_malloc, "PYTHONMALLOC": "malloc"}
    assert min(errors_in("failing_each_allocation", 24, scenes, **variables)) > 0


@needs_glibc
@needs_sound_python
@pytest.mark.measures_memory
def test_any_allocation_but_a_small_objects_may_fail_among_files(failing_malloc):
    assert min(errors_in("failing_each_allocation", 24, WITH_FILES, LD_PRELOAD=failing_malloc)) > 0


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


def test_an_error_after_the_change_says_not_to_repeat_the_call():
    table = st.SparseTable(1)

    def fail():
        raise MemoryError

    with pytest.raises(MemoryError, match="took effect"):
        whole(table._store, lambda: table.add(1, 1), fail)
    assert table[1] == 1
