"""A table as a stream: what saving, loading, pickles, copies, state_dicts and resharding share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sparsetable._backend.config import Counters, TableConfig, from_settings, to_settings
from sparsetable._store import CPU
from sparsetable._store.base import Array, Chunk, Column, Device, Index, PackedIndex, row_bytes
from sparsetable.keys import as_keys

VERSION = 1  # of `to_state`
CHUNK_BYTES = 12 << 20


class RepeatedKeyError(ValueError):
    def __init__(self, store: str) -> None:
        super().__init__("the stored table is damaged: it holds a key twice")
        self.store = store


def chunk_rows(columns: Iterable[Column]) -> int:
    return 1 + CHUNK_BYTES // (64 + sum(map(row_bytes, columns)))


class Mapped(NamedTuple):
    """Read-only columns that a table can use where they are."""

    columns: Chunk
    saved_index: Index | None
    verify: Callable[[str], None]  # raises if this column, or the "index", is damaged


@dataclass(frozen=True)
class Section:
    """The rows of one store in a snapshot. The arrays that it gives are not to be changed."""

    columns: dict[str, Column]
    rows: int
    chunks: Callable[[Sequence[str]], Iterator[Chunk]]  # of these columns, on any device
    # Only in a delta:
    erased: Callable[[], Array] = lambda: np.empty(0, np.int64)  # before the rows are written
    total: int | None = None  # the store's rows after it
    # Short cuts, which a source may lack:
    read_into: Callable[[Chunk], None] | None = None  # fills arrays on the host
    index: Callable[[], PackedIndex | None] = lambda: None
    mapped: Mapped | None = None

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def copy_into(self, columns: Chunk, device: Device) -> None:
        if self.read_into is not None and device is CPU:
            return self.read_into(columns)
        at = 0
        for chunk in self.chunks(list(columns)) if self.rows else ():
            for name, rows in chunk.items():
                columns[name][at : (end := at + len(rows))] = device.asarray(rows)
            at = end

    def arrays(self, names: Iterable[str], device: Device) -> Chunk:
        """Copies of whole columns."""
        kinds = {name: self.columns[name] for name in names}
        arrays = {n: device.xp.empty((self.rows, *c.shape), c.dtype) for n, c in kinds.items()}
        self.copy_into(arrays, device)
        return arrays

    @classmethod
    def of_arrays(cls, columns: dict[str, Column], arrays: Chunk) -> Section:
        rows, size = len(next(iter(arrays.values()))), chunk_rows(columns.values())

        def chunks(names: Sequence[str]) -> Iterator[Chunk]:
            return ({n: arrays[n][at : at + size] for n in names} for at in range(0, rows, size))

        return cls(columns, rows, chunks)

    @classmethod
    def concatenate(cls, parts: Sequence[Section]) -> Section:
        """Of parts that have separate keys."""
        if len(parts) == 1:
            return parts[0]

        def read_into(columns: Chunk) -> None:
            at = 0
            for part in parts:
                part.copy_into({name: a[at : at + part.rows] for name, a in columns.items()}, CPU)
                at += part.rows

        return cls(
            parts[0].columns,
            sum(part.rows for part in parts),
            lambda names: (chunk for part in parts for chunk in part.chunks(names)),
            lambda: np.concatenate([part.erased() for part in parts]),
            sum(part.rows if part.total is None else part.total for part in parts),
            read_into,
        )

    def where(self, keep: Callable[[Array], Array]) -> Section:
        """A delta with the keys for which `keep` is true. Its `rows` is only an upper bound."""

        def chunks(names: Sequence[str]) -> Iterator[Chunk]:
            for chunk in self.chunks(names):
                kept = keep(CPU.asarray(chunk["keys"]))
                yield {name: CPU.asarray(rows)[kept] for name, rows in chunk.items()}

        return Section(self.columns, self.rows, chunks, self.erased)  # absent keys may be erased


@dataclass(frozen=True)
class Snapshot:
    """A table at one moment; or if `is_delta`, what has changed since an earlier one."""

    config: TableConfig
    counters: Counters
    sections: Mapping[str, Section]  # by store. One that is left out is empty, or unchanged
    is_delta: bool = False
    part_counters: Sequence[Counters] = ()  # of each table that `concatenate` joined

    @classmethod
    def concatenate(cls, parts: Sequence[Snapshot]) -> Snapshot:
        """Of tables that have separate keys, and whose `max_rows` add up."""
        first, limits = parts[0], [part.config.max_rows or 0 for part in parts]
        return cls(
            replace(first.config, max_rows=sum(limits) or None),
            Counters.total([part.counters for part in parts]),
            {n: Section.concatenate([p.sections[n] for p in parts]) for n in first.sections},
            first.is_delta,
            [part.counters for part in parts],
        )

    def where(self, keep: Callable[[Array], Array]) -> Snapshot:
        """A delta with only the keys for which `keep` is true."""
        sections = {name: section.where(keep) for name, section in self.sections.items()}
        return replace(self, sections=sections, is_delta=True)

    def held(self) -> Snapshot:
        """The rows that the backend's `len` counts: all, unless the table is divided by rank."""
        return self

    def to_state(self) -> dict[str, Any]:
        """JSON and arrays on the host: the stored form of pickles and state_dicts."""
        return {
            "version": VERSION,
            "settings": to_settings(self.config, self.counters),
            "stores": {name: s.arrays(s.columns, CPU) for name, s in self.sections.items()},
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Snapshot:
        if state["version"] > VERSION:
            raise ValueError("this table was stored by a newer sparsetable; upgrade to open it")
        config, counters = from_settings(state["settings"])
        stores = config.stores.items()
        return cls(config, counters, {n: _checked(c, state["stores"][n]) for n, c in stores})


def _checked(columns: dict[str, Column], stored: Chunk) -> Section:
    arrays = {name: CPU.asarray(array) for name, array in stored.items()}
    rows = len(arrays.get("keys", ()))
    expected = {name: ((rows, *c.shape), c.dtype) for name, c in columns.items()}
    got = {name: (array.shape, array.dtype) for name, array in arrays.items()}
    if got != expected:
        raise ValueError(f"the stored table is damaged: expected columns {expected}, got {got}")
    return Section.of_arrays(columns, {**arrays, "keys": as_keys(arrays["keys"])})
