"""The loops for usual widths, long bags and large results give the bits of plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsetable as st
from tests.helpers import contents

WIDTHS = [1, 4, 7, 8, 16, 24, 32, 64, 125, 300]


def bags_of(lengths, distinct):
    keys = np.random.default_rng(0).integers(0, distinct, sum(lengths)) * 7919
    return keys, np.append(0, np.cumsum(lengths))


def pooled_in_order(table, keys, offsets, mode):
    lengths = np.diff(offsets)
    sums = np.zeros((len(lengths), table.dim), np.float32)
    np.add.at(sums, np.repeat(np.arange(len(lengths)), lengths), table[keys])
    return sums / np.maximum(lengths, 1).astype(np.float32)[:, None] if mode == "mean" else sums


def learning_pool(tables, batch):
    """As a forward pass that a backward pass will follow, which reads each distinct row once."""
    pooling = tables.pooling()
    pooling.keep(bags := pooling.bags(batch))
    return pooling.pool(bags)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("distinct", [9, 700, 10**6])
@pytest.mark.parametrize("width", WIDTHS)
def test_bags_of_any_length_with_present_and_absent_keys(threads, width, distinct, mode):
    threads(2)
    keys, offsets = bags_of([0, 3, 1024, 1025, 0, *[1] * 1100, 2500, *[0] * 1100, 5], distinct)
    members = {name: st.EmbeddingTable(width, seed=n) for n, name in enumerate("abc")}
    members["a"][keys[::2]], members["b"][keys] = -0.0, members["c"][keys] * 3
    tables = st.TableCollection(members, {name: st.Feature(name, mode) for name in members})
    expected = [pooled_in_order(table, keys, offsets, mode) for table in members.values()]
    batch = dict.fromkeys(members, (keys, offsets))
    apart = np.hstack([table.pool(keys, offsets, mode=mode) for table in members.values()])
    for result in apart, tables.pool(batch), learning_pool(tables, batch):
        assert_array_equal(result.view(np.int32), np.hstack(expected).view(np.int32))


@pytest.mark.parametrize("widths", [(64, 16, 48), (64, 8, 57)])
def test_a_result_that_is_larger_than_the_cache(threads, widths):
    threads(2)
    tables = st.TableCollection({str(width): st.EmbeddingTable(width) for width in widths})
    keys = np.random.default_rng(0).integers(0, 500, (33_000, 3))
    expected = np.hstack([table[own] for table, own in zip(tables.values(), keys.T, strict=True)])
    assert_array_equal(tables.pool(keys), expected)
    assert_array_equal(learning_pool(tables, keys), expected)


def test_an_absent_key_is_an_error_among_numbered_keys_too():
    tables = st.TableCollection({"a": st.EmbeddingTable(4, missing="error")})
    with pytest.raises(KeyError, match=r"feature 'a'.*: 5\."):
        learning_pool(tables, np.full((99, 1), 5))


@pytest.mark.parametrize("kind", [st.optim.SGD, st.optim.Adagrad, st.optim.RowwiseAdagrad])
@pytest.mark.parametrize("width", WIDTHS)
def test_a_step_in_place_equals_one_in_tiles_and_keeps_the_same_bounds(kind, width):
    ours, apart = (st.EmbeddingTable(width, optimizer=kind(9), seed=0) for _ in "ab")
    tables, rng = st.TableCollection({"a": ours}), np.random.default_rng(0)
    for distinct in 300, 600, 2:
        keys, offsets = bags_of(rng.integers(0, 4, 200), distinct)
        grad = rng.standard_normal((200, width), np.float32)
        tables.update_pooled({"a": (keys, offsets)}, grad)
        apart.update_pooled(keys, grad, offsets)
        stores = ours._backend.store, apart._backend.store
        assert len({(store.value_bound, store.state_bound) for store in stores}) == 1
    assert contents(ours) == contents(apart)
