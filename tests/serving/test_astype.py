import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some
from hypothesis.extra.numpy import arrays

import sparsetable as st
from sparsetable._store.cpu import runtime
from tests.helpers import FLOAT_DTYPES, contents, each_optimizer, run_python, train
from tests.serving.common import LEVELS, each_quantization, random_table, rows_of

WIDTHS = [1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 64, 100, 128, 129, 256]
MOST, LEAST = np.finfo(np.float32).max, np.finfo(np.float32).smallest_subnormal


def quantized(rows, dtype):
    table = st.SparseTable(rows.shape[1], dtype=rows.dtype)
    table.set(np.arange(len(rows)), rows)
    return table.astype(dtype)[np.arange(len(rows))]


def assert_within_half_a_code(rows, dtype):
    exact = rows.astype(np.float64)
    code = np.ptp(exact, axis=1, keepdims=True) / LEVELS[dtype]
    rounding = 2**-22 * abs(exact).max(axis=1, keepdims=True) + 2.0 * float(LEAST)
    assert (abs(quantized(rows, dtype) - exact) <= code / 2 + rounding).all()


@each_quantization
@pytest.mark.parametrize("width", WIDTHS)
def test_a_row_errs_by_at_most_half_a_code(dtype, width):
    assert_within_half_a_code(random_table(width).values(), dtype)


@each_quantization
@given(
    arrays(
        np.float32, (4, 5), elements=some.floats(width=32, allow_nan=False, allow_infinity=False)
    )
)
def test_so_does_any_finite_row(dtype, rows):
    assert_within_half_a_code(rows, dtype)


@each_quantization
def test_huge_and_tiny_rows_are_right(dtype):
    below = np.nextafter(MOST, np.float32(0))
    ends = [MOST, below, 0.997 * MOST, 0.9 * MOST, 1e30, 1, 300 * LEAST, 7 * LEAST, LEAST, 0]
    ends += [-end for end in ends]
    rows = np.array([[a, b, a / 2 + b / 2] * 7 for a in ends for b in ends], np.float32)
    assert_within_half_a_code(rows, dtype)


@each_quantization
def test_a_constant_row_is_exact(dtype):
    rows = np.repeat(np.array([[0], [0.1], [-7], [MOST], [-MOST], [LEAST]], np.float32), 19, 1)
    np.testing.assert_array_equal(quantized(rows, dtype), rows)


@pytest.mark.parametrize(("dtype", "name"), [("qint8", "byte"), ("qint4", "4bit")])
def test_the_error_is_no_more_than_that_of_torchs_quantizer(dtype, name):
    torch = pytest.importorskip("torch")
    rows, operators = random_table(64, 2000).values(), torch.ops.quantized
    packed = getattr(operators, f"embedding_bag_{name}_prepack")(torch.from_numpy(rows))
    theirs = getattr(operators, f"embedding_bag_{name}_unpack")(packed).numpy()
    ours, peer = (np.square(each - rows).mean(axis=1) for each in (quantized(rows, dtype), theirs))
    assert 0.98 < np.mean(ours / peer) < 1.001


@each_quantization
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_raises_and_names_its_key(dtype, value):
    table = random_table(20)
    table[4242] = [*range(19), value]
    with pytest.raises(ValueError, match="key 4242 is not finite"):
        table.astype(dtype)
    assert not np.isfinite(table.astype("float16")[4242][-1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "qint8"])
def test_a_value_that_the_dtype_cannot_hold_raises_and_names_its_key(dtype):
    table = random_table(2, dtype="float64")
    table[4242] = [0, -1e300]
    with pytest.raises(OverflowError, match="row of key 4242"):
        table.astype(dtype)


@each_quantization
@pytest.mark.parametrize("padding_key", [None, -1])
@pytest.mark.parametrize("width", [*WIDTHS, (3, 5)], ids=str)
def test_every_read_is_that_of_a_float_table_with_the_same_rows(dtype, width, padding_key):
    source, rng = random_table(width, padding_key=padding_key), np.random.default_rng(0)
    small, plain = source.astype(dtype), st.EmbeddingTable(width, seed=1, padding_key=padding_key)
    plain.set(small.keys(), small.values())
    keys = rng.choice([*source.keys(), -1, *range(10, 40)], 5000)
    offsets = np.array([0, 0, *np.sort(rng.integers(0, 2000, 300)), 5000])
    weights = rng.random(5000, np.float32)
    for missing in "init", "zeros":
        rows = small.lookup(keys, missing=missing)
        assert rows.dtype == np.float32
        np.testing.assert_array_equal(rows, plain.lookup(keys, missing=missing))
        for mode, w in ("sum", None), ("mean", None), ("max", None), ("mean", weights):
            options = {"mode": mode, "weights": w, "missing": missing}
            np.testing.assert_array_equal(
                *(t.pool(keys, offsets, **options) for t in (small, plain))
            )
    with pytest.raises(KeyError, match="12"):
        small.pool([[0, 12]], missing="error")


def test_every_instruction_set_gives_the_same_bits():
    code = """
        import hashlib
        from tests.serving.common import LEVELS, random_table
        digest = hashlib.sha1()
        for dtype in LEVELS:
            for width in 3, 8, 16, 29, 64:
                small = random_table(width).astype(dtype)
                digest.update(small.values().data)
                digest.update(small.pool(small.keys().reshape(-1, 4)).data)
        print(digest.hexdigest())
    """
    names = runtime.usable_instruction_sets()
    assert len({run_python(code, SPARSETABLE_ISA=name) for name in names}) == 1


@each_quantization
def test_it_keeps_what_serving_needs_and_no_more(dtype):
    table = st.EmbeddingTable(64, optimizer=st.optim.Adam(), missing="zeros", admit_after=2)
    train(table, 20, keys=5000, batch=1000).metadata = {"day": 3}
    small = table.astype(dtype)
    assert (small.dtype, small.optimizer, small.stats()["waiting"]) == (dtype, None, 0)
    assert f"dtype={dtype}," in repr(small)
    for name in "seed", "missing", "init", "step", "metadata", "dim":
        assert getattr(small, name) == getattr(table, name)
    np.testing.assert_array_equal(small.keys(), table.keys())
    np.testing.assert_array_equal(np.vstack([r for _, r in small.iter_batches(99)]), small.values())
    assert small.nbytes < len(small) * (64 * int(dtype[-1]) // 8 + 8 + 32)


WRITES = {
    "set": lambda t: t.set([1], 1),
    "add": lambda t: t.add([1], 1),
    "insert": lambda t: t.insert([5]),
    "touch": lambda t: t.touch([1]),
    "update": lambda t: t.update([1], np.ones((1, 4))),
    "update_pooled": lambda t: st.TableCollection({"a": t}).update_pooled({"a": [1]}, [[1] * 4]),
    "erase": lambda t: t.erase([1]),
    "expire": lambda t: t.expire(0),
    "clear": lambda t: t.clear(),
    "usage": lambda t: t.usage([1]),
    "optimizer": lambda t: setattr(t, "optimizer", st.optim.SGD(1)),
    "max_rows": lambda t: setattr(t, "max_rows", 5),
    "admit_after": lambda t: setattr(t, "admit_after", 1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_quantized_table_refuses_to_change_and_names_the_remedy(write):
    small = random_table(4).astype("qint8")
    before = rows_of(small)
    with pytest.raises(ValueError, match=r'qint8 table is read-only.*astype\("float32"\)'):
        WRITES[write](small)
    assert rows_of(small) == before


@each_quantization
def test_copies_pickles_and_the_way_back_keep_its_rows(dtype):
    small = random_table(5).astype(dtype)
    for twin in small.copy(), copy.deepcopy(small), pickle.loads(pickle.dumps(small)):
        assert rows_of(twin) == rows_of(small)
    assert rows_of(small.astype(dtype)) == rows_of(small)
    wide = small.astype("float32")
    assert rows_of(wide)[1:] == rows_of(small)[1:]
    wide.optimizer = st.optim.SGD(1)
    wide.update([0], np.ones((1, 5)))
    np.testing.assert_array_equal(wide[0], small[0] - 1)
    assert wide.usage(1) == (0, 1)


@each_optimizer
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_a_float_dtype_keeps_everything_and_trains_on(optimizer, dtype):
    table = train(st.EmbeddingTable(5, optimizer=optimizer, admit_after=2, max_rows=500), 5)
    keys, twin = table.keys(), table.astype(dtype)
    assert (twin.optimizer, twin.max_rows) == (table.optimizer, 500)
    assert twin.optimizer is not table.optimizer
    assert twin.stats() | {"nbytes": 0} == table.stats() | {"nbytes": 0}
    np.testing.assert_array_equal(twin.values(), table.values().astype(dtype))
    np.testing.assert_array_equal(twin.usage(keys), table.usage(keys))
    for name, state in table.state(keys).items():
        np.testing.assert_array_equal(twin.state(keys)[name], state)
    train(table, range(5, 8)), train(twin, range(5, 8))
    np.testing.assert_allclose(twin[table.keys()], table.values(), atol=0.05, rtol=0.05)
    assert dtype != "float32" or contents(twin) == contents(table)


@pytest.mark.parametrize(
    ("old", "new"), [("float32", "int8"), ("float32", "qint2"), ("int32", "qint8")]
)
def test_only_floats_convert(old, new, tmp_path):
    table = st.SparseTable(2, dtype=old)
    for call in table.astype, lambda dtype: table.save(tmp_path / "a", dtype=dtype):
        with pytest.raises(TypeError, match=f"float64, qint8, qint4; got {old} to '{new}'"):
            call(new)
    assert not (tmp_path / "a").exists()


@each_quantization
def test_a_collection_pools_quantized_tables_beside_others(dtype):
    features = {"a": "a", "b": st.Feature("b", "mean"), "c": st.Feature("a", "max")}
    tables = st.TableCollection({"a": random_table(16), "b": random_table(7)}, features)
    small = tables.astype(dtype)
    assert [table.dtype for table in small.values()] == [dtype, dtype]
    keys = np.random.default_rng(0).choice([*tables["a"].keys(), 77], (500, 3))
    for each in small, st.TableCollection({"a": small["a"], "b": tables["b"]}, features):
        expected = [each[f.table].pool(keys, mode=f.mode) for f in each.features.values()]
        np.testing.assert_array_equal(each.pool(dict.fromkeys(features, keys)), np.hstack(expected))
