"""Operators on plain arrays."""

import math
from typing import Any

import numpy as np

from sparsetable._arrays import (
    as_dtype,
    as_out,
    as_tensor,
    cast,
    check_indices,
    is_aligned,
    is_plain,
)
from sparsetable._checks import MAX_DEPTH, extent, shape_of, short_list, whole_number
from sparsetable._store import CPU, get_device, on_its_device, place_of
from sparsetable._store.base import Array, Device, matrix
from sparsetable.keys import as_keys


def fill(
    shape: Any, value: Any, *, dtype: Any = "float32", device: Any = "cpu", force_cpu: bool = False
) -> Array:
    """An array of `shape`, from `value`, which lists its elements in row-major order."""
    sizes = short_list("shape", shape, MAX_DEPTH) if shape_of("shape", shape) else [shape]
    shape = tuple(whole_number("shape", size) for size in sizes)
    target, dtype = get_device("cpu" if force_cpu else device), as_dtype(dtype)
    given = shape_of("value", value)
    if extent(given) <= extent(shape):  # or else it may be too vast to convert
        if dtype.kind in "iub" and CPU.asarray(value).dtype.kind == "f":
            value = _whole_numbers(value, dtype)
        value = cast(CPU, value, dtype, "value")
        if math.prod(given := value.shape) == math.prod(shape):
            return target.asarray(value.reshape(shape).copy())
    raise ValueError(
        f"shape {shape} has {math.prod(shape)} elements, but value has {math.prod(given)}"
    )


def _whole_numbers(value: Any, dtype: np.dtype[Any]) -> list[int]:
    """Paddle lists the elements as floats, whatever the dtype."""
    numbers = (
        np.array(value if place_of(value) == "cpu" else CPU.asarray(value), object).ravel().tolist()
    )
    for number in numbers:
        if number % 1 != 0:
            raise TypeError(f"value has {number}, which is not a whole number as {dtype} needs")
    return [int(number) for number in numbers]


@on_its_device
def copy_matrix_rows(src: Any, index: Any, dst: Any, is_src_index: bool) -> Array:
    """dst[i] = src[index[i]] if `is_src_index`; otherwise dst[index[i]] = src[i]. Returns `dst`.

    Of repeated indices into `dst`, the last wins. `src` and `dst` may overlap.
    """
    if not isinstance(is_src_index, int | np.integer | np.bool_):
        raise TypeError(f"is_src_index must be True or False, got {type(is_src_index).__name__}")
    device, source = as_tensor(src, "src")
    shape, index = shape_of("dst", dst), as_keys(index, device, "index")
    if source.ndim != 2 or len(shape) != 2 or source.shape[1] != shape[1]:
        raise ValueError(
            f"src and dst must be matrices of one width, got shapes {source.shape} and {shape}"
        )
    target = as_out(device, dst, source.dtype, shape, "dst")
    sides = [("src", len(source)), ("dst", len(target))]
    (indexed, height), (other, count) = sides if is_src_index else sides[::-1]
    if index.shape != (count,):
        raise ValueError(
            f"index must be flat, with {other}'s {count} rows; got shape {index.shape}"
        )
    check_indices(index, height, "index", indexed)
    index = index.copy() if device.may_overlap(index, target) else index
    overlap = device.may_overlap(source, target)
    if _has_whole_rows(source) and _has_whole_rows(target) and not overlap:
        device.copy_rows(source, index, target, gather=bool(is_src_index))
    elif is_src_index:
        target[...] = take(device, source, index)
    else:
        places, inverse, _ = device.distinct(index)
        last = device.xp.empty((len(places), shape[1]), source.dtype)
        target[places] = device.copy_rows(source, inverse, last, gather=False)
    return dst


def take(device: Device, array: Array, index: Array) -> Array:
    """array[index], for a flat index that is in range."""
    if not (is_plain(array) or _has_whole_rows(array)):
        return array[index]  # the kernel would first copy all of it
    rows = device.copy_rows(matrix(array), index, None, gather=True)
    return rows if array.ndim == 2 else rows.reshape(len(index), *array.shape[1:])


def _has_whole_rows(array: Array) -> bool:
    return bool(array.ndim == 2 and array.strides[1] == array.itemsize and is_aligned(array))
