"""Arrays as tensors, and back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from sparsetable._arrays import BFLOAT16
from sparsetable._keys import are_keys
from sparsetable._store import CPU
from sparsetable._store.base import Array, Device, unrepeated
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.interop import current_stream
from sparsetable.keys import as_keys

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ON_HOST = CPU.active()
_INDEX_DTYPES = (torch.int64, torch.int32)


def uncompiled(function: _Function) -> _Function:
    """Keep torch.compile out of `function` and all that it calls."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def active(device: Device) -> AbstractContextManager[None]:
    """Inside this, a table's work is on torch's current stream."""
    return _ON_HOST if device is CPU else device.active(current_stream(device.name))


def to_tensor(array: Array) -> Tensor:
    """A tensor over the same memory, on the same device."""
    if not isinstance(array, np.ndarray):
        return from_dlpack(array)
    if array.itemsize == 2 and array.dtype == BFLOAT16:  # unknown to from_numpy
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return cast(torch.dtype, getattr(torch, dtype.name))


def new_tensor(
    shape: tuple[int, ...], dtype: np.dtype[Any], device: Device
) -> tuple[Tensor, Array]:
    """An empty tensor in torch's own memory, and an array over it."""
    tensor = torch.empty(shape, dtype=torch_dtype(dtype), device=device.name)
    return tensor, device.asarray(tensor)


def to_keys(input: Any, device: Device, name: str = "keys") -> Array:
    if type(input) is Tensor and input.dtype in _INDEX_DTYPES and (device is CPU or input.is_cpu):
        input = input.numpy() if input.is_cpu else input.cpu().numpy()
        if device is CPU and are_keys(input):
            return input
    return as_keys(input, device, name)


def densified(grad: Tensor) -> Tensor:
    return grad.to_dense() if grad.is_sparse else grad


def host_rows(grad: Tensor, width: int) -> Array:
    """A gradient as a matrix on the host, over the same memory if it can be."""
    grad = densified(grad)
    try:
        rows = grad.numpy()
    except (RuntimeError, TypeError):  # this is rare, and forcing takes twice as long
        rows = grad.numpy(force=True)
    return rows.reshape(-1, width)


def copy_to_rows(grad: Tensor, device: Device, width: int) -> tuple[Array, float | None]:
    """A copy of a gradient, which may be the caller's buffer or a dense parameter's gradient.

    With it comes its largest magnitude, if that was free to find. `device` must be active.
    """
    if device is CPU:
        return kernels.copy_and_largest(host_rows(grad, width))
    grad = densified(grad).detach()
    once = unrepeated(grad.stride())  # the gradient of a sum is broadcast
    rows = device.xp.broadcast_to(device.asarray(grad[once]).copy(), grad.shape)
    return rows.reshape(-1, width), None
