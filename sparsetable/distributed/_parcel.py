"""Getting a large array through Ray at the speed of one memcpy.

Ray starts six threads to copy each buffer above a megabyte, which for a batch's rows takes several
times as long as copying them. So they go as pieces below that size, which arrive side by side.
"""

from collections.abc import Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

from sparsetable._store.base import Array

_PIECE = 15 << 16  # bytes; a multiple of Ray's alignment, so that it leaves no gaps


class _Parcel:
    def __init__(self, array: Array) -> None:
        self.array = array

    def __reduce__(self) -> tuple[Any, ...]:
        data = np.ascontiguousarray(self.array).reshape(-1).view(np.uint8)
        pieces = [data[at : at + _PIECE] for at in range(0, len(data), _PIECE)]
        return _unpack, (pieces, self.array.dtype, self.array.shape)


def _unpack(pieces: Sequence[Array], dtype: Any, shape: tuple[int, ...]) -> Array:
    if all(a.ctypes.data + len(a) == b.ctypes.data for a, b in pairwise(pieces)):
        interface = {**pieces[0].__array_interface__, "shape": (sum(map(len, pieces)),)}
        data = np.asarray(SimpleNamespace(__array_interface__=interface, pieces=pieces))
    else:
        data = np.concatenate(pieces)
    return data.view(dtype).reshape(shape)


def parcel(array: Array) -> Any:
    """Something to send in place of `array`, which arrives as an equal array."""
    return array if array is None or array.nbytes <= _PIECE else _Parcel(array)
