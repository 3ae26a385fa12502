"""Turning text into keys."""

import numbers
import reprlib
import sys
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from sparsetable._keys import hash_integers, hash_objects, hash_slices
from sparsetable._lists import Lists, as_lists, is_null
from sparsetable.keys import as_int64, batch_shape, columns_of, exact_array, with_type
from sparsetable.lod import LoDTensor

_TEXT = str, bytes, bytearray, memoryview


def hash_keys(
    values: Any, *, salt: str | bytes | int | Iterable[Any] = "", null: str | None = None
) -> Any:
    """int64 keys, of the same shape, for strings, bytes or integers.

    The keys are the same in every process, on every platform and in every release. An integer and
    its plain decimal text give one key, and 64-bit integers never collide under one salt. Other
    text is XXH3-64 of its UTF-8. A column of lists gives a LoDTensor, and so does a list of lists
    that differ in length.

    Args:
        values: one value, a list, an array, or a pandas, Polars or Arrow column or frame.
        salt: keeps features apart in one table. One salt, or one for each column (the last axis).
        null: the text that stands in for a null. Without it, a null raises TypeError.
    """
    if null is not None and not isinstance(null, str):
        raise TypeError(f"null must be the text that stands in for a null, got {null!r}")
    batch_shape(values, "values")
    columns = columns_of(values)
    if isinstance(salt, _TEXT) or not isinstance(salt, Iterable):
        if not columns and (lists := as_lists(values)) is not None:
            return _hash_lists(lists, _seed(salt), null)
        if not columns:
            return _hash_column(values, _seed(salt), null)
        salt = [salt] * len(columns)
    count = len(columns)
    if not columns:
        values = exact_array(values)
        count = values.shape[-1] if values.ndim else 0
    seeds = [_seed(each) for each in islice(salt, count + 1)]  # it may be endless
    if len(seeds) != count or not seeds:
        raise ValueError(
            f"salt has {len(seeds)}{' or more' * (len(seeds) > count)} entries but values has "
            f"{count} columns; give one salt, or one for each column"
        )
    columns = columns or [values[..., i] for i in range(count)]
    hashed = [_hash_column(column, seed, null) for column, seed in zip(columns, seeds, strict=True)]
    return np.stack(hashed, axis=-1)


def _hash_lists(lists: Lists, seed: int, null: str | None) -> LoDTensor:
    """A row that is null has one key, that of the stand-in."""
    values, offsets, nulls = lists
    keys = _hash_column(values, seed, null) if offsets[-1] else np.empty(0, np.int64)
    if keys.ndim != 1:
        raise TypeError("hash_keys takes a column of flat lists, not of lists of lists")
    if len(nulls):
        if null is None:
            raise _null_error(None, nulls[0])
        keys = np.insert(keys, offsets[nulls], _hash_column(null, seed, None))
        offsets = offsets + np.searchsorted(nulls, np.arange(len(offsets)))
    return LoDTensor(keys, [offsets])


def _null_error(value: Any, position: int) -> TypeError:
    return TypeError(
        f"values has a null ({value}) at position {position}. "
        'Drop it, or name a stand-in such as null="<missing>".'
    )


def _seed(salt: Any) -> int:
    if isinstance(salt, numbers.Integral):  # the column names of a file with no header
        salt = str(salt)
    if not isinstance(salt, _TEXT):
        raise TypeError(f"a salt must be text or an integer, got {reprlib.repr(salt)}")
    return xxh3_64_intdigest(salt.encode() if isinstance(salt, str) else bytes(salt)) if salt else 0


def _hash_arrow(values: Any, seed: int) -> NDArray[np.int64] | None:
    """The keys of text that is held in Arrow's form and has no null, without an object for each."""
    if (pa := sys.modules.get("pyarrow")) is None:
        return None
    dtype = getattr(values, "dtype", None)
    if getattr(dtype, "storage", None) == "pyarrow":  # pandas
        column = getattr(values, "array", values).__arrow_array__()
    elif isinstance(values, pa.Array):
        column = pa.chunked_array([values])
    elif isinstance(values, pa.ChunkedArray) or type(dtype).__name__ == "String":  # or Polars
        column = pa.chunked_array(values)
    else:
        return None
    if column.null_count or str(column.type) not in ("string", "large_string", "string_view"):
        return None
    keys, at = np.empty(len(column), np.int64), 0
    for chunk in filter(len, column.cast(pa.large_string()).chunks):
        _, offsets, data = chunk.buffers()
        offsets = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset)
        hash_slices(np.frombuffer(data or b"", np.uint8), offsets, seed, keys[at:])
        at += len(chunk)
    return keys


def _hash_column(values: Any, seed: int, null: str | None) -> NDArray[np.int64]:
    if (quick := _hash_arrow(values, seed)) is not None:
        return quick
    coded = getattr(values, "array", values)  # a pandas Categorical
    if hasattr(coded, "categories") and len(coded.categories) < len(coded) and coded.notna().all():
        coded = coded.remove_unused_categories()
        return _hash_column(coded.categories, seed, null)[np.asarray(coded.codes, np.intp)]
    array = exact_array(values)
    keys = np.empty(array.size, np.int64)
    if array.dtype.kind in "iu":
        hash_integers(as_int64(array).ravel(), seed, keys)
        return keys.reshape(array.shape)
    if array.dtype.kind in "mM":  # as objects, some would turn into integers
        raise TypeError(f"hash_keys takes strings, bytes or integers, got {array.dtype}")
    objects = array.astype(object, copy=False).ravel()
    if others := hash_objects(objects, seed, keys):
        for value in objects[others]:
            if isinstance(value, list | np.ndarray):
                raise TypeError("hash_keys takes a column of lists only by itself, with one salt")
            if not is_null(value):
                raise TypeError(
                    f"hash_keys takes strings, bytes or integers, got {with_type(value)}. Read the "
                    'column as text (dtype=str), or as integers that allow blanks (dtype="Int64").'
                )
        if null is None:
            raise _null_error(objects[others[0]], others[0])
        keys[others] = _hash_column(null, seed, None)
    return keys.reshape(array.shape)
