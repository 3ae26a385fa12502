"""Looking ids up in an array, a SelectedRows or a table, and the gradient of that."""

from typing import Any

from sparsetable._arrays import as_shaped, as_tensor, check_indices
from sparsetable._store import on_its_device
from sparsetable._store.base import Array, absent_error
from sparsetable.embedding import EmbeddingTable
from sparsetable.keys import as_key, as_keys
from sparsetable.lod import LoDTensor
from sparsetable.ops.dense import take
from sparsetable.selected_rows import SelectedRows
from sparsetable.table import SparseTable

_TABLES = (SelectedRows, SparseTable)


@on_its_device
def extract_rows(x: SelectedRows | SparseTable) -> Array:
    """The rows of a SelectedRows, or the keys of a table, as int64 of shape [n, 1]."""
    if isinstance(x, SelectedRows):
        return x.rows[:, None].copy()
    if isinstance(x, SparseTable):
        return x.keys()[:, None]
    raise TypeError(f"extract_rows takes a SelectedRows or a table, got {type(x).__name__}")


class _Lookup:
    """The checked arguments of a lookup: its ids, flat, and the shape of its result."""

    def __init__(self, w: Any, ids: Any, padding_idx: int | None) -> None:
        self.height = w.height if isinstance(w, SelectedRows) else None
        self.table = w._backend if isinstance(w, _TABLES) else None
        if self.table is not None:
            self.device, layout = self.table.device, self.table.config.layout
            self.row_shape, self.dtype = layout.shape, layout.read_dtype
        else:
            self.device, self.w = as_tensor(w, "w")
            if self.w.ndim != 2:
                raise ValueError(f"w must be a matrix, of rank 2; got shape {self.w.shape}")
            self.height, self.row_shape, self.dtype = len(self.w), self.w.shape[1:], self.w.dtype
        ids = as_keys(ids.data if isinstance(ids, LoDTensor) else ids, self.device, "ids")
        if ids.shape[-1:] != (1,):
            raise ValueError(
                f"ids must end in an axis of 1, got shape {ids.shape}; pass ids[..., None]"
            )
        self.shape, self.count = ids.shape[:-1] + self.row_shape, ids.size
        self.ids, self.is_padding = ids.reshape(-1), None
        if padding_idx is not None:
            self.is_padding = self.ids == as_key(padding_idx, "padding_idx")

    def checked(self, ids: Array) -> Array:
        if self.table is None:
            check_indices(ids, len(self.w), "id", "w")
        return ids

    def rows(self, ids: Array) -> Array:
        if self.table is None:
            return take(self.device, self.w, self.checked(ids))
        return self.table.read(ids, self.table.config.missing)


@on_its_device
def lookup_table(w: Any, ids: Any, *, padding_idx: int | None = None) -> Any:
    """The rows of `w` at `ids`, whose last axis, of 1, becomes the row.

    `w` is a matrix, a SelectedRows or any table. An id that it lacks raises, except in an
    EmbeddingTable. `padding_idx` is an id that reads as zeros. A LoDTensor keeps its `lod`.
    """
    lookup = _Lookup(w, ids, padding_idx)
    xp, is_padding = lookup.device.xp, lookup.is_padding
    if is_padding is None:
        rows = lookup.rows(lookup.ids)
    elif is_padding.all():
        rows = xp.zeros(lookup.shape, lookup.dtype)
    else:  # `w` may lack the padding, so another id stands in for it
        rows = lookup.rows(xp.where(is_padding, lookup.ids[is_padding.argmin()], lookup.ids))
        rows[xp.flatnonzero(is_padding)] = 0
    rows = rows.reshape(lookup.shape)
    return LoDTensor(rows, ids._levels) if isinstance(ids, LoDTensor) else rows


@on_its_device
def lookup_table_grad(
    w: Any, ids: Any, grad: Any, *, padding_idx: int | None = None, is_sparse: bool | None = None
) -> Any:
    """The gradient of `w`, given that of `lookup_table(w, ids)`. Padding gets none.

    It is a SelectedRows with a row for each id if `is_sparse`, and otherwise dense. The default is
    dense for an array and sparse for the rest.
    """
    lookup = _Lookup(w, ids, padding_idx)
    xp, is_table = lookup.device.xp, lookup.table is not None
    kept = None if lookup.is_padding is None else xp.flatnonzero(~lookup.is_padding)
    ids = lookup.checked(lookup.ids if kept is None else lookup.ids[kept])
    if lookup.table is not None and not isinstance(w, EmbeddingTable):
        found = lookup.table.has(ids)
        if not found.all():
            raise absent_error(ids[~found].tolist())
    grad = grad.data if isinstance(grad, LoDTensor) else grad
    rows = as_shaped(lookup.device, grad, lookup.dtype, lookup.shape, "grad")
    rows = rows.reshape(lookup.count, *lookup.row_shape)
    is_sparse = is_table if is_sparse is None else is_sparse
    if kept is not None or is_sparse:
        rows = take(lookup.device, rows, xp.arange(lookup.count) if kept is None else kept)
    if not is_sparse and lookup.height is None:
        raise ValueError("w has no height, so its gradient cannot be dense; pass is_sparse=True")
    sparse = SelectedRows(ids, rows, lookup.height)
    return sparse if is_sparse else sparse.to_dense()
