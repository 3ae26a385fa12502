"""A store's columns as whole arrays, and back: for copies, pickles and state_dicts."""

from collections.abc import Iterator

from sparsetable._store import CPU
from sparsetable._store.base import Chunk, Device, Store
from sparsetable.keys import as_keys

VERSION = 1
_CHUNK_BYTES = 64 << 20


def _chunk_rows(store: Store) -> int:
    return 1 + _CHUNK_BYTES // (64 + store.layout.width * store.layout.dtype.itemsize)


def copies(store: Store, *names: str, device: Device | None = None) -> Chunk:
    """Copies of whole columns, on the store's device or on `device`."""
    device, at = device or store.device, 0
    with store.lock.reading:
        empty, columns = device.xp.empty, {name: store.columns[name] for name in names}
        whole = {name: empty((len(store), *c.shape), c.dtype) for name, c in columns.items()}
        for chunk in store.export(names, _chunk_rows(store)):
            for name in names:
                whole[name][at : at + len(chunk[name])] = device.asarray(chunk[name])
            at += len(chunk[names[0]])
    return whole


def transfer(source: Store, target: Store) -> None:
    """Fill an empty store from one that is frozen."""
    target.load(len(source), source.export(list(source.columns), _chunk_rows(source)))


def restore(store: Store, stored: Chunk) -> None:
    """Fill an empty store from `copies` of all its columns, which are checked first."""
    columns = {name: CPU.asarray(column) for name, column in stored.items()}
    rows = len(columns.get("keys", ()))
    expected = {name: ((rows, *c.shape), c.dtype.name) for name, c in store.columns.items()}
    got = {name: (column.shape, str(column.dtype)) for name, column in columns.items()}
    if got != expected:
        raise ValueError(f"the stored table is damaged: expected columns {expected}, got {got}")
    columns["keys"] = as_keys(columns["keys"])

    def chunks(size: int) -> Iterator[Chunk]:
        for at in range(0, rows, size):
            yield {name: column[at : at + size] for name, column in columns.items()}

    if not store.load(rows, chunks(_chunk_rows(store))):
        raise ValueError("the stored table is damaged: it holds a key twice")
