"""Turning what users hold into int64 keys: exactly if it is integers, by hashing if it is text."""

import numbers
import reprlib
import sys
from collections.abc import Iterable
from itertools import islice
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from sparsetable._checks import LISTS, extent, shape_of
from sparsetable._keys import (
    are_keys,
    buffers_as_bytes,
    from_objects,
    hash_integers,
    hash_objects,
    hash_slices,
)
from sparsetable._store import CPU, place_of
from sparsetable._store.base import MAX_BATCH, Array, Device

__all__ = ["hash_keys"]

_TEXT = str, bytes, bytearray, memoryview


def as_keys(keys: Any, device: Device = CPU, name: str = "keys") -> Array:
    """A contiguous int64 array of the same shape on `device`: `keys` itself if it is one."""
    if device is not CPU:
        return _as_gpu_keys(keys, device, name)
    if are_keys(keys):
        return keys
    if type(keys) is int and -(2**63) <= keys < 2**63:
        return np.array(keys, np.int64)
    if isinstance(keys, (list, tuple)):
        flat = np.empty(len(keys), np.int64)
        if from_objects(keys if type(keys) is list else list(keys), flat) < 0:
            return flat
    shape = batch_shape(keys, name)
    if isinstance(keys, (list, tuple)) and all(shape_of(name, part) for part in keys):
        if any(shape_of(name, part) != shape[1:] for part in keys):
            raise ValueError(
                f"{name} must be rectangular, got lists of different lengths. "
                "Pass them flat; to pool them, give offsets too."
            )
        return np.stack([as_keys(part, CPU, name) for part in keys])
    if columns := _columns(keys):
        return np.stack([as_keys(column, CPU, name) for column in columns], axis=1)
    array = _exact_array(keys)
    if array.dtype.kind in "iu" or not array.size:
        return _as_int64(array)
    # For any other dtype the first element is at fault, unless a null made floats of integers.
    values = array.ravel().tolist() if array.dtype == object else [_worst(array)]
    flat = np.empty(len(values), np.int64)
    if (at := from_objects(values, flat)) >= 0:
        _refuse(next(filter(_is_null, values), values[at]), name)
    return flat.reshape(array.shape)


def batch_shape(keys: Any, name: str) -> tuple[int, ...]:
    """The shape that `keys` would have, refused before any is read if they are too many."""
    if extent(shape := shape_of(name, keys)) > MAX_BATCH:
        raise ValueError(
            f"one call takes at most {MAX_BATCH:,} keys, got {name} of shape {shape}; split them"
        )
    return shape


def _as_gpu_keys(keys: Any, device: Device, name: str) -> Array:
    if place_of(keys).startswith("cuda") and (keys := device.asarray(keys)).dtype.kind in "iu":
        batch_shape(keys, name)
        with device.active():
            keys = keys.view(np.int64) if keys.dtype == np.uint64 else keys
            return keys.astype(np.int64, order="C", copy=False)
    return device.asarray(as_keys(keys, CPU, name))


def as_key(key: Any, name: str = "a key") -> int:
    array = as_keys(key, CPU, name)
    if array.ndim:
        raise TypeError(f"{name} must be one integer, got shape {array.shape}; has_key takes many")
    return int(array)


def hash_keys(
    values: Any, *, salt: str | bytes | int | Iterable[Any] = "", null: str | None = None
) -> NDArray[np.int64]:
    """int64 keys, of the same shape, for strings, bytes or integers.

    The keys are the same in every process, on every platform and in every release. An integer and
    its plain decimal text give one key, and 64-bit integers never collide under one salt. Other
    text is XXH3-64 of its UTF-8.

    Args:
        values: one value, a list, an array, or a pandas, Polars or Arrow column or frame.
        salt: keeps features apart in one table. One salt, or one for each column (the last axis).
        null: the text that stands in for a null. Without it, a null raises TypeError.
    """
    if null is not None and not isinstance(null, str):
        raise TypeError(f"null must be the text that stands in for a null, got {null!r}")
    batch_shape(values, "values")
    columns = _columns(values)
    if isinstance(salt, _TEXT) or not isinstance(salt, Iterable):
        if not columns:
            return _hash_column(values, _seed(salt), null)
        salt = [salt] * len(columns)
    count = len(columns)
    if not columns:
        values = _exact_array(values)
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
    array = _exact_array(values)
    keys = np.empty(array.size, np.int64)
    if array.dtype.kind in "iu":
        hash_integers(_as_int64(array).ravel(), seed, keys)
        return keys.reshape(array.shape)
    if array.dtype.kind in "mM":  # as objects, some would turn into integers
        raise TypeError(f"hash_keys takes strings, bytes or integers, got {array.dtype}")
    objects = array.astype(object, copy=False).ravel()
    if others := hash_objects(objects, seed, keys):
        for value in objects[others]:
            if not _is_null(value):
                raise TypeError(
                    f"hash_keys takes strings, bytes or integers, got {_describe(value)}. Read the "
                    'column as text (dtype=str), or as integers that allow blanks (dtype="Int64").'
                )
        if null is None:
            raise TypeError(
                f"values has a null ({objects[others[0]]}) at position {others[0]}. "
                'Drop it, or name a stand-in such as null="<missing>".'
            )
        keys[others] = _hash_column(null, seed, None)
    return keys.reshape(array.shape)


def _columns(frame: Any) -> list[Any]:
    """A data frame's columns, each with its own dtype. Nothing for anything else."""
    if not hasattr(frame, "columns") or len(getattr(frame, "shape", ())) != 2:
        return []
    if hasattr(frame, "iloc"):  # pandas
        return [column for _, column in frame.items()]
    return list(frame.get_columns() if hasattr(frame, "get_columns") else frame.columns)


def _exact_array(values: Any) -> NDArray[Any]:
    """An array in which no integer has become a float, and no null a number."""
    if (
        isinstance(values, range)
        and max(map(abs, (values.start, values.stop, values.step))) < 2**62
    ):
        return values.start + values.step * np.arange(len(values))
    values = buffers_as_bytes(values)
    if isinstance(values, (*LISTS, int, str, bytes)):
        return np.array(values, object)
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.array(values.tolist(), object)
    if hasattr(values, "to_pylist") and getattr(values, "null_count", None):  # Arrow may hide them
        return np.array(values.to_pylist(), object)
    array: NDArray[Any] = CPU.asarray(values)
    # pandas and Polars hand NumPy floats for integers that have nulls among them.
    if array.dtype.kind == "f" and np.isnan(array).any():
        to_list = getattr(values, "tolist", None) or getattr(values, "to_list", None)
        if to_list and not isinstance(values, np.ndarray):
            return np.array(to_list(), object)
    return array


def _as_int64(array: NDArray[Any]) -> NDArray[np.int64]:
    if array.dtype == np.uint64:
        array = array.view(np.int64)
    return (
        np.require(array, np.int64, ["C", "A"]) if array.size else np.empty(array.shape, np.int64)
    )


def _worst(array: NDArray[Any]) -> Any:
    return array.flat[np.isnan(array).argmax() if array.dtype.kind == "f" else 0]


def _is_null(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _describe(value: Any) -> str:
    return f"{type(value).__name__} ({reprlib.repr(value)})"


def _refuse(value: Any, name: str) -> NoReturn:
    if type(value) is int:
        raise OverflowError(
            f"{name} must fit in 64 bits, got an integer of {value.bit_length()} bits. "
            "Use sparsetable.hash_keys for longer ids."
        )
    got = _describe(value)
    if _is_null(value):
        got, remedy = f"a null, {got}", "Drop or fill the nulls, and read the column as integers."
    elif isinstance(value, bool | np.bool_):
        remedy = "To select by a mask, use np.flatnonzero(mask)."
    elif isinstance(value, float | np.floating):
        remedy = (
            'Ids above 2**53 lose digits as floats; read the column with dtype="int64", '
            "or use sparsetable.hash_keys for text."
        )
    elif isinstance(value, str | bytes):
        got, remedy = f"a string, {got}", "Turn text into keys with sparsetable.hash_keys."
    else:
        remedy = "Pass an integer, or a list or array of them."
    raise TypeError(f"{name} must be integers, got {got}. {remedy}")
