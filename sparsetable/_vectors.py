"""A column of vectors, as pandas, Polars and Arrow hold them, as an array of rows."""

import math
from typing import Any

import numpy as np

from sparsetable._lists import Lists, as_lists, is_null


def from_column(column: Any, shape: tuple[int, ...], name: str, first: int = 0) -> Any:
    """The rows of `shape` in a column; anything else is returned as it is.

    NumPy would turn a null into NaN without a word. `first` is the number of the first row.
    """
    given, axes, rows = column, 0, 0

    def refuse(position: int, fault: str) -> ValueError:
        row = first + position // math.prod(shape[:axes])
        return ValueError(f"row {row:,} of {name} {fault}. Fill that row, or leave it out.")

    if hasattr(column, "get_columns") or hasattr(column, "column_names"):
        # A Polars or Arrow table, with a column for each element.
        parts = column.get_columns() if hasattr(column, "get_columns") else column.columns
        if nulls := [at for part in parts if (at := _first_null(part)) >= 0]:
            raise refuse(min(nulls), "has a null")
    for size in shape:
        if (lists := _as_lists(column)) is None:
            break
        lengths = np.diff(lists.offsets)
        if (is_wrong := lengths != size).any():  # a null one is empty
            if (at := int(is_wrong.argmax())) in lists.nulls:
                raise refuse(at, "has a null" if axes else "is null")
            raise refuse(at, f"has {lengths[at]:,} elements, not {size:,}")
        column, axes, rows = lists.values, axes + 1, rows or len(lengths)
    if (axes or not isinstance(column, list)) and (at := _first_null(column)) >= 0:
        is_row = axes or not shape  # or else the column is one row, to be broadcast
        raise refuse(at, "has a null") if is_row else ValueError(f"{name} has a null; fill it")
    if not axes:
        return given
    if isinstance(column, list) and column:  # NumPy would make floats of large integers
        return list(given)
    flat = np.asarray(column)
    return flat.reshape(rows, *shape[:axes], *flat.shape[1:])


def _as_lists(column: Any) -> Lists | None:
    if type(getattr(column, "dtype", None)).__name__ == "Array":  # Polars, of one length
        lengths = np.where(nulls := column.is_null().to_numpy(), 0, column.dtype.size)
        values = column.arr.explode() if len(column) else []
        return Lists(values, np.concatenate([[0], lengths.cumsum()]), np.flatnonzero(nulls))
    if storage := getattr(getattr(column, "type", None), "storage_type", None):  # Arrow's tensors
        column = column.cast(storage)
    return as_lists(column)


def _first_null(column: Any) -> int:
    """-1 if there is none. A NaN is a number."""
    if isinstance(column, list):
        nulls = (
            i for i, x in enumerate(column) if not isinstance(x, float | np.floating) and is_null(x)
        )
        return next(nulls, -1)
    if hasattr(column, "null_count"):  # a number in Arrow, and a method in Polars
        count = column.null_count() if callable(column.null_count) else column.null_count
        has_nulls = isinstance(count, int) and count > 0
        return int(np.asarray(column.is_null()).argmax()) if has_nulls else -1
    if type(getattr(getattr(column, "dtype", None), "na_value", None)).__name__ == "NAType":
        return int(mask.argmax()) if (mask := np.asarray(column.isna())).any() else -1
    return -1
