"""SparseTable: rows by 64-bit key."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from sparsetable import _arrow, _reads
from sparsetable._arrays import as_rows, scalar_or_array
from sparsetable._backend.config import MISSING, TableConfig
from sparsetable._backend.conversion import local_copy
from sparsetable._backend.interface import Backend, Outcome, Stats, copy_of
from sparsetable._backend.local import LocalBackend
from sparsetable._backend.snapshot import Snapshot
from sparsetable._checkpoint.folder import Folder, PathLike
from sparsetable._checkpoint.history import History
from sparsetable._checks import instance_of, one_of, whole_number
from sparsetable._store import get_device, on_its_device
from sparsetable._store.base import MAX_BATCH, Array, Quantization, widened
from sparsetable._store.signals import uninterrupted
from sparsetable.keys import as_key, as_keys
from sparsetable.selected_rows import SelectedRows, summed


def _subscript(keys: Any) -> Any:
    if type(keys) is tuple:
        raise TypeError(
            "a table is indexed by keys alone, not by key and column. Write table[[a, b]] for two "
            "keys; to change part of a row, read the row, change it and set it."
        )
    return keys


_STATS_IN_MEMORY = Stats._fields[: Stats._fields.index("cached")]


class SparseTable:
    """A table from any 64-bit integer to a row, which grows by itself.

    Every call takes one key or a batch of any shape, and happens completely or not at all. Results
    are copies. Threads may share a table.

    Args:
        dim: the width of a row, or its shape.
        dtype: bool, an integer, float16, bfloat16, float32, float64 or a complex type.
        device: where the rows live: "cpu", "cuda" or "cuda:N".
        capacity: rows to make room for at once.
        cache_rows: the most rows to keep on the device, beside those of the current batch.
        spill: a folder for the other rows. Without it, those of a GPU are in host memory.
    """

    _backend: Backend
    _history: History
    __reversed__ = None  # Python would take the numbers below len(table) for keys

    def __init__(
        self,
        dim: Any,
        *,
        dtype: Any = "float32",
        device: Any = "cpu",
        capacity: int = 0,
        cache_rows: int | None = None,
        spill: Any = None,
    ) -> None:
        config = TableConfig(dim, dtype, cache_rows=cache_rows, spill=spill)
        self._attach(LocalBackend(config, get_device(device)), History())
        if whole_number("capacity", capacity):
            self.reserve(capacity)

    @classmethod
    def from_backend(cls, backend: Backend, history: History | None = None) -> Self:
        """A table over rows that exist already. :meta private:"""
        table = cls.__new__(cls)
        cls._attach(table, backend, history or History())
        return table

    def _attach(self, backend: Backend, history: History) -> None:
        self._backend, self._history = backend, history

    # ---- What the table is

    @property
    def dim(self) -> int | tuple[int, ...]:
        """The width of a row, or its shape if it has other than one axis."""
        return self._backend.config.dim

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return self._backend.config.shape

    @property
    def dtype(self) -> np.dtype[Any] | Quantization:
        """The dtype that rows are stored in: NumPy's, or the text "qint8" or "qint4"."""
        return self._backend.config.stored_dtype

    @property
    def device(self) -> str:
        """Where the rows live: "cpu" or "cuda:N"."""
        return self._backend.device.name

    @property
    def capacity(self) -> int:
        """The rows that there is room for now."""
        return self._backend.stats().capacity

    @property
    def nbytes(self) -> int:
        """The memory held: rows, keys, the index and any state."""
        return self._backend.stats().nbytes

    @property
    def cache_rows(self) -> int | None:
        """The most rows that are kept on the device, if the others are spilled."""
        return self._backend.config.cache_rows

    @property
    def spill(self) -> Path | None:
        """The folder for the rows that are not cached, if there is one."""
        return self._backend.config.spill

    def stats(self) -> dict[str, int]:
        """The current `rows`, `nbytes` and `waiting`, and the totals `admitted` and `evicted`.

        With `cache_rows`, it also has `cached`, `cache_hits`, `cache_misses` and `spill_bytes`.
        """
        names = Stats._fields if self._backend.config.cache_rows else _STATS_IN_MEMORY
        stats = dict(zip(names, self._backend.stats(), strict=False))
        del stats["capacity"]
        return stats

    @property
    def metadata(self) -> Any:
        """The caller's JSON, as last saved or loaded; None at first. It can be assigned."""
        return self._history.metadata

    @metadata.setter
    def metadata(self, metadata: Any) -> None:
        self._history.metadata = metadata

    def __len__(self) -> int:
        """The number of rows."""
        return len(self._backend)

    def __repr__(self) -> str:
        details = ", ".join(f"{name}={value}" for name, value in self._details().items())
        return f"{type(self).__name__}({details})"

    def _details(self) -> dict[str, Any]:
        details = {"rows": len(self), "dim": self.dim, "dtype": self.dtype, "device": self.device}
        return details | ({"cache_rows": self.cache_rows} if self.cache_rows else {})

    # ---- Reading

    def __contains__(self, key: Any) -> bool:
        """Whether one key has a row."""
        if type(key) is not int or not -(2**63) <= key < 2**63:
            key = as_key(key)
        return self._backend.contains(key)

    def has_key(self, keys: Any) -> Any:
        """Whether each key has a row."""
        return scalar_or_array(self._backend.has(as_keys(keys, self._backend.device)))

    def index(self, keys: Any) -> Any:
        """Each key's position in `keys()`, or -1. Positions hold until a row is removed."""
        return scalar_or_array(self._backend.find(as_keys(keys, self._backend.device)))

    def __getitem__(self, keys: Any) -> Array:
        """The rows, of shape keys.shape + row_shape. KeyError names the absent keys."""
        backend = self._backend
        keys = as_keys(_subscript(keys) if type(keys) is tuple else keys, backend.device)
        return backend.read(keys, backend.config.missing)

    @on_its_device
    def get(self, keys: Any, default: Any = None, *, out: Any = None) -> Array:
        """The keys' rows, with `default` (broadcast; None is zeros) for absent keys."""
        return _reads.get(self._backend, as_keys(keys, self._backend.device), default, out)

    @on_its_device
    def get_into(self, keys: Any, out: Any) -> Array:
        """Fill `out` where keys have rows, leave the rest alone, and return the absent keys."""
        return _reads.get_into(self._backend, as_keys(keys, self._backend.device), out)

    def prefetch(self, keys: Any, *, missing: str | None = None) -> Future[Array]:
        """Start reading rows that are on disk or on shards, and return at once.

        `result()` gives `table[keys]` as of this call. A spilled table also caches the rows, so
        that later calls do not wait. `missing` is as in `lookup`.
        """
        return self._backend.prefetch(
            as_keys(keys, self._backend.device), self._missing_or(missing)
        )

    def _missing_or(self, missing: str | None) -> str:
        config = self._backend.config
        return config.missing if missing is None else one_of("missing", missing, MISSING)

    def keys(self) -> Array:
        """Every key: in order of insertion until something is erased, then in some fixed order."""
        return self._backend.export(["keys"])["keys"]

    def values(self) -> Array:
        """Every row as it is stored, or if quantized as float32, in the order of `keys()`."""
        return self._backend.export(["values"])["values"]

    def iter_batches(self, size: int = 65_536) -> Iterator[tuple[Array, Array]]:
        """Yield (keys, rows) for up to `size` rows at a time, in the order of `keys()`."""
        chunks = self._backend.scan(("keys", "values"), whole_number("size", size, 1))
        return ((chunk["keys"], chunk["values"]) for chunk in chunks)

    def __iter__(self) -> Iterator[int]:
        """The keys, as Python integers, in the order of `keys()`."""
        for chunk in self._backend.scan(("keys",), 4096):
            yield from chunk["keys"].tolist()

    def sample(self, n: int, seed: int | np.random.Generator | None = None) -> Array:
        """`n` keys, drawn uniformly with replacement, in a time that depends only on `n`."""
        if seed is not None and not isinstance(seed, np.random.Generator):
            seed = whole_number("seed", seed, 0, 2**64 - 1)
        return self._backend.sample(whole_number("n", n, 0, MAX_BATCH), np.random.default_rng(seed))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The columns `key` and `value`, in batches, for pyarrow, Polars, DuckDB and the like."""
        return _arrow.stream(self._backend).__arrow_c_stream__(requested_schema)

    # ---- Writing

    @on_its_device
    def set(self, keys: Any, values: Any, *, casting: str = "same_kind") -> Any:
        """Write rows. `values` broadcast, and the last of a repeated key wins.

        Returns `is_new`, true at the first occurrence of each key that had no row.
        `casting="no"` refuses values of any dtype but the table's. `values` may be a pandas, Polars
        or Arrow column of vectors; a null or ragged one raises ValueError, which names its row.
        """
        backend, layout = self._backend, self._backend.config.layout
        keys = as_keys(keys, backend.device)
        rows = as_rows(backend.device, layout, values, keys, layout.dtype, "values", casting)
        is_new = self._write(backend.write, keys.reshape(-1), rows)
        return scalar_or_array(is_new.reshape(keys.shape))

    def __setitem__(self, keys: Any, values: Any) -> None:
        """As `set`."""
        self.set(_subscript(keys), values)

    @on_its_device
    def add(self, keys: Any, values: Any) -> None:
        """Add to rows. A repeated key gets the sum of its values; an absent row starts at zero."""
        backend, layout = self._backend, self._backend.config.layout
        keys = as_keys(keys, backend.device)
        rows = as_rows(backend.device, layout, values, keys, widened(layout.dtype), "values")
        self._write(backend.add, keys.reshape(-1), rows)

    def erase(self, keys: Any) -> int:
        """Remove the rows that these keys have, and return how many were removed."""
        return int(self._backend.erase(as_keys(keys, self._backend.device).reshape(-1)).result)

    def __delitem__(self, keys: Any) -> None:
        """As `erase`, but an absent key raises KeyError."""
        keys = as_keys(_subscript(keys), self._backend.device)
        self._backend.erase(keys.reshape(-1), must_exist=True)

    def _write(self, write: Callable[..., Outcome], keys: Array, rows: Array | None) -> Array:
        return write(keys, rows).result

    def reserve(self, n: int) -> None:
        """Make room for `n` rows in all."""
        self._backend.reserve(whole_number("capacity", n))

    def shrink(self) -> None:
        """Give back the memory that the present rows do not need."""
        self._backend.shrink()

    def clear(self) -> None:
        """Remove every row, and give back its memory."""
        self._backend.clear()

    # ---- SelectedRows

    def to_selected_rows(self, height: int | None = None) -> SelectedRows:
        """A copy of the keys and their rows."""
        copies = self._backend.export(["keys", "values"])
        return SelectedRows(copies["keys"], copies["values"], height)

    @classmethod
    def from_selected_rows(cls, rows: SelectedRows, **settings: Any) -> Self:
        """A table that holds `rows`, with repeats added. `settings` go to the constructor."""
        shape = instance_of("rows", rows, SelectedRows).value.shape[1:]
        table = cls(shape, **{"dtype": rows.dtype, "device": rows.device, **settings})
        sums = summed(rows, dtype=table._backend.config.dtype)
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
        dtype: Any = None,
    ) -> None:
        """Write a checkpoint for `sparsetable.load`. Writers wait meanwhile, and readers go on.

        Whenever a save stops, the folder opens as the old state or as the new one.

        Args:
            path: a folder, which is made if need be. Other files in it are left alone.
            incremental: append only what changed since this table last saved to the folder or
                loaded from it. If that is impossible or not worthwhile, the save is a full one.
            state: False leaves out what only training needs, the optimizer too.
            metadata: any JSON, such as a stream offset. It becomes `table.metadata`, which None
                saves as it is.
            overwrite: replace a checkpoint that this table neither wrote nor came from.
            dtype: write what `astype(dtype)` would hold, without making that table.
        """
        self._backend.config.astype(dtype)  # refused before the folder is touched
        options = {"incremental": incremental, "state": state, "overwrite": overwrite}
        self._history.save(self._backend, Folder.at(path), metadata, dtype=dtype, **options)

    def refresh(self) -> bool:
        """Read what was saved since this table was loaded, and return whether there was anything.

        The table must be unchanged. Each call by another thread sees the old state or the new one,
        and an error leaves the old.
        """
        return self._history.refresh(self._backend)

    # ---- Copies

    def to(self, device: Any) -> Self:
        """A copy on `device`, with all its settings and state."""
        return self._twin(copy_of(self._backend, str(device)))

    def astype(self, dtype: Any) -> Self:
        """A copy of a table of floats, with its rows in another dtype.

        A float dtype keeps all settings and state. "qint8" and "qint4" give a read-only table for
        serving, on the CPU, which reads as float32. Each row has its own scale and bias. If the
        dtype cannot hold a row, the error names its key.
        """
        return self._twin(local_copy(self._backend, dtype))

    def _twin(self, backend: Backend) -> Self:
        twin = self.from_backend(backend, self._history.for_copy(self._backend))
        for name in vars(self).keys() - vars(twin).keys():  # callbacks, and what a subclass added
            setattr(twin, name, getattr(self, name))
        return twin

    def move(self, device: Any) -> None:
        """`to`, in place. No other thread may be using the table. :meta private:"""
        backend = copy_of(self._backend, str(device))
        if optimizer := self._backend.config.optimizer:  # whoever holds it still controls the table
            backend.configure(optimizer=optimizer)
        self._attach(backend, self._history.for_copy(self._backend))

    def copy(self) -> Self:
        """An independent table with the same rows, settings and state."""
        return self.to(self.device)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.copy()

    def __getstate__(self) -> dict[str, Any]:
        with self._backend.frozen, uninterrupted():
            state = self._backend.snapshot().to_state()
        if self.cache_rows:
            state["tiers"] = {
                "cache_rows": self.cache_rows,
                "spill": self.spill and str(self.spill),
            }
        return {**state, "device": self.device, "metadata": self.metadata}

    def __setstate__(self, state: dict[str, Any]) -> None:
        snapshot = Snapshot.from_state(state)
        config = replace(snapshot.config, **state["tiers"]) if "tiers" in state else snapshot.config
        backend = LocalBackend(config, get_device(state["device"]))
        backend.restore(snapshot)
        self._attach(backend, History(metadata=state.get("metadata")))
