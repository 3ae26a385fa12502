"""Arrays as tensors, and the few things that torch offers only under private names."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.dlpack import from_dlpack

from sparsetable._arrays import BFLOAT16
from sparsetable._store import CPU
from sparsetable._store.base import Array, Device, unrepeated
from sparsetable._store.interop import current_stream

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SMALL_BYTES = 64 << 10  # quicker to copy than to find out whether it must be


def uncompiled(function: _Function) -> _Function:
    """Keep torch.compile out of `function` and all that it calls."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def active(device: Device) -> AbstractContextManager[None]:
    """Inside this, a table's work is on torch's current stream."""
    return device.active(None if device is CPU else current_stream(device.name))


def to_tensor(array: Array) -> Tensor:
    """A tensor over the same memory, on the same device."""
    if not isinstance(array, np.ndarray):
        return from_dlpack(array)
    if array.dtype == BFLOAT16:  # unknown to from_numpy
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def new_tensor(
    shape: tuple[int, ...], dtype: np.dtype[Any], device: Device
) -> tuple[Tensor, Array]:
    """An empty tensor in torch's own memory, and an array over it."""
    tensor = torch.empty(shape, dtype=getattr(torch, dtype.name), device=device.name)
    return tensor, device.asarray(tensor)


def after_backward(action: Callable[[], None]) -> None:
    """Run `action` once this backward pass has succeeded, after the actions given earlier."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def is_plain_backward() -> bool:
    """Whether this pass is for all parameters: not autograd.grad, nor backward with `inputs`."""
    return torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call, no-any-return]


def is_inside_ddp() -> bool:
    """Whether a DistributedDataParallel model's forward is running."""
    return DistributedDataParallel._active_ddp_module is not None


def to_private_array(tensor: Tensor, device: Device) -> Array:
    """A detached `tensor` as an array that nobody else can change, copied if it must be.

    A gradient may be the caller's buffer, or share memory with a dense parameter's gradient.
    """
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.nbytes <= _SMALL_BYTES:
        return (tensor.numpy(force=True) if device is CPU else device.asarray(tensor)).copy()
    once = unrepeated(tensor.stride())
    if tensor[once].shape != tensor.shape:  # broadcast, as the gradient of a sum is
        return device.xp.broadcast_to(device.asarray(tensor[once].clone()), tensor.shape)
    tensor = tensor.contiguous()
    storage = tensor.untyped_storage()  # the second owner; not resizable if NumPy is one
    is_private = storage.resizable() and torch._C._storage_Use_Count(storage._cdata) <= 2
    array = device.asarray(tensor)
    if is_private:
        return array
    # The device's copy is parallel and reuses memory. It is quickest with long rows.
    width = array.shape[-1]
    rows = array.reshape(-1, width * math.gcd(array.size // width, 128))
    return device.copy_rows(rows, device.xp.arange(len(rows)), None, True).reshape(array.shape)
