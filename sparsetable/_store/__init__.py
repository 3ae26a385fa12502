"""Stores hold rows; a device makes stores and has the kernels that need none."""

from typing import Any

from sparsetable._store.base import Device
from sparsetable._store.cpu.device import CPU


def get_device(name: Any) -> Device:
    """The device that a user named, as text or as a torch.device."""
    if str(name) != "cpu":
        raise ValueError(f"device must be 'cpu', the only one in this version; got {name!r}")
    return CPU


def device_of(array: Any) -> Device:
    """The device that an array is on. Lists and the like are on the CPU."""
    return get_device(getattr(array, "device", "cpu") if hasattr(array, "__dlpack__") else "cpu")
