"""Stores hold rows; a device makes stores and has the kernels that need none."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import numpy as np

from sparsetable._store.base import Device
from sparsetable._store.cpu.device import CPU

__all__ = ["CPU", "device_of", "get_device", "on_its_device", "place_of"]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)  # plain or pinned; plain or managed


def get_device(name: Any) -> Device:
    """The device that a user named, as text or as a torch.device."""
    if (text := str(name)) == "cpu":
        return CPU
    if not (match := re.fullmatch(r"cuda(?::(\d{1,9}))?", text)):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {name!r}")
    try:
        cuda = import_module("sparsetable._store.cuda.device")
    except ImportError as error:
        raise ImportError(
            f"device={text!r} needs CuPy. Install sparsetable's extra cuda12 or cuda13, whichever "
            f'nvidia-smi shows, as in pip install ".[cuda13]". Importing it failed: {error}'
        ) from error
    return cast(Device, cuda.gpu(match[1] and int(match[1])))


def place_of(array: Any) -> str:
    """The name of the device that an array is on. Lists and the like are on the CPU."""
    if type(array) is np.ndarray or not hasattr(array, "__dlpack_device__"):
        return "cpu"
    try:
        kind, number = array.__dlpack_device__()
    except TypeError:  # Arrow's answer for text and nulls
        return "cpu"
    if kind in _DLPACK_CUDA:
        return f"cuda:{number}"
    return "cpu" if kind in _DLPACK_HOST else str(array.device)


def device_of(array: Any) -> Device:
    return get_device(place_of(array))


def on_its_device(function: _Function) -> _Function:
    """Run `function` with the device of its first argument, a table or an array, active."""
    first = next(iter(inspect.signature(function).parameters))

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        owner = args[0] if args else kwargs.get(first)
        place = getattr(owner, "device", None)
        place = place if type(place) is str else place_of(owner)
        if not place.startswith("cuda"):
            return function(*args, **kwargs)
        with get_device(place).active():
            return function(*args, **kwargs)

    return cast(_Function, call)
