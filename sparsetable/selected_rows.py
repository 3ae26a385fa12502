"""SelectedRows: some rows of a tall matrix, and the type of a sparse gradient."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from operator import methodcaller
from types import ModuleType
from typing import Any

import numpy as np

from sparsetable._arrays import as_rows, as_tensor, cast, check_indices, is_plain
from sparsetable._checks import instance_of, whole_number
from sparsetable._store import CPU, get_device, on_its_device, place_of
from sparsetable._store.base import Array, Device, Gradient, Layout, matrix, widened
from sparsetable._store.local import LocalStore
from sparsetable.keys import as_keys
from sparsetable.table import SparseTable, _plain


def _read_only(array: Array) -> Array:
    if isinstance(array, np.ndarray):  # CuPy has no such flag
        array.flags.writeable = False
    return array


def _check_rows(rows: Array, height: int | None) -> None:
    if height is not None:
        check_indices(rows, height, "row", "the height", ValueError)


def _local(table: SparseTable) -> LocalStore:
    assert isinstance(table._store, LocalStore)
    return table._store


class SelectedRows:
    """Row `rows[i]` of a matrix with `height` rows is `value[i]`, and the others are zero.

    Rows may be unsorted and may repeat; repeats add, wherever they are read. It is also a growing
    table. It shares the array that it is given, until it is set, or read as one despite repeats.

    Args:
        rows: flat integer keys, in [0, height) if there is a height.
        value: an array with an entry for each of `rows`.
        height: the matrix's number of rows. Only `to_dense` and `to_scipy` need it.
    """

    __array_ufunc__ = None  # so that a NumPy scalar times this comes to __rmul__

    def __init__(self, rows: Any, value: Any, height: int | None = None) -> None:
        device, value = as_tensor(value, "value")
        rows = as_keys(rows, device, "rows")
        if rows.ndim != 1 or value.shape[:1] != rows.shape:
            raise ValueError(
                f"rows must be flat, and value must have an entry for each; got rows of shape "
                f"{rows.shape} and value of shape {value.shape}"
            )
        height = None if height is None else whole_number("height", height)
        with device.active():
            _check_rows(rows := _read_only(rows.copy()), height)
        # Nothing was assigned so far, since assigning `value` comes here too.
        self._device, self._height = device, height
        # The rows and their values; None once the table holds exactly those.
        self._arrays: tuple[Array, Array] | None = rows, value
        self._table: SparseTable | None = None
        self._firsts: Array | None = None  # with repeats: each slot's first position in `rows`

    @property
    def rows(self) -> Array:
        """The row numbers, as a read-only int64 array."""
        return self._arrays[0] if self._arrays else _read_only(self._column("keys"))

    @property
    def value(self) -> Array:
        """An entry for each of `rows`. It can be assigned."""
        return self._arrays[1] if self._arrays else self._column("values")

    @value.setter
    def value(self, value: Any) -> None:
        value = self._device.asarray(as_tensor(value, "value")[1])
        SelectedRows.__init__(self, self.rows, value, self.height)

    def _column(self, name: str) -> Array:
        store = _local(self._as_table())
        with store.lock.reading:
            return store.column(name)

    @property
    def height(self) -> int | None:
        """The matrix's number of rows, or None."""
        return self._height

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of `value`."""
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

    # ---- As a matrix

    @on_its_device
    def _sums(self, sort: bool = False, dtype: np.dtype[Any] | None = None) -> Gradient:
        """Each distinct row once, flat and widened. Integers are summed as `dtype`, if given."""
        rows = matrix(self.value)
        if dtype is not None and rows.dtype.kind in "iu":  # in which they may not wrap around
            rows = cast(self._device, rows, widened(dtype), "value")
        return self._device.reduce_by_key(Gradient(self.rows, rows), sort)

    def _like(self, rows: Array, flat: Array) -> SelectedRows:
        """Other rows of this one's shape and height, rounded back if they were widened."""
        dtype = self.dtype if flat.dtype == widened(self.dtype) else flat.dtype
        value = flat.astype(dtype, copy=False).reshape(len(rows), *self.value.shape[1:])
        return SelectedRows(rows, value, self.height)

    @on_its_device
    def merge(self) -> SelectedRows:
        """The same matrix with sorted, distinct rows."""
        sums = self._sums(sort=True)
        return self._like(sums.keys, sums.rows)

    @on_its_device
    def norm(self) -> float:
        """The Euclidean norm of the merged rows."""
        return euclidean_norm(self._device, self._sums(dtype=np.dtype(np.float64)).rows)

    @on_its_device
    def to_dense(self) -> Array:
        """The whole matrix."""
        dense = self._device.xp.zeros((self._needed_height(), *self.value.shape[1:]), self.dtype)
        sums = self._sums()
        rows = sums.rows.astype(self.dtype, copy=False)
        self._device.copy_rows(rows, sums.keys, matrix(dense), gather=False)
        return dense

    @on_its_device
    def to_scipy(self) -> Any:
        """The matrix as a scipy.sparse.coo_array, its rows flat. Half precision becomes float32."""
        from scipy.sparse import coo_array

        height, sums = self._needed_height(), self._sums(sort=True)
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
        return self._like(self.rows, flat * factor)

    __rmul__ = __mul__

    # ---- As a table

    def _as_table(self) -> SparseTable:
        arrays = self._arrays
        if self._table is None and arrays:
            made = self._new_table(*arrays)
            if self._table is None:  # another thread may have been quicker
                self._table, self._arrays, self._firsts = made
        assert self._table is not None
        return self._table

    @on_its_device
    def _new_table(self, rows: Array, value: Array) -> tuple[SparseTable, Any, Array | None]:
        """A table of these rows, and what `_arrays` and `_firsts` are from then on."""
        table = SparseTable(value.shape[1:], dtype=value.dtype, device=self.device)
        index = self._device.new_store(Layout((0,), value.dtype))
        with index.lock.writing:
            is_first = index.write(rows, None)
        if len(index) == len(rows):
            value = value if is_plain(value) else value.copy()
            _local(table).share(rows, value, index)
            return table, (rows, value), None
        sums = self._sums()  # in the order of the index's slots
        _local(table).share(sums.keys, self._like(sums.keys, sums.rows).value, index)
        # The table's sums would go stale if the terms could still be changed.
        return table, (rows, _read_only(value.copy())), self._device.xp.flatnonzero(is_first)

    def has_key(self, keys: Any) -> Any:
        """Whether each key is among the rows."""
        return self._as_table().has_key(keys)

    def __contains__(self, key: Any) -> bool:
        """Whether one key is among the rows."""
        return key in self._as_table()

    @on_its_device
    def index(self, keys: Any) -> Any:
        """Each key's first position in `rows`, or -1."""
        slots = self._as_table()._store.find(as_keys(keys, self._device))
        if self._firsts is not None:
            slots = self._device.xp.where(slots < 0, -1, self._firsts[slots])
        return _plain(slots)

    def get(self, keys: Any, default: Any = None, *, out: Any = None) -> Array:
        """As SparseTable.get."""
        return self._apart_from(out).get(keys, default, out=out)

    def get_into(self, keys: Any, out: Any) -> Array:
        """As SparseTable.get_into."""
        return self._apart_from(out).get_into(keys, out)

    def _apart_from(self, out: Any) -> SparseTable:
        """The table; or a copy, if filling `out` would change the rows that are being read."""
        table, device = self._as_table(), self._device
        is_array = hasattr(out, "__dlpack__") and place_of(out) == device.name
        overlaps = is_array and device.may_overlap(device.asarray(out), self.value)
        return table.copy() if overlaps else table

    @on_its_device
    def set(self, keys: Any, values: Any, *, casting: str = "same_kind") -> Any:
        """As SparseTable.set. Repeated rows are merged first, each at its first position."""
        keys, table = as_keys(keys, self._device), self._as_table()
        _check_rows(keys, self._height)
        values = as_rows(table._store, values, keys, table.dtype, "values", casting)
        values = values.reshape(keys.shape + table.row_shape)
        if self._device.may_overlap(values, self.value):
            values = values.copy()
        with table._store.lock.writing:
            if _local(table).is_borrowed:
                owned = table.copy()
                is_new = owned.set(keys, values)
                table._become(owned)
            else:
                is_new = table.set(keys, values)
            self._arrays = self._firsts = None
        return is_new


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
    join = first._device.xp.concatenate
    with first._device.active():
        rows, value = join([x.rows for x in parts]), join([x.value for x in parts])
    return SelectedRows(rows, value, first.height)
