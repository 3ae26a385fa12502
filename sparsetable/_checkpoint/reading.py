"""Reading a checkpoint's saves as snapshots, in chunks or by mapping their files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import numpy as np

from sparsetable._backend.config import Counters, TableConfig, from_settings
from sparsetable._backend.snapshot import Mapped, RepeatedKeyError, Section, Snapshot, chunk_rows
from sparsetable._checkpoint.folder import Folder
from sparsetable._checkpoint.manifest import (
    CheckpointError,
    Entry,
    Manifest,
    Piece,
    Save,
    blaming,
    damaged,
    read_manifest,
)
from sparsetable._checkpoint.npy import Reader
from sparsetable._checkpoint.progress import progress
from sparsetable._checkpoint.writing import BUCKETS, KEYS, stored_columns
from sparsetable._store.base import INDEX_VERSION, Array, Chunk, Column, Index
from sparsetable._store.cpu.runtime import get_num_threads

_Result = TypeVar("_Result")

_OPEN_AHEAD = 128  # files


def with_newest(folder: Folder, read: Callable[[Manifest], _Result]) -> _Result:
    """`read` the folder's manifest; and the next one, if a save took its files away meanwhile."""
    manifest = read_manifest(folder)
    while True:
        try:
            return read(manifest)
        except CheckpointError:
            tried, manifest = manifest, read_manifest(folder)
            if manifest.saves[0] == tried.saves[0]:
                raise


def settings_of(manifest: Manifest) -> tuple[TableConfig, Counters]:
    if manifest.is_bundle:
        raise CheckpointError(
            f"{manifest.path} holds several tables, not one. Open a collection with "
            "sparsetable.load, and fill a model with sparsetable.torch.load."
        )
    if (kind := manifest.settings.get("kind")) not in ("SparseTable", "EmbeddingTable"):
        raise CheckpointError(f"{manifest.path} holds an unknown {kind!r}. Upgrade sparsetable.")
    with blaming(manifest.path):
        return from_settings(manifest.settings)


class Files(ExitStack):
    """The files of some saves, open for reading, with a progress bar if there is a label."""

    def __init__(self, manifest: Manifest, saves: Sequence[Save], label: str | None) -> None:
        super().__init__()
        self._manifest, self._folder, self._saves = manifest, manifest.folder, saves
        self._config, self._counters = settings_of(manifest)
        self._columns = {
            name: stored_columns(columns, manifest.state)
            for name, columns in self._config.stores.items()
            if manifest.state or name == "rows"
        }
        with blaming(manifest.path):
            self._kinds = dict(self._kind_of_each_file())
        # A file that is open survives the next save, so a slow reader can still finish.
        self._ahead: dict[Entry, Reader] = {}
        with ExitStack() as stack:
            for file in islice(self._kinds, _OPEN_AHEAD):
                self._ahead[file] = stack.enter_context(self._open(file))
            for file in islice(self._kinds, _OPEN_AHEAD, None):
                with self._open(file):  # so that no memory is reserved for rows that are not there
                    pass
            label = label and f"{label} {self._folder.path.name}"
            self._advance = stack.enter_context(progress(label, sum(save.size for save in saves)))
            stack.push(self._name_the_file)
            self.push(stack.pop_all())

    def _name_the_file(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, RepeatedKeyError):
            pieces = (piece for name, piece in self._saves[0].pieces() if name == error.store)
            keys = next(piece.columns["keys"] for piece in pieces if piece.rows)
            raise damaged(self._folder.path / keys.name, "its save holds a key twice") from None

    def _kind_of_each_file(self) -> Iterator[tuple[Entry, Column]]:
        for part in (part for save in self._saves for part in save.parts):
            if part.stores.keys() != self._columns.keys():
                raise ValueError(f"it lists {list(part.stores)}, not {list(self._columns)}")
            for name, piece in part.stores.items():
                columns = self._columns[name]
                if piece.columns and piece.columns.keys() != columns.keys():
                    raise ValueError(f"it lists {list(piece.columns)}, not {list(columns)}")
                yield from ((file, columns[column]) for column, file in piece.columns.items())
                if piece.erased:
                    yield piece.erased, KEYS

    def _open(self, file: Entry) -> Reader:
        return self._ahead.pop(file, None) or Reader(self._folder, file, self._kinds[file])

    def check(self) -> None:
        for file in self._kinds:
            with self._open(file) as reader:
                reader.check(self._advance)

    def snapshots(self) -> list[Snapshot]:
        """One for each save. A file's checksum is checked only with its last chunk."""
        snapshots = []
        for save in self._saves:
            sections = {
                name: Section.concatenate([self._section(name, p.stores[name]) for p in save.parts])
                for name in self._columns
            }
            is_delta = save.id != self._manifest.saves[0].id
            snapshots.append(Snapshot(self._config, self._counters, sections, is_delta))
        return snapshots

    def _section(self, store: str, piece: Piece) -> Section:
        columns, advance = self._columns[store], self._advance

        def chunks(names: Sequence[str]) -> Iterator[Chunk]:
            size = chunk_rows(columns.values())
            with ExitStack() as stack:
                files = ((name, file) for name, file in piece.columns.items() if name in names)
                readers = {name: stack.enter_context(self._open(file)) for name, file in files}
                for _ in range(0, piece.rows, size):
                    yield {name: reader.read(size, advance) for name, reader in readers.items()}

        def read_into(arrays: Chunk) -> None:
            for name in arrays if piece.rows else ():
                with self._open(piece.columns[name]) as reader:
                    reader.read_into(arrays[name], advance, get_num_threads())

        def erased() -> Array:
            if piece.erased is None:
                return np.empty(0, np.int64)
            with self._open(piece.erased) as reader:
                return reader.read(piece.erased.rows, advance)

        return Section(columns, piece.rows, chunks, erased, piece.total, read_into)

    def mapped(self) -> Snapshot:
        """The one full save, read where it is."""
        if not is_mappable(self._manifest):
            raise CheckpointError(
                f"mmap=True needs one full save with this release's index, and "
                f"{self._manifest.path} lists deltas, shards or another index. Run `sparsetable "
                f"compact {self._folder}`, or save from one table with incremental=False."
            )
        pieces, sections = self._saves[0].parts[0].stores, {}
        for name, columns in self._config.stores.items():
            mapped = self._map(pieces.get(name, Piece(0, {})))
            sections[name] = replace(Section.of_arrays(columns, {"keys": ()}), mapped=mapped)
        return Snapshot(self._config, self._counters, sections)

    def _map(self, piece: Piece) -> Mapped:
        arrays, unchecked, index = {}, {}, None
        for name, file in piece.columns.items():
            with self._open(file) as reader:
                arrays[name], unchecked[name] = reader.map()
        if piece.index and piece.index_settings:
            with Reader(self._folder, piece.index, BUCKETS) as reader:
                buckets, unchecked["index"] = reader.map()
            index = Index(buckets, piece.index_settings)

        def verify(name: str) -> None:
            if check := unchecked.get(name):
                check()
                unchecked.pop(name, None)

        return Mapped(arrays, index, verify)


def check_indexes(manifest: Manifest) -> None:
    for index in manifest.indexes():
        with (
            Reader(manifest.folder, index, BUCKETS) as reader,
            progress("checking the index", index.size) as advance,
        ):
            reader.check(advance)


def is_mappable(manifest: Manifest) -> bool:
    base, *deltas = manifest.saves
    pieces = (piece for name, piece in base.pieces() if name == "rows" and piece.rows)
    indexed = all((piece.index_settings or {}).get("version") == INDEX_VERSION for piece in pieces)
    return indexed and len(base.parts) == 1 and not any(delta.size for delta in deltas)
