"""Arrays as tensors, and the few things that torch offers only under private names."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.dlpack import from_dlpack

from sparsetable._arrays import BFLOAT16
from sparsetable._store.base import Array


def to_tensor(array: Array) -> Tensor:
    """A tensor over the same memory, on the same device."""
    if array.dtype == BFLOAT16:  # which torch and NumPy cannot exchange by name
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else from_dlpack(array)


def after_backward(action: Callable[[], None]) -> None:
    """Run `action` once this backward pass has succeeded, after the actions given earlier."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def is_inside_ddp() -> bool:
    """Whether a DistributedDataParallel model's forward is running."""
    return DistributedDataParallel._active_ddp_module is not None


def owns_memory(tensor: Tensor) -> bool:
    """Whether no other tensor or array can write to this one's memory."""
    storage = tensor.untyped_storage()  # which is the second owner
    return bool(storage.resizable() and torch._C._storage_Use_Count(storage._cdata) <= 2)
