import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import sparsetable as st
from tests.helpers import FLOAT_DTYPES, contents

MODES = ["sum", "mean", "max"]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_an_unseen_key_reads_as_the_row_that_it_will_get(new_embedding, dtype):
    table = new_embedding(300, dtype=dtype)
    rows = np.concatenate([table.lookup([7, 7]), table[[7, 7]], table.get([7])])
    assert rows.dtype == ("float64" if dtype == "float64" else "float32")
    assert (rows == rows[0]).all()
    assert len(table) == 0
    table.insert(7)
    table.add(8, 0)
    assert_array_equal(table[[7, 8]], new_embedding(300, dtype=dtype, seed=table.seed)[[7, 8]])
    assert not np.array_equal(table[7], new_embedding(300, dtype=dtype)[7])


def test_missing_chooses_what_an_absent_key_reads_as(new_embedding):
    table = new_embedding(2, init=st.init.Constant(3), missing="error")
    table[1] = 1
    out = np.full((2, 2), 9, np.float32)
    for read in table.lookup, table.pool, table.get, lambda keys: table.lookup(keys, out=out):
        with pytest.raises(KeyError, match="55"):
            read([1, 55])
    assert (out == 9).all()
    assert table.lookup([1, 55], missing="zeros").tolist() == [[1, 1], [0, 0]]
    assert table.get([1, 55], 5).tolist() == [[1, 1], [5, 5]]
    assert table.pool([1, 55], missing="init").tolist() == [4, 4]
    assert table.pool([1, 55], mode="mean", missing="zeros").tolist() == [0.5, 0.5]
    with pytest.raises(ValueError, match="missing must be one of"):
        table.lookup(1, missing="keep")


def test_padding_reads_as_zeros_and_never_gets_a_row(new_embedding):
    table = new_embedding(2, optimizer=st.optim.SGD(1), padding_key=-1, missing="error")
    assert table.set([-1, 4], -2).tolist() == [False, True]
    table.add([-1], 1)
    table.insert([-1])
    table.update([-1, 4], [[np.nan, 1], [1, 1]])
    assert table.keys().tolist() == [4]
    assert table[[-1, 4]].tolist() == [[0, 0], [-3, -3]]
    for mode in MODES:
        assert table.pool([[-1, 4], [-1, -1]], mode=mode).tolist() == [[-3, -3], [0, 0]]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("width", [1, 7, 16, 100])
@pytest.mark.parametrize("mode", MODES)
def test_pooling_matches_torch(new_embedding, dtype, width, mode):
    rng = np.random.default_rng(width)
    table = new_embedding(width, dtype=dtype, init=st.init.Normal(0, 1), padding_key=3, seed=0)
    table.insert(np.arange(0, 500, 2))
    offsets = np.cumsum([0, 0, 5000, *rng.integers(0, 9, 1000), 0])
    keys = rng.integers(0, 500, offsets[-1])
    dense = torch.tensor(table[np.arange(500)])
    weights = torch.tensor(rng.random(len(keys)), dtype=dense.dtype) if mode == "sum" else None
    expected = torch.nn.functional.embedding_bag(
        torch.tensor(keys),
        dense,
        torch.tensor(offsets[:-1]),
        mode=mode,
        per_sample_weights=weights,
        padding_idx=3,
    )
    assert_allclose(table.pool(keys, offsets, mode=mode, weights=weights), expected, 1e-4, 1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_key", [None, 3])
def test_a_pooled_step_matches_torch(new_embedding, mode, padding_key):
    rng = np.random.default_rng(0)
    table = new_embedding(5, optimizer=st.optim.SGD(1), dtype="float64", padding_key=padding_key)
    dense = torch.tensor(table[np.arange(20)], requires_grad=True)
    offsets = np.cumsum([0, *rng.integers(0, 6, 40)])
    keys, grad = rng.integers(0, 20, offsets[-1]), rng.standard_normal((40, 5))
    weights = torch.tensor(rng.random(len(keys))) if mode == "sum" else None
    torch.nn.functional.embedding_bag(
        torch.tensor(keys),
        dense,
        torch.tensor(offsets[:-1]),
        mode=mode,
        per_sample_weights=weights,
        padding_idx=padding_key,
    ).backward(torch.tensor(grad))
    table.update_pooled(keys, grad, offsets, mode=mode, weights=weights)
    assert_allclose(table[np.arange(20)], (dense - dense.grad).detach(), atol=1e-12)


def test_a_weighted_mean_divides_by_the_weights(new_embedding):
    table = new_embedding(1, optimizer=st.optim.SGD(1), padding_key=0)
    table[[1, 2]] = [[4], [8]]
    keys, weights = [[1, 2, 0], [1, 2, 0]], [[1, 3, 9], [1, -1, 9]]
    assert table.pool(keys, mode="mean", weights=weights).tolist() == [[7], [0]]
    table.update_pooled(keys, [[4], [100]], mode="mean", weights=weights)
    assert table[[1, 2]].tolist() == [[3], [5]]


def test_max_passes_on_a_nan_and_trains_the_first_winner(new_embedding):
    table = new_embedding(2, optimizer=st.optim.SGD(1))
    table[[1, 2, 3]] = [[-5, -7], [-5, -6], [np.nan, -9]]
    assert_array_equal(table.pool([[1, 3, 2]], mode="max"), [[np.nan, -6]])
    table.update_pooled([1, 2, 1], [1, 2], mode="max")
    assert table[[1, 2]].tolist() == [[-6, -7], [-5, -8]]


@pytest.mark.parametrize("mode", MODES)
def test_empty_bags_give_zeros_and_finite_gradients(new_embedding, mode):
    table = new_embedding(3, optimizer=st.optim.Adagrad())
    assert not table.pool([1, 2], [0, 0, 2, 2], mode=mode)[[0, 2]].any()
    assert table.pool([], [0], mode=mode).shape == (0, 3)
    assert table.pool(np.empty((2, 0), int), mode=mode).tolist() == [[0] * 3] * 2
    table.update_pooled([1, 2], np.ones((3, 3)), [0, 0, 2, 2], mode=mode)
    table.update_pooled([], np.ones((1, 3)), [0, 0], mode=mode)
    assert np.isfinite(table[[1, 2]]).all()
    assert (len(table), table.step) == (2, 2)


def test_the_last_axis_is_the_bag(new_embedding):
    table, keys = new_embedding((2, 2)), np.arange(12).reshape(2, 2, 3)
    flat = table.pool(keys.ravel(), [0, 3, 6, 9, 12])
    assert_array_equal(table.pool(keys), flat.reshape(2, 2, 2, 2))
    assert_array_equal(table.pool(keys[0]), flat[:2])


@pytest.mark.parametrize(
    "options",
    [
        *({"offsets": o} for o in ([0, 2], [0, 3, 2], [0, 5, 3], [1, 3], [], [[0, 3]], [0, -1, 3])),
        {"offsets": [0.0, 3.0]},
        {"mode": "min"},
        {"weights": [1, 2]},
        {"weights": [1, 2, 3], "mode": "max"},
    ],
)
def test_bad_bags_change_nothing(new_embedding, options):
    table = new_embedding(1, optimizer=st.optim.SGD())
    before = contents(table)
    with pytest.raises(ValueError, match=next(iter(options))):
        table.pool([1, 2, 3], **options)
    with pytest.raises(ValueError, match=next(iter(options))):
        table.update_pooled([1, 2, 3], [[1]], **options)
    assert contents(table) == before
