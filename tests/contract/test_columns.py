"""Arrow out and in, samples and descriptions, on every backend."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sparsetable as st
from sparsetable._backend import snapshot
from tests.helpers import EDGE_KEYS, train


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(snapshot, "CHUNK_BYTES", 500)


def test_arrow_readers_get_every_row_in_batches(new_table, small_chunks):
    table, keys = new_table(3), np.array([*EDGE_KEYS, *range(5, 100)])
    table.set(keys, rows := np.random.default_rng(0).random((len(keys), 3), np.float32))
    expected, arrow = dict(zip(keys.tolist(), rows.tolist(), strict=True)), pa.table(table)
    assert arrow.schema == pa.schema({"key": pa.int64(), "value": pa.list_(pa.float32(), 3)})
    assert arrow["key"].num_chunks > 3 and arrow["key"].to_pylist() == table.keys().tolist()
    assert dict(pl.DataFrame(table).rows()) == dict(pl.from_arrow(arrow).rows()) == expected
    with duckdb.connect() as database:
        queried = database.sql("select key, value from query_table('table')").fetchall()
    assert {key: list(row) for key, row in queried} == expected
    table.set(keys, 0)
    table.set(arrow["key"], arrow["value"])  # which were copies
    assert np.array_equal(table[keys], rows)


@pytest.mark.parametrize("dim", [(), 1, (2, 3)])
@pytest.mark.parametrize("dtype", ["bool", "uint64", "float16", "bfloat16", "float64"])
def test_rows_of_any_kind_go_out_and_come_back(new_table, dtype, dim):
    table, keys = new_table(dim, dtype=dtype), np.arange(4)
    assert pa.table(table).num_rows == 0
    rows = np.arange(4 * np.prod(dim, dtype=int)).reshape(4, *table.row_shape).astype(dtype)
    table.set(keys, rows)
    arrow = pa.table(table).sort_by("key")
    assert arrow["value"].to_pylist() == rows.tolist() == pl.DataFrame(arrow)["value"].to_list()
    for column in arrow["value"], pl.DataFrame(arrow)["value"], arrow.to_pandas()["value"]:
        table.clear()
        table.set(keys, column)
        assert np.array_equal(table[keys], rows)


def test_a_stream_raises_if_rows_are_removed_under_it(new_table, small_chunks):
    table = new_table(3)
    table.set(range(100), 1)
    batches = pa.RecordBatchReader.from_stream(table)
    batches.read_next_batch()
    table.erase(range(50))
    with pytest.raises(pa.ArrowException, match="rows were removed"):
        batches.read_all()


def test_arrow_has_no_complex_numbers(new_local_table):
    with pytest.raises(TypeError, match="Arrow has no complex64"):
        pa.table(new_local_table(2, dtype="complex64"))


def test_a_sample_is_uniform_over_the_rows_that_are_left(new_table):
    table = new_table(1)
    assert table.sample(0).shape == (0,)
    with pytest.raises(ValueError, match="empty"):
        table.sample(1)
    table.set([*EDGE_KEYS, *range(10, 30)], 1)
    table.erase(range(10, 28))
    drawn = table.sample(20_000, seed=1)
    assert drawn.dtype == np.int64 and np.array_equal(drawn, table.sample(20_000, 1))
    assert not np.array_equal(table.sample(50), table.sample(50))
    for part in drawn[:10_000], drawn[10_000:]:
        keys, counts = np.unique(part, return_counts=True)
        assert keys.tolist() == sorted([*EDGE_KEYS, 28, 29]) and abs(counts - 1000).max() < 130
    random = np.random.default_rng(0)
    assert not np.array_equal(table.sample(50, random), table.sample(50, random))
    for n, seed in (-1, 0), (1.5, 0), (2**40, 0), (1, "a"):
        with pytest.raises((TypeError, ValueError), match="must be"):
            table.sample(n, seed)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_describe_gives_numpys_quantiles(new_embedding, small_chunks, dtype):
    table = new_embedding((2, 2), optimizer=st.optim.SGD(0.1), dtype=dtype)
    assert pd.DataFrame(table.describe()).isna().all(axis=None)
    keys = train(table, 9).keys()
    last_step, counts = table.usage(keys)
    norms = np.linalg.norm(table.lookup(keys).reshape(-1, 4), axis=1)
    described = table.describe()
    for name, numbers in {"norm": norms, "age": 9 - last_step, "count": counts}.items():
        expected = np.quantile(numbers, list(described[name]), method="nearest")
        assert list(described[name].values()) == pytest.approx(expected, rel=1e-6)
    with pytest.raises(ValueError, match="at most 1, got 50"):
        table.describe(quantiles=[50])


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1e30), ("float64", 1e200)])
def test_norms_neither_overflow_nor_vanish(new_embedding, dtype, scale):
    table = new_embedding(2, dtype=dtype)
    table.set(range(4), np.outer([0, 1 / scale, scale, np.inf], [3, -4]))
    norms = table.describe(quantiles=[0, 1 / 3, 2 / 3, 1])["norm"]
    assert list(norms.values()) == pytest.approx([0, 5 / scale, 5 * scale, np.inf], rel=1e-6, abs=0)
