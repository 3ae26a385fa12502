import copy
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsetable as st
from tests.helpers import DTYPES, EDGE_KEYS, contents, is_undivided


def in_order(table, keys):
    """`keys` as the table should list them: as they came, unless it is divided."""
    return keys if is_undivided(table) else sorted(keys, key=table.keys().tolist().index)


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_no_key_is_reserved(new_table, dtype):
    table = new_table(1, dtype=dtype)
    keys = [*EDGE_KEYS, 2**63 + 5]
    assert not table.has_key(keys).any()
    table[keys] = np.arange(len(keys))[:, None]
    assert table.keys().tolist() == in_order(table, [*EDGE_KEYS, 5 - 2**63])
    assert table[keys].ravel().tolist() == list(range(len(keys)))
    for count, key in enumerate(keys, 1):
        assert key in table
        del table[key]
        assert key not in table
        assert len(table) == len(keys) - count


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [1, 3, 17, 70, (2, 3), ()])
def test_every_dtype_is_set_added_and_read_like_numpy(new_table, dtype, dim):
    rng, table = np.random.default_rng(0), new_table(dim, dtype=dtype)
    keys = rng.integers(0, 50, 120)
    values = rng.integers(0, 3, (120, *table.row_shape)).astype(dtype)
    if dtype.startswith("complex"):
        values = values * (1 + 2j)
    dense = np.zeros((50, *table.row_shape), dtype)
    dense[keys[:40]] = values[:40]
    np.add.at(dense, keys[40:], values[40:])
    table.set(keys[:40], values[:40])
    table.add(keys[40:], values[40:])
    is_widened = isinstance(table, st.EmbeddingTable) and dtype.endswith("16")
    assert table.get(np.arange(50)).dtype == ("float32" if is_widened else dtype)
    assert_array_equal(table.get(np.arange(50)), dense)
    assert table.values().dtype == dtype


def test_set_reports_new_keys_and_keeps_the_last_duplicate(new_table):
    table = new_table(1)
    assert table.set(8, 0) is True
    is_new = table.set([[10, 8], [10, 6]], [[[1], [2]], [[3], [4]]])
    assert is_new.tolist() == [[True, False], [False, True]]
    assert table.keys().tolist() == in_order(table, [8, 10, 6])
    assert table.values().tolist() == [{8: [2], 10: [3], 6: [4]}[key] for key in table]


def test_index_gives_positions_in_order_of_insertion(new_local_table):
    table = new_local_table(1)
    table[8] = table[[[10, 8], [10, 6]]] = 0
    assert table.index([6, 7, 8]).tolist() == [2, -1, 0]
    assert (table.index(10), table.has_key(7)) == (1, False)


def test_reading_absent_keys_names_them(new_local_table):
    table = new_local_table(2)
    table[1] = [1, 2]
    with pytest.raises(KeyError, match="77, -3"):
        table[[1, 77, -3, 77]]


def test_absent_keys(new_table):
    table = new_table(2)
    table[1] = [1, 2]
    with pytest.raises(KeyError, match="77"):
        del table[[1, 77]]
    assert table.get([5, 1]).tolist() == [[0, 0], [1, 2]]
    assert table.get([5, 1], -1).tolist() == [[-1, -1], [1, 2]]
    assert table.get([5, 1], [[7, 8], [9, 9]]).tolist() == [[7, 8], [1, 2]]
    assert table.erase([77, 1, 1]) == 1


@pytest.mark.parametrize("order", ["C", "F"])
def test_out_is_filled_whatever_its_strides(new_table, order):
    table, out = new_table(2), np.full((3, 2), 9, np.float32, order)
    table[1] = [1, 2]
    assert table.get_into([7, 1, 5], out).tolist() == [7, 5]
    assert out.tolist() == [[9, 9], [1, 2], [9, 9]]
    assert table.get([1, 7, 1], 4, out=out) is out
    assert out.tolist() == [[1, 2], [4, 4], [1, 2]]
    assert table.get([7, 1, 1], out=out) is out
    assert out.tolist() == [[0, 0], [1, 2], [1, 2]]


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_out_may_lie_over_the_keys(new_table, dtype):
    table, memory = new_table(2, dtype=dtype), np.arange(10_000)
    table[np.arange(5000)] = -np.arange(10_000).reshape(-1, 2)
    table.get(memory[:5000], out=memory.view(dtype).reshape(-1, 2))
    assert_array_equal(memory.view(dtype), -np.arange(10_000))


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((2, 2), np.float64), TypeError, "float32, got float64"),
        (np.zeros((3, 2), np.float32), ValueError, r"\(2, 2\), got \(3, 2\)"),
        (np.broadcast_to(np.float32(0), (2, 2)), ValueError, "read-only"),
        ([[0, 0], [0, 0]], TypeError, "must be an array"),
    ],
)
def test_a_wrong_out_is_refused(new_table, out, error, message):
    with pytest.raises(error, match=message):
        new_table(2).get_into([1, 2], out)


def test_values_of_any_layout(new_table):
    table, big = new_table(3), np.arange(120, dtype=np.float32).reshape(10, 12)
    misaligned = np.frombuffer(b"\0" + big[:, :3].tobytes(), np.float32, offset=1).reshape(10, 3)
    for values in big[:, :3], big[::-1, ::4], big.T[:10, :3], big[:, :3].astype(">f4"), misaligned:
        table[np.arange(10)] = values
        table.add(np.arange(10), values)
        assert_array_equal(table[np.arange(10)], 2 * values)


@pytest.mark.parametrize(
    ("dtype", "values", "error", "message"),
    [
        ("int32", 1.5, TypeError, "got float64"),
        ("float32", 1j, TypeError, "got complex128"),
        ("bfloat16", 1j, TypeError, "got complex128"),
        ("float32", "a", TypeError, "got <U1"),
        ("float32", None, TypeError, "got object"),
        ("int8", [1, 128], OverflowError, "128"),
        ("uint64", np.array([-1, 1]), OverflowError, "-1"),
        ("int64", [-1, 2**63], OverflowError, str(2**63)),
        ("int64", 2**70, OverflowError, str(2**70)),
        ("float16", 70_000, OverflowError, "70000"),
        ("bool", 2, OverflowError, "2"),
        ("float32", [1, 2, 3], ValueError, r"\(3,\).*\(2, 2\)"),
    ],
)
def test_bad_values_change_nothing(new_table, dtype, values, error, message):
    table = new_table(2, dtype=dtype)
    table[1] = 1
    before = contents(table)
    with pytest.raises(error, match=message):
        table[[1, 2]] = values
    assert contents(table) == before


def test_integers_go_by_value_and_casting_no_is_strict(new_local_table):
    table = new_local_table(2, dtype="uint64")
    table[1] = [2**64 - 1, 1]
    table[2] = np.array([3, 4], np.int8)
    assert table[[1, 2]].tolist() == [[2**64 - 1, 1], [3, 4]]
    floats = new_local_table(1)
    floats[1] = 2**70
    assert floats[1] == 2.0**70
    with pytest.raises(TypeError, match="uint64, got int64"):
        table.set(1, np.array([3, 4]), casting="no")


def test_empty_batches(new_table):
    table = new_table(4)
    assert table.set([], 1).shape == table.has_key([]).shape == table.keys().shape == (0,)
    table.add([], np.empty((0, 4)))
    table.set([], [])
    assert table[[]].shape == table.values().shape == (0, 4)
    assert table.get(np.empty((2, 0), int), 1).shape == (2, 0, 4)
    assert table.erase([]) == 0
    assert list(table) == list(table.iter_batches(3)) == []


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_growing_past_the_capacity_keeps_every_key(new_table, dtype):
    table = new_table(1, dtype=dtype, capacity=1024)
    assert table.capacity >= 1024
    table[np.arange(1024)] = np.arange(1024)[:, None]
    table[1024] = 1024
    assert table[np.arange(1025)].ravel().tolist() == list(range(1025))


def test_no_result_aliases_the_table(new_table):
    table = new_table(2)
    table[[1, 2]] = 5
    for result in table[1], table.keys(), table.values(), *next(table.iter_batches(9)):
        result[...] = 0
    assert table.keys().tolist() == in_order(table, [1, 2])
    assert table.values().tolist() == [[5, 5], [5, 5]]


def test_iteration_has_the_order_of_keys(new_table):
    table = new_table(1)
    table[np.arange(10_000) * -7] = np.arange(10_000)[:, None]
    table.erase(np.arange(0, 10_000, 3) * -7)
    keys, rows = map(np.concatenate, zip(*table.iter_batches(999), strict=True))
    assert list(table) == keys.tolist() == table.keys().tolist()
    assert_array_equal(rows, table.values())
    assert_array_equal(rows[:, 0] * -7, keys)


def test_erasing_during_iteration_raises_rather_than_skips(new_table):
    table = new_table(1)
    table[np.arange(10)] = 0
    batches = table.iter_batches(2)
    table.erase(next(batches)[0])
    with pytest.raises(RuntimeError, match="removed during iteration"):
        next(batches)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))]
)
def test_copies_are_equal_and_independent(new_table, dtype, clone):
    table = new_table((2, 2), dtype=dtype)
    assert len(clone(table)) == 0
    table[EDGE_KEYS] = np.arange(8)[:, None, None]
    table.erase(-1)
    twin, before = clone(table), contents(table)
    assert contents(twin) == before
    assert twin.keys().tolist() == table.keys().tolist()
    twin.add(EDGE_KEYS, 1)
    assert contents(table) == before
    assert type(twin) is type(table)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_repr_says_what_the_table_is(new_local_table, dtype):
    table = new_local_table((2, 2), dtype=dtype)
    table[EDGE_KEYS] = 1
    place = table.device + (", cache_rows=5" if table.cache_rows else "")
    assert repr(table) == f"SparseTable(rows=8, dim=(2, 2), dtype={dtype}, device={place})"


def test_reserve_shrink_and_clear(new_table):
    table = new_table(8)
    empty = table.nbytes
    table[np.arange(100)] = 1
    before = contents(table)
    table.reserve(1_000_000)
    assert table.capacity >= 1_000_000
    assert table.nbytes >= 32_000_000
    table.shrink()
    assert table.nbytes < 64 * 1024
    assert contents(table) == before
    table.clear()
    assert (len(table), table.nbytes, 5 in table) == (0, empty, False)
    assert table.set(5, 2)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"dim": 0}, ValueError),
        ({"dim": 2.0}, TypeError),
        ({"dim": True}, TypeError),
        ({"dim": (10**6, 64)}, ValueError),
        ({"dtype": "object"}, TypeError),
        ({"dtype": "nonsense"}, TypeError),
        ({"capacity": -1}, ValueError),
        ({"capacity": 2**40}, ValueError),
        ({"device": "tpu"}, ValueError),
    ],
)
def test_bad_settings_are_named(new_table, settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        new_table(**{"dim": 2, **settings})


@pytest.mark.parametrize("write", ["set", "add"])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float16", 70000),
        ("float16", -7e4),
        ("bfloat16", 3.4e38),
        ("float32", 1e300),
        ("complex64", 1e300),
        ("complex64", 1e300j),
    ],
)
def test_a_finite_value_that_the_dtype_cannot_hold_is_refused(new_table, write, dtype, value):
    table = new_table(2, dtype=dtype)
    with pytest.raises(OverflowError, match=f"{dtype} cannot hold"):
        getattr(table, write)([1, 2], [[0, 1], [0, value]])
    assert not len(table)
    getattr(table, write)(1, [np.inf, 65504])
    assert table[1][0] == np.inf


def test_a_table_is_not_a_matrix_or_a_sequence(new_table):
    table = new_table(2)
    table[[5, 0]] = 1
    for misuse in operator.getitem, operator.delitem, lambda t, at: operator.setitem(t, at, 2):
        with pytest.raises(TypeError, match="not by key and column"):
            misuse(table, (5, 0))
    assert table[[5, 0]].tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("kind", [st.SparseTable, st.EmbeddingTable])
def test_a_table_cannot_be_reversed(kind):
    with pytest.raises(TypeError, match="not reversible"):
        reversed(kind(2))
