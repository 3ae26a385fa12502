"""Writing a snapshot as one part of a save."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from sparsetable._backend.config import Settings, TableConfig, to_settings
from sparsetable._backend.conversion import converted
from sparsetable._backend.snapshot import RepeatedKeyError, Section, Snapshot
from sparsetable._checkpoint.folder import Folder
from sparsetable._checkpoint.manifest import Entry, Manifest, Part, Piece
from sparsetable._checkpoint.npy import Writer
from sparsetable._checkpoint.progress import Advance, progress
from sparsetable._checkpoint.saving import Order
from sparsetable._store import CPU
from sparsetable._store.base import Chunk, Column, Layout, PackedIndex, PackingError, row_bytes

KEYS = Column((), np.dtype(np.int64))
BUCKETS = Column((64,), np.dtype(np.uint8))
_INDEX_BYTES = 17  # about, for each row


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
        is_indexed = index and name == "rows" and section.rows > 0 and not snapshot.is_delta
        if order.state or name == "rows":
            pieces[name] = _write_piece(
                section, is_indexed, order, f"{order.prefix}{number}-{name}"
            )
    return Part(pieces, notes)


class _Files(ExitStack):
    """They are synced last, so that the disk works on one while the next is being made."""

    def __init__(self, folder: Folder, stem: str, advance: Advance) -> None:
        super().__init__()
        self.stem, self._folder, self._advance = stem, folder, advance
        self._writers: dict[str, Writer] = {}

    def writing(self, section: Section, columns: dict[str, Column]) -> Iterator[Chunk]:
        """Yields each chunk that it has taken."""
        if not section.rows:
            return
        for name, kind in columns.items():
            writer = Writer(self._folder, f"{self.stem}-{name}.npy", kind, section.rows)
            self._writers[name] = self.enter_context(writer)
        for chunk in section.chunks(list(columns)):
            for name in columns:
                self._writers[name].write(CPU.asarray(chunk[name]))
                self._advance(chunk[name].nbytes)
            yield chunk
        for name in columns:
            self._writers[name].flush()

    def write(self, section: Section, columns: dict[str, Column]) -> None:
        deque(self.writing(section, columns), 0)

    def finish(self) -> dict[str, Entry]:
        return {name: writer.finish() for name, writer in self._writers.items()}


def _write_piece(section: Section, is_indexed: bool, order: Order, stem: str) -> Piece:
    columns, erased = stored_columns(section.columns, order.state), section.erased()
    erasures = Section.of_arrays({"erased": KEYS}, {"erased": erased})
    nbytes = section.rows * (sum(map(row_bytes, columns.values())) + _INDEX_BYTES * is_indexed)
    index = section.index() if is_indexed else None
    with (
        progress(f"saving {order.folder.path.name}", nbytes + erased.nbytes) as advance,
        _Files(order.folder, stem, advance) as files,
    ):
        if is_indexed and index is None:
            index = _new_index(section.rows, files.writing(section, columns))
        else:
            files.write(section, columns)
        files.write(erasures, erasures.columns)
        settings = None if index is None else _write_index(section, index, files)
        entries = files.finish()
    return Piece(
        section.rows if section.total is None else section.total,
        {name: entry for name, entry in entries.items() if name in columns},
        entries.get("erased"),
        entries.get("index"),
        settings,
    )


def _new_index(rows: int, chunks: Iterator[Chunk]) -> PackedIndex:
    """For rows that come from a store with another kind of index, or from several."""
    keys = CPU.new_store(Layout((0,), np.dtype(np.uint8)))
    if not keys.load(
        Section({"keys": KEYS}, rows, lambda _: ({"keys": c["keys"]} for c in chunks))
    ):
        raise RepeatedKeyError("rows")
    return keys.export_index()


def _write_index(rows: Section, index: PackedIndex, files: _Files) -> dict[str, int]:
    """Returns its settings."""
    columns = {"index": BUCKETS}
    buckets = Section(columns, index.buckets, lambda _: ({"index": p} for p in index.pieces))
    try:
        files.write(buckets, columns)
    except PackingError:  # a new index has a fresh seed, and the commit sweeps this file away
        files.stem += "_again"
        return _write_index(rows, _new_index(rows.rows, rows.chunks(["keys"])), files)
    return index.settings
