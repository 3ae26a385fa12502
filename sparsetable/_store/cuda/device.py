"""A GPU as a device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np

from sparsetable._store import CPU, interop, place_of
from sparsetable._store.base import Array, Device, Gradient, Layout, Store, unrepeated, widened
from sparsetable._store.cuda.context import on_gpu, on_stream, retrying_allocations
from sparsetable._store.cuda.groups import Groups, packed
from sparsetable._store.cuda.pages import bind_copy
from sparsetable._store.cuda.store import GpuStore
from sparsetable._store.cuda.survey import Surveyed

_UNREGISTERED = 0  # cudaMemoryType of ordinary host memory


class Gpu(Device):
    xp = cupy

    def __init__(self, number: int) -> None:
        self.name, self.number = f"cuda:{number}", number

    def new_store(self, layout: Layout) -> GpuStore:
        with self.active():
            return GpuStore(layout, self)

    @contextmanager
    def active(self, stream: Any = None) -> Iterator[None]:
        with on_gpu(self.number), retrying_allocations(), on_stream(self.name, stream):
            yield

    def asarray(self, array: Any) -> Array:
        if isinstance(array, cupy.ndarray) and array.device.id == self.number:
            return array
        if place_of(array) != self.name:  # another GPU's too, which spares ordering two devices
            return self._upload(CPU.asarray(array))
        exported = interop.for_dlpack(array)
        with self.active():  # which puts CuPy's stream after torch's
            return cupy.from_dlpack(exported)

    def _upload(self, array: np.ndarray[Any, Any]) -> Array:
        if array.dtype.kind in "OSUmM":
            raise TypeError(f"a GPU holds only numbers, got {array.dtype}")
        once = array[unrepeated(array.strides)] if array.size else array
        with self.active():
            # CuPy reads pinned memory later, when the caller may have refilled it.
            if cupy.cuda.runtime.pointerGetAttributes(once.ctypes.data).type != _UNREGISTERED:
                once = once.copy()
            uploaded = cupy.asarray(once, order="C")
        return uploaded if once.shape == array.shape else cupy.broadcast_to(uploaded, array.shape)

    def fetch(self, *arrays: Array) -> Sequence[Any]:
        joined = cupy.concatenate([array.astype(np.int64).reshape(-1) for array in arrays]).get()
        parts = np.split(joined, np.cumsum([array.size for array in arrays])[:-1])
        return [p.astype(a.dtype).reshape(a.shape) for p, a in zip(parts, arrays, strict=True)]

    def positions(self, mask: Array, count: int) -> Array:
        return packed(mask, count)

    def look_ahead(self, stores: Sequence[Store], gradients: Sequence[Gradient]) -> list[Gradient]:
        with self.active():
            surveys = {
                number: store.survey(gradients[number])
                for number, store in enumerate(stores)
                if isinstance(store, GpuStore) and store.layout.learns
            }
            fetched = self.fetch(*(survey.facts for survey in surveys.values())) if surveys else []
        result = list(gradients)
        for (number, survey), facts in zip(surveys.items(), fetched, strict=True):
            result[number] = surveyed = Surveyed(*gradients[number])
            surveyed.known = survey, survey.findings(facts)
        return result

    def may_overlap(self, one: Array, other: Array) -> bool:
        # cupy.may_share_memory misses two views of a tensor that came through DLPack.
        (start, stop), (other_start, other_stop) = cupy.byte_bounds(one), cupy.byte_bounds(other)
        return bool(start < other_stop and other_start < stop)

    def bincount(self, numbers: Array, weights: Array, length: int) -> Array:
        # cupy.bincount adds floats atomically, in any order.
        terms = Gradient(numbers, weights.astype(np.float64)[:, None])
        return Groups.of_sorted(numbers, length).sums(terms)[:, 0]

    def distinct(self, keys: Array, counts: Array | None = None) -> tuple[Array, Array, Array]:
        groups = Groups(keys)
        inverse = groups.numbers.astype(np.int64).reshape(keys.shape)
        return groups.keys, inverse, groups.counts(counts)

    def reduce_by_key(self, terms: Gradient, sort: bool = False) -> Gradient:
        groups = Groups(terms.keys)
        rows = terms.rows.astype(widened(terms.rows.dtype), copy=False)
        sums = groups.sums(Gradient(terms.keys, rows, terms.sources, terms.weights))
        keys, counts = groups.keys, groups.counts(terms.counts)
        if sort:
            order = cupy.argsort(keys)
            keys, counts = keys[order], counts[order]
            sums = self.copy_rows(sums, order, None, gather=True)
        return Gradient(keys, sums, counts=counts)

    def copy_rows(self, source: Array, index: Array, target: Array | None, gather: bool) -> Array:
        if target is None:
            target = cupy.empty((len(index), source.shape[1]), source.dtype)
        if gather:
            bind_copy(len(index), target, 0, source, index)()
        else:
            groups = Groups(index)
            bind_copy(len(groups), target, groups.keys, source, groups.lasts())()
        return target

    def bag_numbers(self, offsets: Array, size: int) -> Array:
        return cupy.searchsorted(offsets[1:], cupy.arange(size), side="right")


def gpu(number: int | None) -> Device:
    """The GPU with this number, or the current one."""
    try:
        if number is None and (number := interop.current_gpu()) is None:
            number = cupy.cuda.runtime.getDevice()
        return _numbered(number)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"device='cuda' found no usable GPU ({error}). It needs an NVIDIA GPU and driver, and "
            "sparsetable's extra cuda12 or cuda13, whichever nvidia-smi shows."
        ) from error


@cache
def _numbered(number: int) -> Gpu:
    if number >= (count := cupy.cuda.runtime.getDeviceCount()):
        raise ValueError(f"there is no device cuda:{number}; the last is cuda:{count - 1}")
    return Gpu(number)


def describe_all() -> list[str]:
    runtime = cupy.cuda.runtime
    names = [runtime.getDeviceProperties(n)["name"] for n in range(runtime.getDeviceCount())]
    return [f"cuda:{n} ({name.decode()}, CuPy {cupy.__version__})" for n, name in enumerate(names)]
