"""Reading a checkpoint into a table, in chunks or by mapping its files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sparsetable._checkpoint.folder import PathLike
from sparsetable._checkpoint.manifest import (
    CheckpointError,
    File,
    Manifest,
    Piece,
    Save,
    blaming,
    damaged,
    read_manifest,
)
from sparsetable._checkpoint.npy import Reader
from sparsetable._checkpoint.parts import (
    BUCKETS,
    KEYS,
    Table,
    chunk_rows,
    columns_of,
    stores_of,
    track,
)
from sparsetable._checkpoint.progress import progress
from sparsetable._store import CPU, get_device
from sparsetable._store.base import Array, Chunk, Column
from sparsetable._store.cpu.runtime import get_num_threads
from sparsetable._store.cpu.store import CpuStore
from sparsetable._store.local import LocalStore

_Result = TypeVar("_Result")
_Table = TypeVar("_Table", bound=Table)

_OPEN_AHEAD = 128  # files


class Edit(NamedTuple):
    """Rows to write to a store; or without `rows`, keys to erase."""

    store: LocalStore
    keys: Array
    rows: Chunk | None = None  # the other columns

    def apply(self) -> None:
        if self.rows is None:
            self.store.erase(self.keys)
        else:
            self.store.restore({"keys": self.keys, **self.rows})

    def where(self, kept: Array) -> "Edit":
        rows = self.rows and {name: column[kept] for name, column in self.rows.items()}
        return Edit(self.store, self.keys[kept], rows)


def with_newest(path: PathLike, read: Callable[[Manifest], _Result]) -> _Result:
    """`read` the folder's manifest; and the next one, if a save took its files away meanwhile."""
    folder = Path(path).absolute()
    manifest = read_manifest(folder)
    while True:
        try:
            return read(manifest)
        except CheckpointError:
            tried, manifest = manifest, read_manifest(folder)
            if manifest.saves[0] == tried.saves[0]:
                raise


def configured(kind: type[_Table], manifest: Manifest, device: Any = "cpu") -> _Table:
    """An empty table with the checkpoint's settings and metadata."""
    get_device(device)  # a wrong one is not the manifest's fault
    table = object.__new__(kind)
    with blaming(manifest.path):
        table._configure(manifest.settings, device)
    table.metadata = manifest.metadata
    return table


class Files(ExitStack):
    """The files of some saves, open for reading into a table, with a progress bar."""

    def __init__(self, table: Table, manifest: Manifest, saves: Sequence[Save], label: str) -> None:
        super().__init__()
        self._folder, self._saves = manifest.folder, saves
        self._stores = stores_of(table, manifest.state)
        self._columns = {n: columns_of(store, manifest.state) for n, store in self._stores.items()}
        with blaming(manifest.path):
            self._kinds = dict(self._kind_of_each_file())
        # A file that is open survives the next save, so a slow reader can still finish.
        self._ahead: dict[File, Reader] = {}
        with ExitStack() as stack:
            for file in islice(self._kinds, _OPEN_AHEAD):
                self._ahead[file] = stack.enter_context(self._open(file))
            for file in islice(self._kinds, _OPEN_AHEAD, None):
                with self._open(file):  # so that no memory is reserved for rows that are not there
                    pass
            nbytes = sum(save.size for save in saves)
            self._advance = stack.enter_context(progress(f"{label} {self._folder.name}", nbytes))
            self.push(stack.pop_all())

    def _kind_of_each_file(self) -> Iterator[tuple[File, Column]]:
        for part in (part for save in self._saves for part in save.parts):
            if part.stores.keys() != self._stores.keys():
                raise ValueError(f"it lists {list(part.stores)}, not {list(self._stores)}")
            for name, piece in part.stores.items():
                columns = self._columns[name]
                if piece.columns and piece.columns.keys() != columns.keys():
                    raise ValueError(f"it lists {list(piece.columns)}, not {list(columns)}")
                yield from ((file, columns[column]) for column, file in piece.columns.items())
                if piece.erased:
                    yield piece.erased, KEYS

    def _open(self, file: File) -> Reader:
        return self._ahead.pop(file, None) or Reader(self._folder, file, self._kinds[file])

    def check(self) -> None:
        for file in self._kinds:
            with self._open(file) as reader:
                reader.check(self._advance)

    def map(self, file: File) -> Array:
        with self._open(file) as reader:
            return reader.map()

    def fill(self, name: str) -> None:
        """Read the full save's rows for one store straight into it."""
        pieces = [part.stores[name] for part in self._saves[0].parts]

        def write(columns: Chunk) -> None:
            at = 0
            for piece in pieces:
                for column, file in piece.columns.items():
                    with self._open(file) as reader:
                        rows = columns[column][at : at + file.rows]
                        reader.read_into(rows, self._advance, get_num_threads())
                at += piece.rows

        store, rows = self._stores[name], sum(piece.rows for piece in pieces)
        if isinstance(store, CpuStore):
            are_distinct = store.fill(rows, self._columns[name], write)
        else:  # chunk by chunk, since the host may have less memory than the device
            chunks = (chunk for p in pieces if p.rows for chunk in self._chunks(p.columns))
            are_distinct = store.load(rows, chunks)
        if not are_distinct:
            keys = next(piece.columns["keys"] for piece in pieces if piece.rows)
            raise damaged(self._folder / keys.name, "its save holds a key twice")

    def edits(self, saves: Sequence[Save]) -> Iterator[Edit]:
        """Chunk by chunk. A file's checksum is checked only with its last chunk."""
        for name, piece in (item for save in saves for item in save.pieces()):
            store, erased = self._stores[name], {"keys": piece.erased} if piece.erased else {}
            for files in filter(None, (erased, piece.columns)):
                for chunk in self._chunks(files):
                    chunk = {column: store.device.asarray(rows) for column, rows in chunk.items()}
                    yield Edit(store, chunk.pop("keys"), chunk or None)

    def _chunks(self, files: dict[str, File]) -> Iterator[Chunk]:
        size = chunk_rows({name: self._kinds[file] for name, file in files.items()})
        with ExitStack() as stack:
            readers = {name: stack.enter_context(self._open(file)) for name, file in files.items()}
            for _ in range(0, files["keys"].rows, size):
                yield {name: reader.read(size, self._advance) for name, reader in readers.items()}


def read_into(
    table: Table, manifest: Manifest, keep: Callable[[Array], Array] | None = None
) -> None:
    """Fill a table from `configured`, with only the keys for which `keep` is true.

    No other thread may have the table yet. After an error it is of no use.
    """
    with Files(table, manifest, manifest.saves, "loading") as files:
        if keep is None:
            for name in stores_of(table, manifest.state):
                files.fill(name)
            for edit in files.edits(manifest.saves[1:]):
                edit.apply()
        else:
            for edit in files.edits(manifest.saves):
                edit.where(keep(edit.keys)).apply()
    track(table, manifest.id, manifest.state)


def check_indexes(manifest: Manifest) -> None:
    for index in manifest.indexes():
        with (
            Reader(manifest.folder, index, BUCKETS) as reader,
            progress("checking the index", index.size) as advance,
        ):
            reader.check(advance)


def is_mappable(manifest: Manifest) -> bool:
    (base, *deltas), version = manifest.saves, CpuStore.INDEX_VERSION
    pieces = (piece for name, piece in base.pieces() if name == "rows" and piece.rows)
    indexed = all((piece.index_settings or {}).get("version") == version for piece in pieces)
    return indexed and len(base.parts) == 1 and not any(delta.size for delta in deltas)


def map_into(table: Table, manifest: Manifest) -> None:
    """Make a table from `configured` read the checkpoint's files in place."""
    if table._store.device is not CPU:
        raise ValueError("mmap=True needs device='cpu'; a GPU's table is read into its memory")
    if not is_mappable(manifest):
        raise CheckpointError(
            f"mmap=True needs one full save with this release's index, and {manifest.path} lists "
            f"deltas, shards or another index. Run `sparsetable compact {manifest.folder}`, or "
            "save from one table with incremental=False."
        )
    pieces = manifest.saves[0].parts[0].stores
    with Files(table, manifest, manifest.saves, "mapping") as files:
        for name, store in stores_of(table).items():
            assert isinstance(store, CpuStore)
            piece, index = pieces.get(name, Piece(0, {})), None
            columns = {column: files.map(file) for column, file in piece.columns.items()}
            if piece.index and piece.index_settings:
                with Reader(manifest.folder, piece.index, BUCKETS) as reader:
                    index = reader.map(), piece.index_settings
            with blaming(manifest.path):
                store.borrow(columns, index)
