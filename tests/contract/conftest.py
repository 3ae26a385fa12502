"""The tests in this folder run on every kind of store, through these fixtures."""

from functools import partial

import pytest

import sparsetable as st
from tests.helpers import FLOAT_DTYPES


def pytest_collection_modifyitems(items):
    """A ShardedTable holds only floats."""

    def applies(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_float = parameters.get("dtype", "float32") in FLOAT_DTYPES
        return is_float or parameters.get("new_table") != "sharded"

    items[:] = filter(applies, items)


@pytest.fixture(params=["cpu"])
def new_local_table(request):
    """Makes a SparseTable, for what shards do not promise: positions, order and integers."""
    return partial(st.SparseTable, device=request.param)


@pytest.fixture(params=["cpu", "sharded"])
def new_table(request):
    """Makes a SparseTable, or a ShardedTable whose absent rows are zeros."""
    if request.param == "sharded":
        return partial(request.getfixturevalue("new_sharded"), shards=2, init=st.init.Constant(0))
    return partial(st.SparseTable, device=request.param)


@pytest.fixture(params=["cpu", "sharded"])
def new_embedding(request):
    """Makes an EmbeddingTable."""
    if request.param == "sharded":
        return partial(request.getfixturevalue("new_sharded"), shards=2)
    return partial(st.EmbeddingTable, device=request.param)
