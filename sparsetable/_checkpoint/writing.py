"""Writing a snapshot as one part of a save."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from sparsetable._backend.snapshot import RepeatedKeyError, Section, Snapshot, row_bytes
from sparsetable._checkpoint.manifest import Entry, Part, Piece
from sparsetable._checkpoint.npy import Writer
from sparsetable._checkpoint.progress import Advance, progress
from sparsetable._checkpoint.saving import Order
from sparsetable._store import CPU
from sparsetable._store.base import Array, Column, Index, Layout

KEYS = Column((), np.dtype(np.int64))
BUCKETS = Column((64,), np.dtype(np.uint8))


def stored_columns(columns: Mapping[str, Column], state: bool) -> dict[str, Column]:
    """Those that a checkpoint holds."""
    names = columns if state else ("keys", "values")
    return {name: columns[name] for name in names if row_bytes(columns[name])}


def write_part(
    snapshot: Snapshot, order: Order, number: int = 0, *, notes: Any = None, index: bool = True
) -> Part:
    """Write and sync its files. `index` lets a full save of one part be mapped."""
    pieces = {}
    for name, section in snapshot.sections.items():
        is_indexed = index and name == "rows" and section.rows and not snapshot.is_delta
        own = (section.index() or _new_index(section)) if is_indexed else None
        pieces[name] = _write_piece(section, own, order, f"{order.prefix}{number}-{name}")
    return Part(pieces, notes)


def _new_index(section: Section) -> Index | None:
    """For rows that come from a store with another kind of index, or from several."""
    keys = CPU.new_store(Layout((0,), np.dtype(np.uint8)))
    if not keys.load(Section({"keys": KEYS}, section.rows, section.chunks)):
        raise RepeatedKeyError("rows")
    return keys.export_index()


def _write_piece(section: Section, index: Index | None, order: Order, stem: str) -> Piece:
    columns, erased = stored_columns(section.columns, order.state), section.erased()
    buckets, index_settings = index or ((), None)

    def write_one(name: str, column: Column, array: Array) -> Entry | None:
        one = Section.of_arrays({name: column}, {name: array})
        return _write_files(one, one.columns, order, stem, advance).get(name)

    nbytes = section.rows * sum(map(row_bytes, columns.values()))
    nbytes += len(erased) * row_bytes(KEYS) + len(buckets) * row_bytes(BUCKETS)
    with progress(f"saving {order.folder.path.name}", nbytes) as advance:
        return Piece(
            section.rows if section.total is None else section.total,
            _write_files(section, columns, order, stem, advance),
            write_one("erased", KEYS, erased),
            write_one("index", BUCKETS, buckets),
            index_settings,
        )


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
