"""Checking and converting the arrays that are not keys: values, gradients and outputs."""

import math
from collections.abc import Iterable
from itertools import islice
from reprlib import repr as brief
from typing import Any

import ml_dtypes
import numpy as np

from sparsetable._checks import LISTS, extent, one_of, shape_of, whole_number
from sparsetable._keys import are_below, are_keys, is_masked
from sparsetable._store import CPU, device_of, place_of
from sparsetable._store.base import (
    MAX_BATCH,
    MAX_WIDTH,
    Array,
    Device,
    Layout,
    Quantization,
    unrepeated,
)
from sparsetable._store.overflow import largest_finite
from sparsetable._vectors import from_column

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = (np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64"))
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NAMES = ["bool", *_INTEGERS, *map(str, FLOATS), "complex64", "complex128"]
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in _NAMES}
_NATIVE = frozenset(DTYPES.values())
_MAX_AXES = 16
_HELD_BY_ALL_FLOATS = 65504


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """A dtype that tables hold, from its name or from NumPy's or torch's type."""
    if isinstance(dtype, np.dtype) and dtype in _NATIVE:
        return dtype
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except TypeError:
            name = ""
    if name not in DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}")
    return DTYPES[name]


def as_quantization(dtype: Any) -> Quantization | None:
    """The one that `dtype` names, if any."""
    if isinstance(dtype, np.dtype):
        return None
    return Quantization.__members__.get(str(dtype).removeprefix("torch."))


def as_row_shape(dim: Any) -> tuple[int, ...]:
    sizes = dim if isinstance(dim, Iterable) and not isinstance(dim, str) else [dim]
    shape = tuple(whole_number("dim", size, 1) for size in islice(sizes, _MAX_AXES + 1))
    if math.prod(shape) > MAX_WIDTH or len(shape) > _MAX_AXES:
        raise ValueError(
            f"a row has at most {MAX_WIDTH:,} elements on {_MAX_AXES} axes, got dim={brief(dim)}. "
            "dim is the size of one row; the number of rows grows by itself."
        )
    return shape


def _as_array(device: Device, values: Any, name: str) -> Array:
    """The conversion drops a mask, which would silently use the numbers that it hides."""
    array = device.asarray(values)
    if array is not values and is_masked(values, array.ndim):
        raise ValueError(
            f"{name} is a masked array with masked elements, and a table has no mask. "
            "Fill them, as with .filled(0), or leave out those keys."
        )
    return array


def as_tensor(array: Any, name: str) -> tuple[Device, Array]:
    """An array of rows, of a dtype that tables hold, on the device that it is on."""
    if type(array) is np.ndarray and array.ndim and array.dtype in _NATIVE:
        return CPU, array
    if isinstance(array, LISTS) and extent(shape := shape_of(name, array)) > MAX_BATCH:
        raise ValueError(f"{name} has shape {shape}, which is too much for lists; pass an array")
    device = device_of(array)
    array = _as_array(device, array, name)
    if not array.ndim:
        raise ValueError(f"{name} must have an axis of rows, got a scalar")
    return device, array.astype(as_dtype(array.dtype), copy=False)


def bytes_of(array: Array) -> memoryview:
    """Those of a contiguous array on the host, whatever its dtype."""
    return array.reshape(-1).view(np.uint8).data  # type: ignore[no-any-return]


def scalar_or_array(result: Array) -> Any:
    """One key gives a Python scalar."""
    return result if result.ndim else result.item()


def is_aligned(array: Array) -> bool:
    return getattr(array.flags, "aligned", True)  # CuPy's always are


def is_plain(array: Array) -> bool:
    """Whether a kernel can take `array` as it is."""
    return array.flags.c_contiguous and is_aligned(array)


def check_indices(
    indices: Array, height: int, name: str, owner: str, error: type[Exception] = IndexError
) -> None:
    if are_keys(indices) and are_below(indices, height):
        return
    unsigned = indices.view(np.uint64)  # so that one pass finds the negative ones too
    if indices.size and unsigned.max() >= height:
        index = indices.reshape(-1)[(unsigned >= height).argmax()]
        raise error(f"{name} {index} is outside [0, {height}), which is what {owner} allows")


def cast(
    device: Device, values: Any, dtype: np.dtype[Any], name: str, casting: str = "same_kind"
) -> Array:
    """`values` as `dtype`, by NumPy's same_kind rule, except that integers go by value."""
    if device is not CPU and place_of(values) == "cpu":
        return device.asarray(cast(CPU, values, dtype, name, casting))
    array = _as_array(device, values, name)
    if array.dtype == dtype:
        return array
    if casting == "no":
        raise TypeError(f'with casting="no", {name} must be {dtype}, got {array.dtype}')
    if array.size > 1 and 0 in array.strides:  # broadcast: cast each value once
        once = array[unrepeated(array.strides)].copy()
        return device.xp.broadcast_to(cast(device, once, dtype, name), array.shape)
    inexact = array.dtype.kind in ("fO" if dtype.kind in "iub" else "O")
    if inexact and isinstance(values, list | tuple | int):
        # NumPy makes floats or objects of integers that no one dtype holds.
        exact = np.array(values, object)
        if all(isinstance(value, int | np.integer) for value in exact.flat):
            _check_range(exact, dtype, name)
            return (exact if dtype.kind in "iub" else exact.astype(float)).astype(dtype)
    if array.dtype.kind in "iu":
        _check_range(array, dtype, name)
    elif not np.can_cast(_standard(array.dtype), _standard(dtype), "same_kind"):
        raise TypeError(
            f"{name} must be {dtype} or of a kind that casts to it, got {array.dtype}. "
            "Convert with astype if that is what you mean."
        )
    return array.astype(dtype, copy=False)


def _standard(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float16) if dtype == BFLOAT16 else dtype


def _check_range(integers: Array, dtype: np.dtype[Any], name: str) -> None:
    if not integers.size or np.can_cast(integers.dtype, dtype):
        return
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "b":
        least, most = 0, 1
    else:
        least, most = -int(largest_finite(dtype)), int(largest_finite(dtype))
    for value in int(integers.min()), int(integers.max()):
        if not least <= value <= most:
            raise _range_error(name, value, dtype)


def _range_error(name: str, value: object, dtype: np.dtype[Any]) -> OverflowError:
    return OverflowError(f"{name} has {value}, which {dtype} cannot hold; use a wider dtype")


def as_rows(
    device: Device,
    layout: Layout,
    values: Any,
    keys: Array,
    dtype: np.dtype[Any],
    name: str,
    casting: str = "same_kind",
    is_written: bool = True,
) -> Array:
    """`values`, cast and broadcast to a 2-D array with a row for each key."""
    wanted = keys.shape + layout.shape
    is_exact = type(values) is np.ndarray and values.dtype is dtype is layout.dtype
    if is_exact and device is CPU and values.shape == wanted and casting == "same_kind":
        return values.reshape(keys.size, layout.width)
    one_of("casting", casting, ("same_kind", "no"))
    if _is_longer(values, wanted, name):
        raise _broadcast_error(shape_of(name, values), keys.shape, layout.shape)
    if keys.ndim == 1 and (type(values) is not np.ndarray or values.dtype == object):
        values = from_column(values, layout.shape, name)
    stored = layout.dtype if is_written else dtype
    is_small = type(values) in (int, float) and abs(values) <= _HELD_BY_ALL_FLOATS
    if stored.kind in "fVc" and not is_small and casting != "no":
        values = _cast_floats(device, values, dtype, stored, name)
    else:
        values = cast(device, values, dtype, name, casting)
    if device is CPU and not values.ndim:  # as below, in a fifth of the time
        return np.ndarray((keys.size, layout.width), values.dtype, values.reshape(1), 0, (0, 0))
    if values.shape != wanted and (keys.size or values.shape != (0,)):
        try:
            values = device.xp.broadcast_to(values, wanted)
        except ValueError:
            raise _broadcast_error(values.shape, keys.shape, layout.shape) from None
    return values.reshape(keys.size, layout.width)


def _cast_floats(
    device: Device, values: Any, dtype: np.dtype[Any], stored: np.dtype[Any], name: str
) -> Array:
    """`cast`, unless a finite value would be infinite as `stored`."""
    if getattr(values, "dtype", None) is stored:
        return cast(device, values, dtype, name)
    try:
        with np.errstate(over="raise", invalid="ignore"):
            if stored.itemsize > 2:
                return cast(device, values, dtype, name)
            # Neither a sum that is rounded later nor a cast to bfloat16 reports its overflow.
            wide = cast(device, values, np.dtype(np.float32), name)
            if wide.size and not max(wide.max(), -wide.min()) <= largest_finite(stored):
                xp = device.xp
                if (xp.isinf(wide.astype(stored)) & xp.isfinite(wide)).any():
                    raise FloatingPointError
            return wide if dtype != stored else cast(device, values, dtype, name)
    except FloatingPointError:
        given = CPU.asarray(values).astype(np.complex128 if stored.kind == "c" else np.float64)
        value = given.flat[np.where(np.isfinite(given), abs(given), 0).argmax()]
        raise _range_error(name, f"{value:g}", stored) from None


def _is_longer(values: Any, shape: tuple[int, ...], name: str) -> bool:
    """Whether lists hold more than `shape` does, which is known before they are converted."""
    return isinstance(values, LISTS) and extent(shape_of(name, values)) > extent(shape)


def _broadcast_error(
    got: tuple[int, ...], keys: tuple[int, ...], row: tuple[int, ...]
) -> ValueError:
    return ValueError(
        f"values of shape {got} do not broadcast to {keys + row}, "
        f"which is the keys' shape {keys} and then the row's {row}"
    )


def as_shaped(
    device: Device, values: Any, dtype: np.dtype[Any], shape: tuple[int, ...], name: str
) -> Array:
    """A gradient or weights. These must have exactly their shape: broadcasting would hide a bug."""
    if device is not CPU and place_of(values) == "cpu":
        return device.asarray(as_shaped(CPU, values, dtype, shape, name))
    if _is_longer(values, shape, name):
        raise ValueError(f"{name} must have shape {shape}, got {shape_of(name, values)}")
    array = _as_array(device, values, name)
    if array.dtype != dtype:
        with np.errstate(over="ignore"):  # the step refuses what became infinite
            array = cast(device, array, dtype, name)
    if array.shape != shape and (array.shape != (0,) or math.prod(shape)):
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def as_gradient(device: Device, layout: Layout, grad: Any, shape: tuple[int, ...]) -> Array:
    """The gradient of a result that has a row for each entry of `shape`, as a matrix."""
    grad = as_shaped(device, grad, layout.read_dtype, shape + layout.shape, "the gradient")
    return grad.reshape(math.prod(shape), layout.width)


def as_out(
    device: Device, out: Any, dtype: np.dtype[Any], shape: tuple[int, ...], name: str = "out"
) -> Array:
    """The caller's output, as an array over the same memory."""
    if not hasattr(out, "__dlpack__") or place_of(out) != device.name:
        got = f"{type(out).__name__} on {place_of(out)}"
        raise TypeError(f"{name} must be an array on {device.name}, got {got}")
    array = device.asarray(out)
    if array.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if not getattr(array.flags, "writeable", True):
        raise ValueError(f"{name} is read-only; pass an array that can be written")
    return array
