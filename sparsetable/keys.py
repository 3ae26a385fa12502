"""Turning what users hold into int64 keys, exactly."""

import reprlib
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from sparsetable._checks import LISTS, extent, shape_of
from sparsetable._keys import (
    are_keys,
    buffers_as_bytes,
    from_objects,
)
from sparsetable._lists import is_null
from sparsetable._store import CPU, place_of
from sparsetable._store.base import MAX_BATCH, Array, Device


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
    if columns := columns_of(keys):
        return np.stack([as_keys(column, CPU, name) for column in columns], axis=1)
    array = exact_array(keys)
    if array.dtype.kind in "iu" or not array.size:
        return as_int64(array)
    # For any other dtype the first element is at fault, unless a null made floats of integers.
    values = array.ravel().tolist() if array.dtype == object else [_culprit(array)]
    flat = np.empty(len(values), np.int64)
    if (at := from_objects(values, flat)) >= 0:
        _refuse(next(filter(is_null, values), values[at]), name)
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


def columns_of(frame: Any) -> list[Any]:
    """A data frame's columns, each with its own dtype. Nothing for anything else."""
    if not hasattr(frame, "columns") or len(getattr(frame, "shape", ())) != 2:
        return []
    if hasattr(frame, "iloc"):  # pandas
        return [column for _, column in frame.items()]
    return list(frame.get_columns() if hasattr(frame, "get_columns") else frame.columns)


def exact_array(values: Any) -> NDArray[Any]:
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


def as_int64(array: NDArray[Any]) -> NDArray[np.int64]:
    if array.dtype == np.uint64:
        array = array.view(np.int64)
    return (
        np.require(array, np.int64, ["C", "A"]) if array.size else np.empty(array.shape, np.int64)
    )


def _culprit(array: NDArray[Any]) -> Any:
    return array.flat[np.isnan(array).argmax() if array.dtype.kind == "f" else 0]


def with_type(value: Any) -> str:
    """How an error message shows a value."""
    return f"{type(value).__name__} ({reprlib.repr(value)})"


def _refuse(value: Any, name: str) -> NoReturn:
    if type(value) is int:
        raise OverflowError(
            f"{name} must fit in 64 bits, got an integer of {value.bit_length()} bits. "
            "Use sparsetable.hash_keys for longer ids."
        )
    got = with_type(value)
    if is_null(value):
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
