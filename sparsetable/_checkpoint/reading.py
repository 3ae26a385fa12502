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
    damaged,
    explained,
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
from sparsetable._checkpoint.progress import Advance, progress
from sparsetable._store import get_device
from sparsetable._store.base import Array, Chunk, Column
from sparsetable._store.cpu.runtime import get_num_threads
from sparsetable._store.local import LocalStore

_Result = TypeVar("_Result")
_Table = TypeVar("_Table", bound=Table)

_OPEN_AHEAD = 128  # files


class Edit(NamedTuple):
    """Rows to write to a store, or with only "erased", keys to erase."""

    store: LocalStore
    chunk: Chunk

    def apply(self) -> None:
        if "erased" in self.chunk:
            self.store.erase(self.chunk["erased"])
        else:
            self.store.restore(self.chunk)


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
    try:
        table._configure(manifest.settings, device)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise damaged(manifest.path, explained(error)) from None
    table.metadata = manifest.metadata
    return table


class Files(ExitStack):
    """The files of some saves, checked against the columns that a table keeps."""

    def __init__(self, table: Table, manifest: Manifest, saves: Sequence[Save]) -> None:
        super().__init__()
        self._folder, self._saves = manifest.folder, saves
        self._stores = stores_of(table, manifest.state)
        self._columns = {n: columns_of(store, manifest.state) for n, store in self._stores.items()}
        self.kinds: dict[File, Column] = {}  # each file's column, without the indexes
        for name, piece in (item for save in saves for item in save.pieces()):
            columns = self._columns.get(name, {})
            if not columns or (piece.columns and piece.columns.keys() != columns.keys()):
                raise damaged(manifest.path, f"the columns of {name!r} do not fit its settings")
            self.kinds |= {file: columns[column] for column, file in piece.columns.items()}
            self.kinds |= {piece.erased: KEYS} if piece.erased else {}
        # A file that is open survives the next save, so a slow reader can still finish.
        self._ahead: dict[File, Reader] = {}
        with ExitStack() as stack:
            for file in islice(self.kinds, _OPEN_AHEAD):
                self._ahead[file] = stack.enter_context(self.open(file))
            for file in islice(self.kinds, _OPEN_AHEAD, None):
                with self.open(file):  # so that no memory is reserved for rows that are not there
                    pass
            self.push(stack.pop_all())

    def open(self, file: File) -> Reader:
        return self._ahead.pop(file, None) or Reader(self._folder, file, self.kinds[file])

    def fill(self, name: str, advance: Advance) -> None:
        """Read the full save's rows for one store straight into it."""
        pieces = [piece for store, piece in self._saves[0].pieces() if store == name]

        def write(columns: Chunk) -> None:
            at = 0
            for piece in pieces:
                for column, file in piece.columns.items():
                    with self.open(file) as reader:
                        rows = columns[column][at : at + file.rows]
                        reader.read_into(rows, advance, get_num_threads())
                at += piece.rows

        rows = sum(piece.rows for piece in pieces)
        if not self._stores[name].fill(rows, self._columns[name], write):
            keys = next(piece.columns["keys"] for piece in pieces if piece.rows)
            raise damaged(self._folder / keys.name, "its save holds a key twice")

    def edits(self, advance: Advance, start: int = 0) -> Iterator[Edit]:
        """The saves, chunk by chunk. A file's checksum is checked only with its last chunk."""
        for name, piece in (item for save in self._saves[start:] for item in save.pieces()):
            for files in {"erased": piece.erased} if piece.erased else {}, piece.columns:
                for chunk in self._chunks(files, advance):
                    store = self._stores[name]
                    yield Edit(store, {n: store.device.asarray(a) for n, a in chunk.items()})

    def _chunks(self, files: dict[str, File], advance: Advance) -> Iterator[Chunk]:
        size = chunk_rows({name: self.kinds[file] for name, file in files.items()})
        with ExitStack() as stack:
            readers = {name: stack.enter_context(self.open(file)) for name, file in files.items()}
            for _ in range(0, max((file.rows for file in files.values()), default=0), size):
                yield {name: reader.read(size, advance) for name, reader in readers.items()}


def reading(label: str, manifest: Manifest, saves: Sequence[Save]) -> Any:
    return progress(f"{label} {manifest.folder.name}", sum(save.size for save in saves))


def read_into(
    table: Table, manifest: Manifest, keep: Callable[[Array], Array] | None = None
) -> None:
    """Fill a table from `configured`, with only the keys for which `keep` is true.

    No other thread may have the table yet. After an error it is of no use.
    """
    saves = manifest.saves
    with Files(table, manifest, saves) as files, reading("loading", manifest, saves) as advance:
        if keep is None:
            for name in stores_of(table, manifest.state):
                files.fill(name, advance)
        for store, chunk in files.edits(advance, start=int(keep is None)):
            if keep is not None and "keys" in chunk:
                kept = keep(chunk["keys"])
                chunk = {name: column[kept] for name, column in chunk.items()}
            Edit(store, chunk).apply()
    track(table, manifest.id, manifest.state)


def check(table: Table, manifest: Manifest) -> None:
    """Read every byte of every file, for a table from `configured`."""
    saves = manifest.saves
    indexes = [piece.index for save in saves for _, piece in save.pieces() if piece.index]
    with Files(table, manifest, saves) as files, reading("verifying", manifest, saves) as advance:
        for _ in files.edits(advance):
            pass
    for index in indexes:
        with Reader(manifest.folder, index, BUCKETS) as reader:
            size = chunk_rows({"index": BUCKETS})
            for _ in range(0, index.rows, size):
                reader.read(size, lambda nbytes: None)


def is_mappable(table: Table, manifest: Manifest) -> bool:
    if len(manifest.saves) > 1 or len(manifest.saves[0].parts) > 1:
        return False
    piece = _only_piece(manifest, "rows")
    version = (piece.index_settings or {}).get("version")
    return not piece.rows or version == stores_of(table)["rows"].INDEX_VERSION


def _only_piece(manifest: Manifest, store: str) -> Piece:
    return manifest.saves[0].parts[0].stores.get(store, Piece(0, {}))


def map_into(table: Table, manifest: Manifest) -> None:
    """Make a table from `configured` read the checkpoint's files in place."""
    if not is_mappable(table, manifest):
        raise CheckpointError(
            f"mmap=True needs one full save with this release's index, and {manifest.path} lists "
            f"deltas, shards or another index. Run `sparsetable compact {manifest.folder}`, or "
            "save from one table with incremental=False."
        )
    with Files(table, manifest, manifest.saves) as files:
        for name, store in stores_of(table).items():
            piece, index = _only_piece(manifest, name), None
            columns = {
                column: files.enter_context(files.open(file)).map()
                for column, file in piece.columns.items()
            }
            if piece.index and piece.index_settings:
                with Reader(manifest.folder, piece.index, BUCKETS) as reader:
                    index = reader.map(), piece.index_settings
            try:
                store.borrow(columns, index)
            except (KeyError, OverflowError, TypeError, ValueError) as error:
                raise damaged(manifest.path, explained(error)) from None
