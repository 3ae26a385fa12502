"""Writing a snapshot as one part of a save."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from sparsetable._backend.config import Settings, TableConfig, to_settings
from sparsetable._backend.conversion import converted
from sparsetable._backend.snapshot import RepeatedKeyError, Section, Snapshot
from sparsetable._checkpoint.manifest import Entry, Manifest, Part, Piece
from sparsetable._checkpoint.npy import Writer
from sparsetable._checkpoint.progress import Advance, progress
from sparsetable._checkpoint.saving import Order
from sparsetable._store import CPU
from sparsetable._store.base import Column, Layout, PackedIndex, PackingError, row_bytes

KEYS = Column((), np.dtype(np.int64))
BUCKETS = Column((64,), np.dtype(np.uint8))


def stored_columns(columns: Mapping[str, Column], state: bool) -> dict[str, Column]:
    """Those that a checkpoint holds."""
    names = columns if state else ("keys", "values")
    return {name: columns[name] for name in names if row_bytes(columns[name])}


def has_dtype(previous: Manifest, config: TableConfig, order: Order) -> bool:
    """Whether the rows are to be written as those before them were, so that a delta would do."""
    return previous.settings.get("dtype") == config.astype(order.dtype).stored_dtype.name


def stored_settings(snapshot: Snapshot, order: Order) -> Settings:
    snapshot = converted(snapshot, order.dtype)
    return to_settings(snapshot.config, snapshot.counters)


def write_part(
    snapshot: Snapshot, order: Order, number: int = 0, *, notes: Any = None, index: bool = True
) -> Part:
    """Write and sync its files. `index` lets a full save of one part be mapped."""
    pieces = {}
    for name, section in converted(snapshot, order.dtype).sections.items():
        is_indexed = index and name == "rows" and section.rows and not snapshot.is_delta
        own = (section.index() or _new_index(section)) if is_indexed else None
        if order.state or name == "rows":
            pieces[name] = _write_piece(section, own, order, f"{order.prefix}{number}-{name}")
    return Part(pieces, notes)


def _new_index(section: Section) -> PackedIndex:
    """For rows that come from a store with another kind of index, or from several."""
    keys = CPU.new_store(Layout((0,), np.dtype(np.uint8)))
    if not keys.load(Section({"keys": KEYS}, section.rows, section.chunks)):
        raise RepeatedKeyError("rows")
    return keys.export_index()


def _write_piece(section: Section, index: PackedIndex | None, order: Order, stem: str) -> Piece:
    columns, erased = stored_columns(section.columns, order.state), section.erased()
    erasures = Section.of_arrays({"erased": KEYS}, {"erased": erased})
    nbytes = section.rows * sum(map(row_bytes, columns.values()))
    nbytes += len(erased) * row_bytes(KEYS) + (index.buckets if index else 0) * row_bytes(BUCKETS)
    with progress(f"saving {order.folder.path.name}", nbytes) as advance:
        return Piece(
            section.rows if section.total is None else section.total,
            _write_files(section, columns, order, stem, advance),
            _write_files(erasures, erasures.columns, order, stem, advance).get("erased"),
            *(_write_index(section, index, order, stem, advance) if index else (None, None)),
        )


def _write_index(
    rows: Section, index: PackedIndex, order: Order, stem: str, advance: Advance
) -> tuple[Entry, dict[str, int]]:
    columns = {"index": BUCKETS}
    buckets = Section(columns, index.buckets, lambda _: ({"index": p} for p in index.pieces))
    try:
        return _write_files(buckets, columns, order, stem, advance)["index"], index.settings
    except PackingError:  # a new index has a fresh seed, and the commit sweeps this file away
        return _write_index(rows, _new_index(rows), order, f"{stem}_again", advance)


def _write_files(
    section: Section, columns: dict[str, Column], order: Order, stem: str, advance: Advance
) -> dict[str, Entry]:
    if not section.rows:
        return {}
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(
                Writer(order.folder, f"{stem}-{name}.npy", kind, section.rows)
            )
            for name, kind in columns.items()
        }
        for chunk in section.chunks(list(columns)):
            for name, writer in writers.items():
                writer.write(CPU.asarray(chunk[name]))
                advance(chunk[name].nbytes)
        return {name: writer.finish() for name, writer in writers.items()}
