"""The tests in this folder run on every kind of store, through these fixtures."""

from functools import partial

import pytest

import sparsetable as st
from tests.contract.halves import in_halves
from tests.gpu.devices import GPUS, maker
from tests.helpers import FLOAT_DTYPES


def pytest_collection_modifyitems(items):
    """A ShardedTable holds only floats."""

    def applies(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_float = parameters.get("dtype", "float32") in FLOAT_DTYPES
        return is_float or parameters.get("new_table") != "sharded"

    items[:] = filter(applies, items)


SPILLED = ["spilled", *(f"{gpu} over host" for gpu in GPUS)]


def local_maker(kind, request):
    where = request.param
    if where == "spilled":
        return partial(kind, cache_rows=5, spill=request.getfixturevalue("spill"))
    make = maker(kind, where.removesuffix(" over host"))
    return partial(make, cache_rows=5) if where in SPILLED else make


@pytest.fixture(params=["cpu", *GPUS, *SPILLED])
def new_local_table(request):
    """Makes a SparseTable, for what shards do not promise: positions, order and integers."""
    return local_maker(st.SparseTable, request)


@pytest.fixture(params=["cpu", "halves", "sharded", *GPUS, *SPILLED])
def new_table(request):
    """Makes a SparseTable, or a ShardedTable whose absent rows are zeros."""
    if request.param == "sharded":
        return partial(request.getfixturevalue("new_sharded"), shards=2, init=st.init.Constant(0))
    if request.param == "halves":
        return in_halves(st.SparseTable)
    return local_maker(st.SparseTable, request)


@pytest.fixture(params=["cpu", "halves", "sharded", *GPUS, *SPILLED])
def new_embedding(request):
    """Makes an EmbeddingTable."""
    if request.param == "sharded":
        return partial(request.getfixturevalue("new_sharded"), shards=2)
    if request.param == "halves":
        return in_halves(st.EmbeddingTable)
    return local_maker(st.EmbeddingTable, request)
