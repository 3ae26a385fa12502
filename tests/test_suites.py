"""No test falls between `make test` and `make test-slow`."""

import pytest

from tests.suites import SLOW_PATHS

TESTS = """
import pytest

@pytest.fixture
def s3(): pass

def test_plain(): pass

@pytest.mark.slow
def test_marked(): pass

def test_fixture(s3): pass

@pytest.mark.parametrize("store", ["cpu", "sharded", "emulated"])
def test_store(store): pass
"""


def run(pytester, suite):
    plugins = "-p", "tests.suites", "--disable-plugin-autoload", "-o", "markers=slow"
    return pytester.inline_run(*plugins, "--continue-on-collection-errors", "--suite", suite)


def test_each_test_is_in_one_suite(pytester):
    pytester.makepyfile(TESTS)
    quick, slow = (
        [report.head_line for report in run(pytester, suite).listoutcomes()[0]]
        for suite in ("quick", "slow")
    )
    assert quick == ["test_plain", "test_store[cpu]"]
    assert slow == ["test_marked", "test_fixture", "test_store[sharded]", "test_store[emulated]"]


def test_a_missing_package_fails_and_another_skip_stays(pytester):
    pytester.makepyfile(
        test_module="import pytest; pytest.importorskip('not_installed')",
        test_function="""
            import pytest
            def test_package(): pytest.importorskip("not_installed")
            def test_hardware(): pytest.skip("needs a GPU")
        """,
    )
    run(pytester, "quick").assertoutcome(skipped=1, failed=2)


@pytest.mark.parametrize("path", SLOW_PATHS, ids=lambda path: path.name)
def test_the_slow_paths_exist(path):
    assert path.exists()
