"""SelectedRows: some rows of a tall matrix, and the type of a sparse gradient."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from operator import methodcaller
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from sparsetable import _reads
from sparsetable._arrays import (
    as_dtype,
    as_rows,
    as_tensor,
    cast,
    check_indices,
    is_plain,
    scalar_or_array,
)
from sparsetable._backend.config import TableConfig
from sparsetable._backend.interface import copy_of
from sparsetable._backend.local import LocalBackend
from sparsetable._checks import instance_of, whole_number
from sparsetable._store import CPU, get_device, on_its_device, place_of
from sparsetable._store.base import Array, Device, Gradient, Layout, matrix, widened
from sparsetable._store.lock import Lock
from sparsetable._store.signals import uninterrupted
from sparsetable.keys import as_key, as_keys

_CONVERTING = Lock()  # a SelectedRows becomes a table once, so all can share one lock


class _Contents(NamedTuple):
    arrays: tuple[Array, Array] | None  # the rows and their values, until the first `set`
    backend: LocalBackend | None = None  # once it is read as a table
    firsts: Array | None = None  # with repeats: each slot's first position in `rows`


def _read_only(array: Array) -> Array:
    if isinstance(array, np.ndarray):  # CuPy has no such flag
        array.flags.writeable = False
    return array


def _check_rows(rows: Array, height: int | None) -> None:
    if height is not None:
        check_indices(rows, height, "row", "the height", ValueError)


class SelectedRows:
    """Row `rows[i]` of a matrix with `height` rows is `value[i]`, and the others are zero.

    Rows may be unsorted, and repeated rows add up. It can also be read and set by key, as a table.
    It shares the array that it is given until the first `set`, or a read by key if rows repeat.

    Args:
        rows: flat integer keys, in [0, height) if there is a height.
        value: an array with an entry for each of `rows`.
        height: the matrix's number of rows. Only `to_dense` and `to_scipy` need it.
    """

    __array_ufunc__ = None  # so that a NumPy scalar times this comes to __rmul__

    def __init__(self, rows: Any, value: Any, height: int | None = None) -> None:
        self._device, value = as_tensor(value, "value")
        self._height = None if height is None else whole_number("height", height)
        self._assign(as_keys(rows, self._device, "rows"), value)

    def _assign(self, rows: Array, value: Array) -> None:
        if rows.ndim != 1 or value.shape[:1] != rows.shape:
            raise ValueError(
                f"rows must be flat, and value must have an entry for each; got rows of shape "
                f"{rows.shape} and value of shape {value.shape}"
            )
        with self._device.active():
            _check_rows(rows := _read_only(rows.copy()), self._height)
        self._contents = _Contents((rows, value))

    @property
    def rows(self) -> Array:
        """The row numbers, as a read-only int64 array."""
        arrays = self._contents.arrays
        return arrays[0] if arrays else _read_only(self._column("keys"))

    @property
    def value(self) -> Array:
        """An entry for each of `rows`. It can be assigned."""
        arrays = self._contents.arrays
        return arrays[1] if arrays else self._column("values")

    @value.setter
    def value(self, value: Any) -> None:
        self._assign(self.rows, self._device.asarray(as_tensor(value, "value")[1]))

    def _column(self, name: str) -> Array:
        with (backend := self._backend).lock.reading:
            return backend.store.column(name)

    @property
    def height(self) -> int | None:
        """The matrix's number of rows, or None."""
        return self._height

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of `value`."""
        dtype: np.dtype[Any] = self.value.dtype
        return dtype

    @property
    def device(self) -> str:
        """Where `rows` and `value` live."""
        return self._device.name

    def __len__(self) -> int:
        """The number of `rows`, repeats included."""
        return len(self.rows)

    def __repr__(self) -> str:
        return (
            f"SelectedRows(rows={len(self)}, row_shape={self.value.shape[1:]}, "
            f"dtype={self.dtype}, height={self.height}, device={self.device})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self.device != "cpu":  # CuPy would put the arrays on whichever device is current
            return methodcaller("to", self.device), (self.to("cpu"),)
        return type(self), (self.rows, self.value, self.height)

    def __copy__(self) -> SelectedRows:
        return self.to(self.device)

    def like(self, rows: Array, flat: Array) -> SelectedRows:
        """Some of these `rows` with other values, rounded back if widened. :meta private:"""
        old, result = self.value, object.__new__(SelectedRows)  # which is spared the checks
        dtype = old.dtype if flat.dtype == widened(old.dtype) else as_dtype(flat.dtype)
        value = flat.astype(dtype, copy=False).reshape(len(rows), *old.shape[1:])
        vars(result).update(vars(self), _contents=_Contents((_read_only(rows), value)))
        return result

    # ---- As a matrix

    @on_its_device
    def merge(self) -> SelectedRows:
        """The same matrix with sorted, distinct rows."""
        sums = summed(self, sort=True)
        return self.like(sums.keys, sums.rows)

    @on_its_device
    def norm(self) -> float:
        """The Euclidean norm of the merged rows."""
        return euclidean_norm(self._device, summed(self, dtype=np.dtype(np.float64)).rows)

    @on_its_device
    def to_dense(self) -> Array:
        """The whole matrix."""
        dense = self._device.xp.zeros((self._needed_height(), *self.value.shape[1:]), self.dtype)
        sums = summed(self)
        rows = sums.rows.astype(self.dtype, copy=False)
        self._device.copy_rows(rows, sums.keys, matrix(dense), gather=False)
        return dense

    @on_its_device
    def to_scipy(self) -> Any:
        """The matrix as a scipy.sparse.coo_array, its rows flat. Half precision becomes float32."""
        from scipy.sparse import coo_array

        height, sums = self._needed_height(), summed(self, sort=True)
        keys, rows = CPU.asarray(sums.keys), CPU.asarray(sums.rows)
        at, columns = rows.nonzero()
        return coo_array((rows[at, columns], (keys[at], columns)), shape=(height, rows.shape[1]))

    def _needed_height(self) -> int:
        if self._height is None:
            raise ValueError("this needs a height; make it with SelectedRows(rows, value, height)")
        return self._height

    def to(self, device: Any) -> SelectedRows:
        """A copy on `device`."""
        target = get_device(device)
        value = target.asarray(self.value)
        with target.active():
            return SelectedRows(self.rows, value.copy(), self.height)

    def __add__(self, other: SelectedRows) -> SelectedRows:
        """The sum, as the rows of one and then of the other."""
        return joined([self, other]) if isinstance(other, SelectedRows) else NotImplemented

    @on_its_device
    def __mul__(self, factor: complex) -> SelectedRows:
        """The same rows, times a scalar."""
        if getattr(factor, "ndim", None) == 0:
            factor = factor.item()  # type: ignore[attr-defined]
        if not isinstance(factor, numbers.Complex):
            return NotImplemented
        flat = matrix(self.value).astype(widened(self.dtype), copy=False)
        return self.like(self.rows.copy(), flat * factor)

    __rmul__ = __mul__

    # ---- As a table

    @property
    def _backend(self) -> LocalBackend:
        if (backend := self._contents.backend) is not None:
            return backend
        with self._device.active():
            backend, arrays, firsts = self._as_table(self.rows, self.value)
        with _CONVERTING.writing:
            if self._contents.backend is None:  # another thread may have been quicker
                self._contents = _Contents(arrays, backend, firsts)
        return self._backend

    def _as_table(
        self, rows: Array, value: Array
    ) -> tuple[LocalBackend, tuple[Array, Array], Array]:
        """A read-only table over these arrays, and what `arrays` and `firsts` are from then on."""
        backend = LocalBackend(TableConfig(value.shape[1:], value.dtype), self._device)
        index = self._device.new_store(Layout((0,), value.dtype))
        index.share_lock(backend.lock)
        with backend.lock.writing:
            is_first = index.run(index.plan_write(rows, None))
            if len(index) == len(rows):
                value = value if is_plain(value) else value.copy()
                backend.store.share(rows, value, index)
                return backend, (rows, value), None
            sums = summed(self)  # in the order of the index's slots
            backend.store.share(sums.keys, self.like(sums.keys, sums.rows).value, index)
        # The table's sums would go stale if the terms could still be changed.
        return backend, (rows, _read_only(value.copy())), self._device.xp.flatnonzero(is_first)

    def has_key(self, keys: Any) -> Any:
        """Whether each key is among the rows."""
        return scalar_or_array(self._backend.has(as_keys(keys, self._device)))

    def __contains__(self, key: Any) -> bool:
        """Whether one key is among the rows."""
        return self._backend.contains(as_key(key))

    @on_its_device
    def index(self, keys: Any) -> Any:
        """Each key's first position in `rows`, or -1."""
        slots = self._backend.find(as_keys(keys, self._device))
        if (firsts := self._contents.firsts) is not None:
            slots = self._device.xp.where(slots < 0, -1, firsts[slots])
        return scalar_or_array(slots)

    @on_its_device
    def get(self, keys: Any, default: Any = None, *, out: Any = None) -> Array:
        """As SparseTable.get."""
        return _reads.get(self._apart_from(out), as_keys(keys, self._device), default, out)

    @on_its_device
    def get_into(self, keys: Any, out: Any) -> Array:
        """As SparseTable.get_into."""
        return _reads.get_into(self._apart_from(out), as_keys(keys, self._device), out)

    def _apart_from(self, out: Any) -> LocalBackend:
        """The table; or a copy, if filling `out` would change the rows that are being read."""
        backend, device = self._backend, self._device
        is_array = hasattr(out, "__dlpack__") and place_of(out) == device.name
        overlaps = is_array and device.may_overlap(device.asarray(out), self.value)
        return copy_of(backend, device.name) if overlaps else backend

    @on_its_device
    def set(self, keys: Any, values: Any, *, casting: str = "same_kind") -> Any:
        """As SparseTable.set. Repeated rows are merged first, each at its first position."""
        device, backend = self._device, self._backend
        keys, layout = as_keys(keys, device), backend.config.layout
        _check_rows(keys, self._height)
        values = as_rows(device, layout, values, keys, layout.dtype, "values", casting)
        if device.may_overlap(values, self.value):
            values = values.copy()
        # Several threads may make the first set. Holding a write lock while taking the copy's
        # could deadlock with a fork, which takes all locks in no fixed order.
        with backend.frozen, uninterrupted():
            backend = self._backend
            own = copy_of(backend, device.name) if backend.is_mapped else backend
            is_new = own.write(keys.reshape(-1), values).result
            self._contents = _Contents(None, own)
        return scalar_or_array(is_new.reshape(keys.shape))


@on_its_device
def summed(x: SelectedRows, sort: bool = False, dtype: np.dtype[Any] | None = None) -> Gradient:
    """Each distinct row once, flat and widened. Integers are summed as `dtype`, if given."""
    device, rows = get_device(x.device), matrix(x.value)
    if dtype is not None and rows.dtype.kind in "iu":  # in which they may not wrap around
        rows = cast(device, rows, widened(dtype), "value")
    return device.reduce_by_key(Gradient(x.rows, rows), sort)


def euclidean_norm(device: Device, array: Array) -> float:
    xp, flat = device.xp, array.reshape(-1)
    if flat.dtype.kind == "c":
        flat = flat.view(flat.real.dtype)
    if flat.dtype == np.float64 and flat.size:
        scale = float(xp.abs(flat).max())  # or the squares may overflow
        return scale * _root_of_squares(xp, flat / scale) if 0 < scale < math.inf else scale
    return _root_of_squares(xp, flat)


def _root_of_squares(xp: ModuleType, flat: Array) -> float:
    if xp is np:  # in which einsum needs no temporary; CuPy's would need cuBLAS
        return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))
    return math.sqrt(xp.square(flat, dtype=np.float64).sum())


def joined(parts: Sequence[SelectedRows]) -> SelectedRows:
    """The sum of matrices, as all their rows one after another."""
    if not parts:
        raise ValueError("there is nothing to add; pass at least one SelectedRows")
    first = parts[0]
    for other in parts:
        instance_of("each input", other, SelectedRows)
        sides = [(x.value.shape[1:], x.dtype.name, x.height, x.device) for x in (first, other)]
        if sides[0] != sides[1]:
            raise ValueError(
                "SelectedRows add only with the same row shape, dtype, height and device; "
                f"got {sides[0]} and {sides[1]}"
            )
    if len(parts) == 1:
        return first
    device = get_device(first.device)
    join = device.xp.concatenate
    with device.active():
        rows, value = join([x.rows for x in parts]), join([x.value for x in parts])
    return SelectedRows(rows, value, first.height)
