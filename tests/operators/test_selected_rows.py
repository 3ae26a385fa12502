import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparsetable as st
from sparsetable import SelectedRows, ops
from tests.helpers import DTYPES, EDGE_KEYS, contents


def column(rows, values, height=None):
    return SelectedRows(rows, np.array(values, np.float32)[:, None], height)


def listed(x):
    return x.rows.tolist(), x.value.ravel().tolist()


def test_paddles_worked_values():
    extracted = ops.extract_rows(column([0, 4, 4, 7], [1] * 4))
    assert (extracted.tolist(), extracted.dtype) == ([[0], [4], [4], [7]], np.int64)
    merged = column([0, 5, 5, 4, 19], [1, 2, 3, 4, 1]).merge()
    assert listed(merged) == ([0, 4, 5, 19], [1, 4, 5, 1])
    pair = column([5, 2, 5, 3, 5], [1] * 5), column([2, 5, 3, 5, 3], [1] * 5)
    assert listed(ops.merge_add(*pair)) == ([2, 3, 5], [2, 3, 5])
    assert listed(ops.merge_average(*pair)) == ([2, 3, 5], [1, 1.5, 2.5])
    parts = ops.split_selected_rows(column([0, 5, 7, 4, 20], [1, 2, 3, 4, 5], 21), [5, 5, 5, 5, 3])
    assert [part.rows.tolist() for part in parts] == [[0, 4], [0, 2], [], [], [0]]
    assert [listed(part)[1] for part in parts] == [[1, 4], [2, 3], [], [], [5]]
    assert [part.height for part in parts] == [5, 5, 5, 5, 3]
    assert [p.tolist() for p in ops.split_ids([0, 2, 3, 5, 6], 3)] == [[0, 3, 6], [], [2, 5]]
    assert st.EmbeddingTable(1).insert([10, 8, 8, 6]).tolist() == [0, 1, 1, 2]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [0, 9, 20_000])
def test_repeats_add_wherever_they_are_read(dtype, count):
    rng = np.random.default_rng(count)
    rows, value = rng.integers(0, 3000, count), rng.integers(0, 3, (count, 2, 3)).astype(dtype)
    x, dense = SelectedRows(rows, value, 3000), np.zeros((3000, 2, 3), dtype)
    np.add.at(dense, rows, value)
    assert_array_equal(x.to_dense(), dense, strict=True)
    assert_array_equal(x.merge().rows, np.unique(rows))
    assert_array_equal(x.merge().value, dense[np.unique(rows)], strict=True)
    assert_array_equal(x.to_scipy().toarray(), dense.reshape(3000, 6))
    assert_array_equal(ops.add_to_dense(x, dense.copy()), dense + dense)
    assert_array_equal((x + x).to_dense(), dense + dense)
    assert_array_equal(st.SparseTable.from_selected_rows(x).get(np.arange(3000)), dense)
    assert_array_equal(x.get(np.arange(3000)), dense, strict=True)
    assert x.norm() == pytest.approx(np.linalg.norm(dense.astype(complex).ravel()))


@pytest.mark.parametrize("cluster", [0, 1000])
def test_merge_sorts_keys_from_the_whole_range(cluster):
    rng = np.random.default_rng(0)
    rows = np.concatenate(
        [rng.integers(-(2**63), 2**63, 1000), rng.permutation(cluster), EDGE_KEYS[4:]]
    )
    merged = SelectedRows(rows, rows).merge()
    assert merged.rows.tolist() == merged.value.tolist() == sorted(rows.tolist())


def test_the_norm_is_of_the_merged_rows_and_does_not_overflow():
    x = column([5, 5], [3, 4])
    assert x.norm() == 7
    assert listed(ops.clip_by_norm(x, 3.5)) == ([5], [3.5])
    assert listed(ops.clip_by_norm(x, 8)) == ([5], [7])
    assert column([1, 2], [3e30, 4e30]).norm() == pytest.approx(5e30)
    assert SelectedRows([1, 2], [3e200, 4e200]).norm() == pytest.approx(5e200)
    assert SelectedRows([1], [3 + 4j]).norm() == 5
    with pytest.raises(FloatingPointError, match="nan"):
        ops.clip_by_norm(column([1], [np.nan]), 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int64"])
def test_scaling_keeps_the_dtype_where_it_can(dtype):
    x = SelectedRows([4, 4], np.array([1, 3], dtype))
    for doubled in x * 2, 2 * x, np.int64(2) * x:
        assert (listed(doubled), doubled.dtype) == (([4, 4], [2, 6]), dtype)
    assert listed(x * np.float64(0.5)) == ([4, 4], [0.5, 1.5])
    with pytest.raises(TypeError):
        x * x


def test_it_is_a_growing_table():
    given = np.array([[1], [2], [4], [8]], np.float32)
    x, out = SelectedRows([7, 7, 3, 7], given), np.full((3, 1), -1, np.float32)
    assert x.has_key([3, 5]).tolist() == [True, False]
    assert x.index([3, 7, 5]).tolist() == [2, 0, -1]
    assert x.get_into([7, 5, 3], out).tolist() == [5]
    assert (out.tolist(), len(x)) == ([[11], [-1], [4]], 4)
    with pytest.raises(ValueError, match="broadcast"):
        x.set([1], [1, 2])
    assert len(x) == 4
    assert x.set([10_000, 3], [[5], [6]]).tolist() == [True, False]
    assert listed(x) == ([7, 3, 10_000], [11, 6, 5])
    assert (x.index(3), 10_000 in x, given.ravel().tolist()) == (1, True, [1, 2, 4, 8])
    for twin in copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.to("cpu"):
        twin.set(7, 0)
        assert listed(twin) == ([7, 3, 10_000], [0, 6, 5])
    assert x.get(7) == 11


def test_reads_as_a_table_never_go_stale_or_dangle():
    given = np.array([[1.0], [2.0]])
    distinct, repeated = SelectedRows([1, 2], given), column([1, 1], [1, 2])
    assert distinct.get(1) + repeated.get(1) == 4
    with pytest.raises(ValueError, match="read-only"):
        repeated.value[...] = 0
    given *= 5
    distinct.value *= 2
    assert ops.lookup_table(distinct, [[2], [1]]).tolist() == [[20], [10]]
    distinct.set(3, 0)
    held, twin = distinct.value, copy.copy(distinct)
    distinct.set([2, 1, 3], held)
    distinct.set(np.arange(4, 1_000_000), 0)
    assert distinct.get([1, 2, 3]).tolist() == held.tolist() == [[20], [10], [0]]
    assert twin.get([1, 2]).tolist() == given.tolist() == [[10], [20]]


def test_threads_that_set_at_once_lose_nothing():
    for _ in range(10):
        x = SelectedRows(np.arange(200_000), np.ones((200_000, 8), np.float32))
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(x.set, [-1, -2, -3], [7] * 3))
        assert x.has_key([-1, -2, -3]).all()


def test_narrow_integers_do_not_wrap_on_the_way_to_a_wider_result():
    x = SelectedRows([1, 1], np.array([[200], [200]], np.uint8))
    assert ops.merge_average(x, x).value == x.norm() == 400
    assert ops.add_to_dense(x, np.zeros((2, 1), np.float32))[1] == 400
    assert st.SparseTable.from_selected_rows(x, dtype="int32")[1] == 400


def test_tables_give_and_take_selected_rows():
    tables = [st.EmbeddingTable(1, optimizer=st.optim.Adam(), seed=0) for _ in range(2)]
    tables[0].update(column([5, 2, 5], [3, 1, 4]))
    tables[1].update([5, 2, 5], [[3], [1], [4]])
    assert contents(tables[0]) == contents(tables[1])
    x = tables[0].to_selected_rows()
    assert x.rows.tolist() == ops.extract_rows(tables[0]).ravel().tolist() == [5, 2]
    assert_allclose(x.value, tables[1][[5, 2]])


def test_ids_come_back_from_their_shards_in_order():
    ids = np.random.default_rng(0).integers(-50, 50, (300, 1)) * 5
    parts = ops.split_ids(ids, 10)
    for shard, part in enumerate(parts):
        assert part.tolist() == sorted({i for i in ids.ravel().tolist() if i % 10 == shard})
    rows = [np.stack([part, -part], axis=1) for part in parts]
    assert_array_equal(ops.merge_ids(ids, parts, rows), np.hstack([ids, -ids]))
    assert ops.merge_ids([], ops.split_ids([], 2), [np.empty((0, 3))] * 2).shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SelectedRows([1, 2], np.ones((3, 1))), ValueError, r"\(2,\).*\(3, 1\)"),
        (lambda: SelectedRows([[1]], np.ones((1, 1))), ValueError, "flat"),
        (lambda: SelectedRows([1], ["a"]), TypeError, "dtype"),
        (lambda: column([10], [1], 10), ValueError, r"10 is outside \[0, 10\)"),
        (lambda: column([-1], [1], 10), ValueError, "-1"),
        (lambda: column([1], [1], 10).set(10, 0), ValueError, "10 is outside"),
        (lambda: column([1], [1]).to_dense(), ValueError, "height"),
        (lambda: column([1], [1], 4) + column([1], [1], 5), ValueError, "4.*5"),
        (lambda: ops.merge_add(), ValueError, "at least one"),
        (lambda: ops.merge_add(np.ones(2)), TypeError, "ndarray"),
        (lambda: ops.extract_rows(np.ones(2)), TypeError, "ndarray"),
        (lambda: ops.add_to_dense(column([5], [1]), np.ones((5, 1))), IndexError, "5"),
        (lambda: ops.add_to_dense(column([0], [1]), np.ones((5, 2))), ValueError, r"\(1,\).*5, 2"),
        (lambda: ops.add_to_dense(column([0], [1]), np.ones((5, 1), int)), TypeError, "float32"),
        (lambda: ops.split_selected_rows(column([9], [1]), [4, 5]), IndexError, "9"),
        (lambda: ops.split_ids([1], 0), ValueError, "shards"),
        (lambda: ops.merge_ids([1, 77], [[1]], [np.ones((1, 2))]), KeyError, "77"),
        (lambda: ops.merge_ids([1], [[1], [2]], [np.ones((1, 2))]), ValueError, "2 parts and 1"),
    ],
)
def test_errors_name_both_sides(call, error, message):
    with pytest.raises(error, match=message):
        call()
