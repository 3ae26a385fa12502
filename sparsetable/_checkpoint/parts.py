"""Writing one table's files: all its rows, or what changed since an earlier save."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np

from sparsetable._checkpoint.folder import Order
from sparsetable._checkpoint.manifest import File, Part, Piece
from sparsetable._checkpoint.npy import Writer, row_bytes
from sparsetable._checkpoint.progress import Advance, progress
from sparsetable._store import CPU
from sparsetable._store.base import Chunk, Column, Layout, Store
from sparsetable._store.cpu.store import CpuStore
from sparsetable._store.local import LocalStore

CHUNK_BYTES = 12 << 20
KEYS = Column((), np.dtype(np.int64))
BUCKETS = Column((64,), np.dtype(np.uint8))


class Table(Protocol):
    """A table, as a checkpoint sees it."""

    metadata: Any

    @property
    def _store(self) -> Store: ...

    def _settings(self) -> dict[str, Any]: ...

    def _stores(self) -> Mapping[str, Store]: ...

    def _configure(self, settings: dict[str, Any], device: Any) -> None: ...


def stores_of(table: Table, state: bool = True) -> dict[str, LocalStore]:
    """The stores that a checkpoint holds."""
    stores = {}
    for name, store in table._stores().items():
        assert isinstance(store, LocalStore)
        if state or name == "rows":
            stores[name] = store
    return stores


def columns_of(store: Store, state: bool) -> dict[str, Column]:
    """The columns that a checkpoint holds."""
    names = store.columns if state else ("keys", "values")
    return {name: store.columns[name] for name in names if row_bytes(store.columns[name])}


def chunk_rows(columns: Mapping[str, Column]) -> int:
    return 1 + CHUNK_BYTES // (64 + sum(map(row_bytes, columns.values())))


def can_follow(table: Table, order: Order) -> bool:
    """Whether the table knows what has changed since the folder's state, if `order` needs that."""
    with table._store.lock.frozen:
        stores = stores_of(table, order.state).values()
        return not order.is_delta or all(store.tracks(order.replaces) for store in stores)


def track(table: Table, id: str, state: bool, instead_of: str | None = None) -> None:
    """Call the table's present state `id`, and record changes from it."""
    stores = stores_of(table, state).values()
    rows = sum(map(len, stores))
    for store in stores:
        store.mark(id, rows, instead_of)


def settle(table: Table, order: Order) -> None:
    """After the commit: stop recording changes from the state that it replaced."""
    with table._store.lock.frozen:
        for store in stores_of(table).values():
            store.changes.forget(order.replaces)


def write_part(
    table: Table, order: Order, number: int = 0, *, notes: Any = None, index: bool = False
) -> Part:
    """Write and sync the table's files. `index` lets a full save of one part be mapped."""
    with table._store.lock.frozen:
        stores, pieces = stores_of(table, order.state), {}
        versions = [store.version for store in stores.values()]
        if can_follow(table, order):
            for name, store in stores.items():
                pieces[name] = _write_piece(
                    store, order, f"{number}-{name}", index and name == "rows"
                )
        # The lock lets this thread write, as it may in a signal handler.
        if not pieces or versions != [store.version for store in stores.values()]:
            raise RuntimeError("the table was changed during its save; save it again")
        track(table, order.id, order.state, order.replaces)
    return Part(pieces, notes)


def _on_the_host(store: LocalStore) -> CpuStore:
    """A store with the same keys in the same slots, whose index a mapped table can use."""
    if isinstance(store, CpuStore):
        return store
    twin = CPU.new_store(Layout((0,), np.dtype(np.uint8)))
    twin.load(len(store), store.export(["keys"], chunk_rows({"keys": KEYS})))
    return twin


def _write_piece(store: LocalStore, order: Order, stem: str, with_index: bool) -> Piece:
    columns = columns_of(store, order.state)
    names, size = list(columns), chunk_rows(columns)
    erased, buckets, index_settings = (), (), None
    if order.is_delta:
        assert order.replaces is not None
        rows, chunks = store.export_changed(order.replaces, names, size)
        erased = store.changes.erased_since(order.replaces)
    else:
        rows, chunks = len(store), store.export(names, size)
        if with_index and rows:
            buckets, index_settings = _on_the_host(store).export_index()

    def write(columns: dict[str, Column], rows: int, chunks: Iterable[Chunk]) -> dict[str, File]:
        return _write_files(store, order, stem, columns, rows, chunks, advance) if rows else {}

    def write_one(name: str, column: Column, array: Any) -> File | None:
        step = chunk_rows({name: column})
        chunks = ({name: array[at : at + step]} for at in range(0, len(array), step))
        return write({name: column}, len(array), chunks).get(name)

    nbytes = rows * sum(map(row_bytes, columns.values()))
    nbytes += len(erased) * row_bytes(KEYS) + len(buckets) * row_bytes(BUCKETS)
    with progress(f"saving {order.folder.name}", nbytes) as advance:
        return Piece(
            len(store),
            write(columns, rows, chunks),
            write_one("erased", KEYS, erased),
            write_one("index", BUCKETS, buckets),
            index_settings,
        )


def _write_files(
    store: Store,
    order: Order,
    stem: str,
    columns: dict[str, Column],
    rows: int,
    chunks: Iterable[Chunk],
    advance: Advance,
) -> dict[str, File]:
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(
                Writer(order.folder / f"{order.prefix}{stem}-{name}.npy", column, rows)
            )
            for name, column in columns.items()
        }
        for chunk in chunks:
            for name, writer in writers.items():
                writer.write(CPU.asarray(chunk[name]))
                advance(chunk[name].nbytes)
        return {name: writer.finish() for name, writer in writers.items()}
