"""Other frameworks' arrays, streams and memory, which tables accept without importing them.

This is the one file outside `sparsetable.torch` that knows of torch. If the user has not imported
it, there is no tensor to take and no stream to wait for.
"""

import sys
from typing import Any, NamedTuple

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


def for_dlpack(array: Any) -> Any:
    """What to give `from_dlpack`. For a tensor, the caller must then wait for torch's stream.

    A tensor's own `__dlpack__` refuses a per-thread stream, and a GPU that is not torch's current.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return array
    # Torch exports neither a graph nor a lazy sign.
    return torch.utils.dlpack.to_dlpack(array.detach().resolve_conj().resolve_neg())


def current_gpu() -> int | None:
    """The framework's choice, of which it may not have told CUDA yet."""
    return int(torch.cuda.current_device()) if (torch := _torch_on_gpus()) else None


class _Stream(NamedTuple):
    """The CUDA stream protocol, which the streams of older versions of torch lack."""

    stream: Any

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream.cuda_stream


def current_stream(device: str) -> Any:
    """The framework's stream on a GPU, or None if it uses no GPU."""
    return _Stream(torch.cuda.current_stream(device)) if (torch := _torch_on_gpus()) else None


def release_gpu_memory() -> bool:
    """Empty the framework's cache, which may hold most of what is free. False if it has none."""
    if torch := _torch_on_gpus():
        torch.cuda.empty_cache()
    return torch is not None
