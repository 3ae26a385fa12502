"""`set` takes a column of vectors from any library, and names a row that is no vector."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sparsetable as st

FIXED = pa.list_(pa.float32(), 2)
OF_ANY_LENGTH = {
    "python": list,
    "arrow": pa.array,
    "arrow, sliced": lambda rows: pa.array([[9.0], *rows], pa.large_list(pa.float64()))[1:],
    "arrow, in chunks": lambda rows: pa.chunked_array([rows[:1], rows[1:]], pa.list_(pa.float32())),
    "polars": pl.Series,
    "pandas": lambda rows: pd.Series(rows, index=[7, 8, 9]),
    "numpy": lambda rows: pd.Series(rows).to_numpy(),
    "pandas, over arrow": lambda rows: pd.Series(rows, dtype=pd.ArrowDtype(pa.list_(pa.float32()))),
}
COLUMNS = {
    **OF_ANY_LENGTH,
    "arrow, fixed": lambda rows: pa.array([None, *rows], FIXED)[1:],
    "arrow, tensors": lambda rows: pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.float32(), [2]), pa.array(rows, FIXED)
    ),
    "polars, fixed": lambda rows: pl.Series([None, *rows], dtype=pl.Array(pl.Float32, 2))[1:],
}


def refused(column, message, dim=2):
    table = st.SparseTable(dim)
    for write in table.set, table.add:
        with pytest.raises(ValueError, match=message):
            write([1, 2, 3], column)
    return len(table) == 0


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_is_taken_and_a_null_row_is_named(kind):
    table, rows = st.SparseTable(2), [[1.0, 2.0], [3.0, np.nan], [5.0, 6.0]]
    table.set([1, 2, 3], COLUMNS[kind](rows))
    np.testing.assert_array_equal(table.values(), rows)
    assert refused(COLUMNS[kind]([rows[0], rows[2], None]), "row 2 of values is null")


@pytest.mark.parametrize("kind", sorted(COLUMNS.keys() - {"python"}))
def test_a_null_element_is_not_taken_for_nan(kind):
    assert refused(COLUMNS[kind]([[1.0, 2.0], [3.0, None], [5.0, 6.0]]), "row 1 .* has a null")


@pytest.mark.parametrize("kind", OF_ANY_LENGTH)
def test_a_ragged_row_is_named_although_the_total_is_right(kind):
    assert refused(
        COLUMNS[kind]([[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]]), "row 1 .* 1 elements, not 2"
    )


def test_faults_inside_a_matrix_name_its_row():
    square = [[1.0, 2.0], [3.0, 4.0]]
    for last, fault in (None, "a null"), ([1.0], "1 elements"), ([1.0, None], "a null"):
        assert refused(pa.array([square, square, [square[0], last]]), f"row 2 .* {fault}", (2, 2))


@pytest.mark.parametrize("make", [pa.array, pl.Series, lambda x: pd.Series(x, dtype="Float32")])
def test_a_null_among_scalar_rows_is_named(make):
    assert refused(make([1.0, None, 2.0]), "row 1 ", dim=())


@pytest.mark.parametrize("make", [pa.table, pa.record_batch, pl.DataFrame])
def test_a_null_in_a_table_with_a_column_for_each_element_is_named(make):
    assert refused(make({"x": [1.0, 2.0, None], "y": [4.0, None, 6.0]}), "row 1 .* has a null")
    (table := st.SparseTable(2)).set([1, 2], make({"x": [1.0, 2.0], "y": [3.0, 4.0]}))
    assert table.values().tolist() == [[1, 3], [2, 4]]


def test_large_integers_keep_their_digits():
    table, rows = st.SparseTable(2, dtype="uint64"), [[2**64 - 1, 1], [2**53 + 1, 0]]
    for column in pd.Series(rows), pa.array(rows, pa.list_(pa.uint64())):
        table.set([1, 2], column)
        assert table.values().tolist() == rows
