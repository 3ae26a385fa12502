"""SparseTable: rows by 64-bit key."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sparsetable import _snapshot
from sparsetable._arrays import as_dtype, as_out, as_row_shape, as_rows, is_plain
from sparsetable._checkpoint import tables
from sparsetable._checkpoint.folder import PathLike
from sparsetable._checkpoint.parts import stores_of
from sparsetable._checks import instance_of, whole_number
from sparsetable._settings import Settings
from sparsetable._store import CPU, get_device, on_its_device
from sparsetable._store.base import (
    MAX_ROWS,
    Array,
    Chunk,
    Layout,
    Store,
    absent_error,
    widened,
)
from sparsetable._store.whole import retry, whole
from sparsetable.keys import as_key, as_keys

if TYPE_CHECKING:
    from sparsetable.selected_rows import SelectedRows


def _plain(result: Array) -> Any:
    """One key gives a Python scalar."""
    return result if result.ndim else result.item()


class SparseTable:
    """A table from any 64-bit integer to a row, which grows by itself.

    Every call takes one key or a batch of any shape, and happens whole or not at all. Results are
    copies. Threads may share a table.

    Args:
        dim: the width of a row, or its shape.
        dtype: bool, an integer, float16, bfloat16, float32, float64 or a complex type.
        device: where the rows live: "cpu", "cuda" or "cuda:N".
        capacity: rows to make room for at once.

    Attributes:
        metadata: the caller's JSON, as last saved or loaded; None at first.
    """

    _store: Store
    metadata: Any = None
    _missing = "error"  # what `table[keys]` makes of an absent key

    def __init__(
        self, dim: Any, *, dtype: Any = "float32", device: Any = "cpu", capacity: int = 0
    ) -> None:
        self._store = get_device(device).new_store(Layout(as_row_shape(dim), as_dtype(dtype)))
        self._history = tables.History()
        self.reserve(capacity)

    # ---- What the table is

    @property
    def dim(self) -> int | tuple[int, ...]:
        """The width of a row, or its shape if it has other than one axis."""
        return self.row_shape[0] if len(self.row_shape) == 1 else self.row_shape

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return self._store.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that rows are stored in."""
        return self._store.layout.dtype

    @property
    def device(self) -> str:
        """Where the rows live: "cpu" or "cuda:N"."""
        return self._store.device.name

    @property
    def capacity(self) -> int:
        """The rows that there is room for now."""
        return self._store.capacity

    @property
    def nbytes(self) -> int:
        """The memory held: rows, keys, the index and any state."""
        return sum(store.nbytes for store in self._stores().values())

    def __len__(self) -> int:
        """The number of rows."""
        return len(self._store)

    def __repr__(self) -> str:
        details = ", ".join(f"{name}={value}" for name, value in self._details().items())
        return f"{type(self).__name__}({details})"

    def _details(self) -> dict[str, Any]:
        return {"rows": len(self), "dim": self.dim, "dtype": self.dtype, "device": self.device}

    # ---- Reading

    def __contains__(self, key: Any) -> bool:
        """Whether one key has a row."""
        if type(key) is not int or not -(2**63) <= key < 2**63:
            key = as_key(key)
        return self._store.contains(key)

    def has_key(self, keys: Any) -> Any:
        """Whether each key has a row."""
        return _plain(self._store.has(as_keys(keys, self._store.device)))

    def index(self, keys: Any) -> Any:
        """Each key's position in `keys()`, or -1. Positions hold until a row is removed."""
        return _plain(self._store.find(as_keys(keys, self._store.device)))

    def __getitem__(self, keys: Any) -> Array:
        """The rows, of shape keys.shape + row_shape. KeyError names the absent keys."""
        return self._store.read(as_keys(keys, self._store.device), self._missing)

    @on_its_device
    def get(self, keys: Any, default: Any = None, *, out: Any = None) -> Array:
        """The keys' rows, with `default` (broadcast; None is zeros) for absent keys."""
        store, keys = self._store, as_keys(keys, self._store.device)
        if default is None:
            return self._read(keys, "zeros", out)
        rows = as_rows(store, default, keys, store.layout.read_dtype, "default").copy()
        rows = store.read(keys, "keep", rows.reshape(keys.shape + self.row_shape))
        if out is None:
            return rows
        as_out(store.device, out, rows.dtype, rows.shape)[...] = rows
        return out

    @on_its_device
    def get_into(self, keys: Any, out: Any) -> Array:
        """Fill `out` where keys have rows, leave the rest alone, and return the absent keys."""
        keys = as_keys(keys, self._store.device).copy()  # they may lie inside `out`
        found = self._store.device.xp.empty(keys.shape, bool)
        self._read_into(keys, "keep", out, found)
        if self._store.layout.padding_key is not None:
            found |= keys == self._store.layout.padding_key
        return keys[~found]

    @on_its_device
    def _read(self, keys: Array, missing: str, out: Any) -> Array:
        if out is None:
            return self._store.read(keys, missing)
        self._read_into(keys, missing, out, None)
        return out

    def _read_into(self, keys: Array, missing: str, out: Any, found: Array | None) -> None:
        store = self._store
        target = as_out(store.device, out, store.layout.read_dtype, keys.shape + self.row_shape)
        direct = is_plain(target) and missing != "error"
        if direct and not store.device.may_overlap(keys, target):
            store.read(keys, missing, target, found)
        else:
            rows = target.copy() if missing == "keep" else None
            target[...] = store.read(keys, missing, rows, found)

    def keys(self) -> Array:
        """Every key: in order of insertion until something is erased, then in some fixed order."""
        return _snapshot.copies(self._store, "keys")["keys"]

    def values(self) -> Array:
        """Every row as it is stored, in the order of `keys()`."""
        return _snapshot.copies(self._store, "values")["values"]

    def iter_batches(self, size: int = 65_536) -> Iterator[tuple[Array, Array]]:
        """Yield (keys, rows) for up to `size` rows at a time, in the order of `keys()`."""
        chunks = self._chunks(("keys", "values"), whole_number("size", size, 1))
        return ((chunk["keys"], chunk["values"]) for chunk in chunks)

    def __iter__(self) -> Iterator[int]:
        """The keys, as Python integers, in the order of `keys()`."""
        for chunk in self._chunks(("keys",), 4096):
            yield from chunk["keys"].tolist()

    def _chunks(self, names: tuple[str, ...], size: int) -> Iterator[Chunk]:
        """Copies of the rows that there are now. The lock is not held between them."""
        store = self._store
        with store.lock.reading:
            rows, removals = len(store), store.removals
        for start in range(0, rows, size):
            with store.lock.reading:
                if store.removals != removals:
                    raise RuntimeError(
                        "rows were removed during iteration; iterate over table.keys() instead"
                    )
                chunk = next(store.export(names, min(size, rows - start), start))
                chunk = {name: column.copy() for name, column in chunk.items()}
            yield chunk

    # ---- Writing

    @on_its_device
    def set(self, keys: Any, values: Any, *, casting: str = "same_kind") -> Any:
        """Write rows. `values` broadcast, and the last of a repeated key wins.

        Returns `is_new`, true at the first occurrence of each key that had no row.
        `casting="no"` refuses values of any dtype but the table's.
        """
        store, keys = self._store, as_keys(keys, self._store.device)
        rows = as_rows(store, values, keys, store.layout.dtype, "values", casting)
        return _plain(self._write(keys.reshape(-1), rows).reshape(keys.shape))

    def __setitem__(self, keys: Any, values: Any) -> None:
        """As `set`."""
        self.set(keys, values)

    @on_its_device
    def add(self, keys: Any, values: Any) -> None:
        """Add to rows. A repeated key gets the sum of its values; an absent row starts at zero."""
        store, keys = self._store, as_keys(keys, self._store.device)
        self._add(keys.reshape(-1), as_rows(store, values, keys, widened(self.dtype), "values"))

    def erase(self, keys: Any) -> int:
        """Remove the rows that these keys have, and return how many went."""
        keys = as_keys(keys, self._store.device).reshape(-1)
        with self._store.lock.writing:
            return self._erase(keys)

    def __delitem__(self, keys: Any) -> None:
        """As `erase`, but an absent key raises KeyError."""
        keys = as_keys(keys, self._store.device).reshape(-1)
        with self._store.lock.writing:
            if not (found := self._store.has(keys)).all():
                raise absent_error(keys[~found].tolist())
            self._erase(keys)

    def _write(self, keys: Array, rows: Array | None) -> Array:
        with self._store.lock.writing:
            return self._store.write(keys, rows)

    def _add(self, keys: Array, rows: Array) -> None:
        with self._store.lock.writing:
            self._store.add(keys, rows)

    def _erase(self, keys: Array) -> int:
        return len(self._store.erase(keys))

    def reserve(self, n: int) -> None:
        """Make room for `n` rows in all."""
        n = whole_number("capacity", n, 0, MAX_ROWS)
        with self._store.lock.writing:
            self._store.reserve(n)

    def shrink(self) -> None:
        """Give back the memory that the present rows do not need."""
        with self._store.lock.writing:
            for store in self._stores().values():
                store.shrink()

    def clear(self) -> None:
        """Remove every row, and give back its memory."""
        with self._store.lock.writing:
            for step in [store.clear for store in self._stores().values()]:
                retry(step)

    # ---- SelectedRows

    def to_selected_rows(self, height: int | None = None) -> SelectedRows:
        """A copy of the keys and their rows."""
        from sparsetable.selected_rows import SelectedRows  # which is built on this class

        copies = _snapshot.copies(self._store, "keys", "values")
        return SelectedRows(copies["keys"], copies["values"], height)

    @classmethod
    def from_selected_rows(cls, rows: SelectedRows, **settings: Any) -> Self:
        """A table that holds `rows`, with repeats added. `settings` go to the constructor."""
        from sparsetable.selected_rows import SelectedRows

        shape = instance_of("rows", rows, SelectedRows).value.shape[1:]
        table = cls(shape, **{"dtype": rows.dtype, "device": rows.device, **settings})
        sums = rows._sums(dtype=table.dtype)
        table.set(sums.keys, sums.rows.reshape(len(sums.keys), *shape))
        return table

    # ---- Checkpoints

    def save(
        self,
        path: PathLike,
        *,
        incremental: bool = False,
        state: bool = True,
        metadata: Any = None,
        overwrite: bool = False,
    ) -> None:
        """Write a checkpoint for `sparsetable.load`. Writers wait meanwhile, and readers go on.

        Whenever a save stops, the folder opens as the old state or as the new one.

        Args:
            path: a folder, which is made if need be. Other files in it are left alone.
            incremental: append only what changed since this table last saved to the folder or
                loaded from it. It is a full save where a delta is impossible or no longer pays.
            state: False leaves out what only training needs, the optimizer too.
            metadata: any JSON, such as a stream offset. It becomes `table.metadata`, which None
                saves as it is.
            overwrite: replace a checkpoint that this table neither wrote nor came from.
        """
        tables.save(self, path, metadata, incremental=incremental, state=state, overwrite=overwrite)

    def refresh(self) -> bool:
        """Bring a loaded, unchanged table up to its folder's newest state; False if it was there.

        Each call by another thread sees the old state or the new one. An error leaves the old.
        """
        return tables.refresh(self)

    # ---- Copies. A table is its settings, which are plain JSON, and the columns of its stores.

    def _settings(self) -> Settings:
        return {"kind": "SparseTable", "shape": list(self.row_shape), "dtype": self.dtype.name}

    def _stores(self) -> dict[str, Store]:
        """By name. The lock of the first guards them all."""
        return {"rows": self._store}

    def _configure(self, settings: Settings, device: Any) -> None:
        """Become an empty table with these settings."""
        SparseTable.__init__(self, settings["shape"], dtype=settings["dtype"], device=device)

    def _take_settings(self, other: Self) -> None:
        """Take over all but the rows and the callbacks, from a table that is then dropped."""
        self.metadata = other.metadata

    def _become(self, other: Self) -> None:
        """Take over the rows and settings of a table of the same dim, dtype and device, at once."""
        ours, theirs = stores_of(self), stores_of(other)
        swaps = [partial(store.swap, theirs[name]) for name, store in ours.items()]
        with self._store.lock.writing:
            whole(ours["rows"], *swaps, partial(self._take_settings, other))

    def _move(self, device: Any) -> None:
        """`to`, in place. No other thread may be using the table."""
        vars(self).update(vars(self.to(device)))

    def to(self, device: Any) -> Self:
        """A copy on `device`, with all its settings and state."""
        copy = object.__new__(type(self))
        with self._store.lock.frozen:
            vars(copy).update(vars(self))
            copy._configure(self._settings(), device)
            copy.metadata, copy._history = deepcopy(self.metadata), tables.inherited(self)
            for name, target in copy._stores().items():
                _snapshot.transfer(self._stores()[name], target)
        return copy

    def copy(self) -> Self:
        """An independent table with the same rows, settings and state."""
        return self.to(self.device)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.copy()

    def __getstate__(self) -> dict[str, Any]:
        with self._store.lock.frozen:
            stores = {
                part: _snapshot.copies(s, *s.columns, device=CPU)
                for part, s in self._stores().items()
            }
            settings = self._settings()
        return {
            "version": _snapshot.VERSION,
            "device": self.device,
            "settings": settings,
            "stores": stores,
            "metadata": self.metadata,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _snapshot.VERSION:
            raise ValueError("this table was stored by a newer sparsetable; upgrade to open it")
        self._configure(state["settings"], state["device"])
        self.metadata = state.get("metadata")
        for part, store in self._stores().items():
            _snapshot.restore(store, state["stores"][part])
