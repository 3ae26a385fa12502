"""Columns of lists, as pandas, Polars and Arrow hold them."""

import sys
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from sparsetable._store.base import Array

_SEQUENCES = (list, tuple, np.ndarray)


class Lists(NamedTuple):
    """Row i of a column is values[offsets[i]:offsets[i + 1]]. A null row is empty."""

    values: Any  # a flat column, as the library has it
    offsets: Array
    nulls: Array  # the numbers of the rows that are null


def as_lists(column: Any) -> Lists | None:
    """None unless `column` holds lists. Nested lists and arrays that are rectangular do not."""
    dtype = getattr(column, "dtype", None)
    if hasattr(dtype, "pyarrow_dtype"):  # pandas, over Arrow
        column = getattr(column, "array", column).__arrow_array__()
    if type(dtype).__name__ == "List":  # Polars
        lengths = column.list.len()
        values = column.filter(lengths > 0).explode() if lengths.sum() else []
        return _lists(values, lengths.fill_null(0).to_numpy(), column.is_null().to_numpy())
    pa = sys.modules.get("pyarrow")
    if pa is not None and isinstance(column, pa.Array | pa.ChunkedArray):
        return _from_arrow(column) if "list" in str(column.type).partition("<")[0] else None
    if isinstance(column, list) or (
        isinstance(dtype, np.dtype) and dtype.kind == "O" and column.ndim == 1
    ):
        return _from_objects(column)
    return None


def _lists(values: Any, lengths: Any, is_null: Any) -> Lists:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return Lists(values, offsets, np.flatnonzero(is_null))


def _from_arrow(column: Any) -> Lists:
    from pyarrow import compute

    lengths = np.asarray(compute.list_value_length(column).fill_null(0))
    return _lists(compute.list_flatten(column), lengths, np.asarray(column.is_null()))


def _from_objects(column: Any) -> Lists | None:
    first = next((row for row in column if not is_null(row)), None)
    if not isinstance(first, _SEQUENCES) or getattr(first, "ndim", 1) != 1:
        return None
    rows, nulls = list(column), np.zeros(len(column), bool)
    for number, row in enumerate(rows):
        if not isinstance(row, _SEQUENCES):
            if not is_null(row):
                raise TypeError(f"row {number} of a column of lists is a {type(row).__name__}")
            rows[number], nulls[number] = (), True
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if isinstance(column, list) and not nulls.any() and lengths.min() == lengths.max():
        return None
    full = [row for row in rows if len(row)]
    if full and all(type(row) is np.ndarray and row.dtype == full[0].dtype for row in full):
        return _lists(np.concatenate(full), lengths, nulls)
    return _lists(list(chain.from_iterable(full)), lengths, nulls)


def is_null(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")
