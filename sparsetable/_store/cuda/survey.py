"""A step's one pass over its gradient, and all that the host must know to plan the step."""

from typing import NamedTuple

import cupy
import numpy as np

from sparsetable._store.base import Array, Gradient
from sparsetable._store.cuda import kernels
from sparsetable._store.cuda.groups import Groups
from sparsetable._store.cuda.kernels import Teams
from sparsetable._store.cuda.memory import Memory

# Without a wait, the sums need room for every key to be distinct. Past this, the wait is cheaper.
UNCOUNTED_BYTES = 1 << 30


class Findings(NamedTuple):
    summed: Gradient  # `largest` is that of its sums
    slots: Array  # of its keys
    absent: int
    # No value and no state that was ever written is larger than these.
    value_bound: float
    state_bound: float


class Survey:
    """It only launches. `facts` is for the host to fetch, perhaps with those of other tables."""

    def __init__(self, gradient: Gradient, memory: Memory, bounds: Array) -> None:
        self._memory, self._revision = memory, memory.revision
        dtype, width = gradient.rows.dtype, gradient.rows.shape[1]
        nbytes = len(gradient.keys) * width * dtype.itemsize
        groups = Groups(gradient.keys, is_counted=nbytes > UNCOUNTED_BYTES)
        self._keys, self._counts = groups.keys, groups.counts(gradient.counts)
        self._slots = memory.index.find(groups.keys)
        self._sums, largest = cupy.empty((len(groups), width), dtype), cupy.zeros(1, np.int64)
        module, vectors = kernels.for_rows(dtype, width)
        teams = Teams.of(len(groups), vectors)
        module.run("sum_and_measure", teams, groups.terms(gradient), self._sums, largest)
        is_used = groups.starts[:-1] < groups.size
        counts = [mask.sum(keepdims=True) for mask in (is_used, is_used & (self._slots < 0))]
        self.facts = cupy.concatenate([*counts, largest, bounds])

    def is_current(self, memory: Memory) -> bool:
        return memory is self._memory and memory.revision == self._revision

    def findings(self, facts: np.ndarray[tuple[int], np.dtype[np.int64]]) -> Findings:
        dtype, (used, absent) = self._sums.dtype, facts[:2].tolist()
        largest, *bounds = facts[2:].astype(f"u{dtype.itemsize}").view(dtype).tolist()
        keys, sums, counts = self._keys[:used], self._sums[:used], self._counts[:used]
        summed = Gradient(keys, sums, None, None, counts, largest, is_summed=True)
        return Findings(summed, self._slots[:used], absent, *bounds)


class Surveyed(Gradient):
    """A gradient as it was, with a survey whose facts the host has already."""

    known: tuple[Survey, Findings] | None = None  # None once it has been changed
