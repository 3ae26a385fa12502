"""Getting a message through Ray quickly.

Ray sends an argument of up to 100 KiB with the call itself. A larger one goes through its object
store, which costs as much as sending several such pieces. There it starts six threads to copy each
buffer above a megabyte, which for a batch's rows takes several times as long as copying them. And
for all but bytes it uses a slower pickler than Python's own.
"""

import pickle
from collections.abc import Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sparsetable._store.base import Array

_DIRECT_BYTES = 99 << 10
_PIECE_BYTES = 15 << 16  # a multiple of Ray's alignment, so that it leaves no gaps


class _Stored(NamedTuple):
    """A pickle, and in pieces each of the buffers that it refers to."""

    head: bytes
    buffers: list[list[Array]]


def pack(message: Any, most: int) -> list[Any]:
    """`message` as up to `most` things to give Ray."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(message, 5, buffer_callback=buffers.append)
    if len(head) + sum(buffer.raw().nbytes + 64 for buffer in buffers) <= most * _DIRECT_BYTES:
        return _cut(pickle.dumps(message, 5) if buffers else head, _DIRECT_BYTES)
    return [_Stored(head, [_cut(np.frombuffer(b.raw(), np.uint8), _PIECE_BYTES) for b in buffers])]


def unpack(parcels: Sequence[Any]) -> Any:
    if isinstance(first := parcels[0], _Stored):
        return pickle.loads(first.head, buffers=map(_joined, first.buffers))
    return pickle.loads(b"".join(parcels))


def _cut(data: Any, size: int) -> list[Any]:
    return [data[at : at + size] for at in range(0, max(len(data), 1), size)]


def _joined(pieces: Sequence[Array]) -> Array:
    """Without a copy if they arrived side by side."""
    if len(pieces) == 1:
        return pieces[0]
    if any(a.ctypes.data + len(a) != b.ctypes.data for a, b in pairwise(pieces)):
        return np.concatenate(pieces)
    interface = {**pieces[0].__array_interface__, "shape": (sum(map(len, pieces)),)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, pieces=pieces))
