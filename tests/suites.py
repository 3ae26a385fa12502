"""Divides the tests between `make test` and `make test-slow`.

A test is quick unless something here says otherwise, so each is in just one of the two. Quick tests
may use only the packages of the extra `test`. Without --suite, pytest runs both.
"""

import re
import sys
from pathlib import Path

import pytest

# The quick suite does not import these, so they may import anything.
SLOW_PATHS = [
    Path(__file__).parent / name
    for name in [
        "checkpoints/test_urls.py",
        "distributed",
        "faults/test_memory.py",
        "gpu",
        "pytorch/test_compile.py",
        "pytorch/test_dcp.py",
        "pytorch/test_ddp.py",
        "pytorch/test_frameworks.py",
        "pytorch/test_shard.py",
    ]
]
SLOW_FIXTURES = {"new_sharded", "s3"}
SLOW_STORES = {"sharded", "cuda", "emulated", "cuda over host", "emulated over host"}


def slow_if(condition, value, id=None):
    return pytest.param(value, marks=[pytest.mark.slow] if condition else [], id=id)


def as_program(path, code):
    """A page of the manual as a parameter. It is slow if it starts a framework or a cluster."""
    is_heavy = re.search(r"^(import|from) \S*(torch|distributed|faiss|onnx)", code, re.M)
    return slow_if(is_heavy, path, path.name.partition(".")[0])


def is_in_slow_path(path):
    return any(path.is_relative_to(each) for each in SLOW_PATHS)


def is_slow(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else []
    return (
        item.get_closest_marker("slow") is not None
        or is_in_slow_path(item.path)
        or not SLOW_FIXTURES.isdisjoint(item.fixturenames)
        or any(isinstance(each, str) and each in SLOW_STORES for each in parameters)
    )


def pytest_addoption(parser):
    parser.addoption("--suite", choices=["quick", "slow"], help="run that part, with its packages")


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("suite") == "quick" and is_in_slow_path(collection_path)) or None


def pytest_collection_modifyitems(config, items):
    if suite := config.getoption("suite"):
        wants_slow = suite == "slow"
        config.hook.pytest_deselected(items=[i for i in items if is_slow(i) != wants_slow])
        items[:] = [item for item in items if is_slow(item) == wants_slow]


def forbid_missing_packages(report, config):
    """A suite installs what it needs, so what `importorskip` would skip is lost to both."""
    if config.getoption("suite") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        is_not_offered = "'cupy'" in reason and sys.platform != "linux"
        if reason.startswith("could not import") and not is_not_offered:
            report.outcome = "failed"
            report.longrepr = f"{reason}. Add it to an extra, or mark the test slow."
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return forbid_missing_packages((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return forbid_missing_packages((yield), item.config)
