"""Other frameworks' arrays, streams and memory, which tables accept without importing them.

This is the one file outside `sparsetable.torch` that knows of torch. If the user has not imported
it, there is no tensor to take and no stream to wait for.
"""

import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np


def _torch_on_gpus() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def to_numpy(array: Any) -> Any:
    """Any array, on the host. It is copied only if it must be."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        if array.dtype == torch.bfloat16:  # NumPy does not know it
            return array.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
        return array.numpy(force=True)
    return array.get() if type(array).__module__ == "cupy" else np.asarray(array)


def through_dlpack(from_dlpack: Callable[[Any], Any], array: Any, gpu: int) -> Any:
    if not (torch := _torch_on_gpus()) or not isinstance(array, torch.Tensor):
        return from_dlpack(array)
    # Torch has a current device of its own, and exports neither a graph nor a lazy sign.
    with torch.cuda.device(gpu):
        return from_dlpack(array.detach().resolve_conj().resolve_neg())


def current_gpu() -> int | None:
    """The framework's choice, of which it may not have told CUDA yet."""
    return int(torch.cuda.current_device()) if (torch := _torch_on_gpus()) else None


def current_stream(device: str) -> Any:
    """The framework's stream on a GPU, or None if it uses no GPU."""
    return torch.cuda.current_stream(device) if (torch := _torch_on_gpus()) else None


def release_gpu_memory() -> bool:
    """Empty the framework's cache, which may hold most of what is free. False if it has none."""
    if torch := _torch_on_gpus():
        torch.cuda.empty_cache()
    return torch is not None
