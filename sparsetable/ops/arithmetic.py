"""Arithmetic on SelectedRows."""

import math
from typing import Any

import numpy as np

from sparsetable._arrays import as_out, cast, check_indices, is_plain
from sparsetable._checks import instance_of, real_number, shape_of
from sparsetable._store import CPU, get_device, on_its_device
from sparsetable._store.base import Array, matrix, widened
from sparsetable._store.cpu.runtime import kernels
from sparsetable.ops.dense import take
from sparsetable.selected_rows import SelectedRows, euclidean_norm, joined, summed


def merge_add(*xs: SelectedRows) -> SelectedRows:
    """The sum, with sorted and distinct rows."""
    return joined(xs).merge()


@on_its_device
def merge_average(*xs: SelectedRows) -> SelectedRows:
    """`merge_add`, divided by the number of inputs. Integers become float64."""
    total = joined(xs)
    sums = summed(total, sort=True, dtype=np.dtype(np.float64))
    return total.like(sums.keys, sums.rows / len(xs))


@on_its_device
def add_to_dense(x: SelectedRows, dense: Any) -> Array:
    """Add `x` to the array `dense`, in place. Returns `dense`."""
    device, shape = get_device(instance_of("x", x, SelectedRows).device), shape_of("dense", dense)
    if not shape or shape[1:] != x.value.shape[1:] or x.height not in (None, shape[0]):
        raise ValueError(
            f"x has height {x.height} and rows of shape {x.value.shape[1:]}, "
            f"but dense has shape {shape}"
        )
    target = as_out(device, dense, device.asarray(dense).dtype, shape, "dense")
    check_indices(x.rows, len(target), "row", "dense")
    is_usual = device is CPU and x.dtype == target.dtype and target.dtype.char in "fd"
    if is_usual and is_plain(target) and not device.may_overlap(x.value, target):
        kernels.add_by_key(x.rows, matrix(x.value), matrix(target))
        return dense
    sums = summed(x, dtype=target.dtype)
    rows = cast(device, sums.rows, widened(target.dtype), "x").reshape(len(sums.keys), *shape[1:])
    rows += take(device, target, sums.keys)
    if is_plain(target):
        rows = matrix(rows).astype(target.dtype, copy=False)
        device.copy_rows(rows, sums.keys, matrix(target), gather=False)
    else:
        target[sums.keys] = rows
    return dense


@on_its_device
def clip_by_norm(x: SelectedRows, max_norm: float) -> SelectedRows:
    """`x` merged, and scaled down if need be so that its norm is at most `max_norm`."""
    max_norm = real_number("max_norm", max_norm, 0)
    sums = summed(instance_of("x", x, SelectedRows), sort=True, dtype=np.dtype(np.float64))
    norm = euclidean_norm(get_device(x.device), sums.rows)
    if not math.isfinite(norm):
        raise FloatingPointError(f"the norm of x is {norm}, so it cannot be clipped")
    return x.like(sums.keys, sums.rows * (max_norm / norm) if norm > max_norm else sums.rows)
