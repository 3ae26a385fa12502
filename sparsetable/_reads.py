"""Reads with a default or an output, which tables and SelectedRows share.

Keys have been checked, and the backend's device is active.
"""

from typing import Any

from sparsetable._arrays import as_out, as_rows, is_plain
from sparsetable._backend.interface import Backend
from sparsetable._store.base import Array


def read(backend: Backend, keys: Array, missing: str, out: Any, found: Array = None) -> Array:
    """`Backend.read`, into any array that the caller gives."""
    if out is None:
        return backend.read(keys, missing)
    device, layout = backend.device, backend.config.layout
    target = as_out(device, out, layout.read_dtype, keys.shape + layout.shape)
    if is_plain(target) and missing != "error" and not device.may_overlap(keys, target):
        backend.read(keys, missing, target, found)
    else:
        rows = target.copy() if missing == "keep" else None
        target[...] = backend.read(keys, missing, rows, found)
    return out


def get(backend: Backend, keys: Array, default: Any, out: Any) -> Array:
    if default is None:
        return read(backend, keys, "zeros", out)
    device, layout = backend.device, backend.config.layout
    rows = as_rows(
        device, layout, default, keys, layout.read_dtype, "default", is_written=False
    ).copy()
    rows = backend.read(keys, "keep", rows.reshape(keys.shape + layout.shape))
    if out is None:
        return rows
    as_out(device, out, rows.dtype, rows.shape)[...] = rows
    return out


def get_into(backend: Backend, keys: Array, out: Any) -> Array:
    if out is None:
        raise TypeError("out must be an array, got None")
    keys = keys.copy()  # they may lie inside `out`
    found = backend.device.xp.empty(keys.shape, bool)
    read(backend, keys, "keep", out, found)
    if (padding_key := backend.config.padding_key) is not None:
        found |= keys == padding_key
    return keys[~found]
