"""The tests in this folder run on every kind of store, through these fixtures."""

from functools import partial

import pytest

import sparsetable as st


@pytest.fixture(params=["cpu"])
def new_table(request):
    """Makes a SparseTable."""
    return partial(st.SparseTable, device=request.param)


@pytest.fixture(params=["cpu"])
def new_embedding(request):
    """Makes an EmbeddingTable."""
    return partial(st.EmbeddingTable, device=request.param)
