"""LoDTensor: a batch of sequences of different lengths, stored end to end."""

from collections.abc import Iterable
from typing import Any

from sparsetable._arrays import as_tensor
from sparsetable._bags import as_offsets
from sparsetable._checks import MAX_DEPTH, short_list
from sparsetable._store.base import Array


class LoDTensor:
    """Rows of `data`, divided into sequences by levels of offsets.

    Sequence i of the last level is data[lod[-1][i]:lod[-1][i + 1]]. Each earlier level groups the
    sequences of the next in the same way. `data` is shared, not copied.
    """

    def __init__(self, data: Any, lod: Iterable[Any]) -> None:
        self._device, self._data = as_tensor(data, "data")
        self._levels: list[Array] = []
        count, counted = len(self._data), "len(data)"
        for depth, level in reversed(list(enumerate(short_list("lod", lod, MAX_DEPTH)))):
            self._levels.insert(0, as_offsets(level, f"lod[{depth}]", count, counted))
            count, counted = len(self._levels[0]) - 1, f"the number of sequences in lod[{depth}]"

    @property
    def data(self) -> Array:
        """The sequences' rows, end to end."""
        return self._data

    @property
    def device(self) -> str:
        """Where `data` lives."""
        return self._device.name

    @property
    def lod(self) -> list[list[int]]:
        """The levels of offsets, outermost first."""
        return [level.tolist() for level in self._levels]

    def __repr__(self) -> str:
        counts = [len(level) - 1 for level in self._levels]
        return f"LoDTensor(shape={self.data.shape}, dtype={self.data.dtype}, sequences={counts})"
