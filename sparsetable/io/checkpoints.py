"""Opening, checking and compacting the folders that `save` writes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparsetable._backend.config import Settings, as_tiers
from sparsetable._backend.local import LocalBackend
from sparsetable._checkpoint import bundle, collection, history
from sparsetable._checkpoint.folder import Folder, PathLike
from sparsetable._checkpoint.manifest import CheckpointError, Manifest, blaming
from sparsetable._checkpoint.reading import (
    check_indexes,
    is_mappable,
    settings_of,
    with_newest,
)
from sparsetable._checkpoint.saving import Lineage
from sparsetable._store import CPU, get_device
from sparsetable._store.base import Device
from sparsetable.collection import Feature, TableCollection
from sparsetable.embedding import EmbeddingTable
from sparsetable.table import SparseTable


def load(
    path: PathLike,
    *,
    device: Any = "cpu",
    mmap: bool = False,
    cache_rows: int | Mapping[str, int] | None = None,
    spill: Any = None,
) -> Any:
    """The table or TableCollection in a checkpoint, with all its settings and state.

    A damaged, missing or foreign checkpoint raises CheckpointError, naming the file.

    Args:
        path: the folder.
        device: where the rows are to live.
        mmap: open it read-only, in constant time, with pages that processes share. This needs a
            full save, and leaves the checksums to `verify`.
        cache_rows: the most rows to keep on the device. For a collection, it is for each table; or
            it is a dict by name, and the tables that it leaves out are wholly in memory.
        spill: a folder for the other rows.
    """
    target = get_device(device)
    if mmap and target.name != "cpu":
        raise ValueError("mmap=True needs device='cpu'; a GPU's table is read into its memory")
    if mmap and (cache_rows is not None or spill is not None):
        raise ValueError("a mapped table is read from its checkpoint; give mmap or cache_rows")
    return with_newest(Folder.at(path), lambda saved: _open(saved, target, mmap, cache_rows, spill))


def _open(
    manifest: Manifest, device: Device, mmap: bool, cache_rows: Any = None, spill: Any = None
) -> Any:
    if manifest.settings.get("kind") != collection.KIND:
        table = _empty(manifest, device, mmap, as_tiers(cache_rows, spill, device is CPU))
        table._history.load(table._backend, manifest, mmap)
        return table
    if not isinstance(cache_rows, Mapping):
        cache_rows = dict.fromkeys(manifest.tables, cache_rows)
    if unknown := cache_rows.keys() - manifest.tables.keys():
        raise ValueError(
            f"cache_rows names {sorted(unknown)}, but the tables are {list(manifest.tables)}"
        )
    tiers = {name: as_tiers(rows, spill, device is CPU) for name, rows in cache_rows.items()}
    tables = {n: _empty(t, device, mmap, tiers.get(n, {})) for n, t in manifest.tables.items()}
    with blaming(manifest.path):
        features = {name: Feature(**each) for name, each in manifest.settings["features"].items()}
        result = TableCollection(tables, features)
    result._history.load(collection.members_of(tables), manifest, mmap)
    return result


def _empty(manifest: Manifest, device: Device, mmap: bool, tiers: Settings) -> SparseTable:
    config = settings_of(manifest)[0]
    config = replace(config, **tiers) if any(tiers.values()) else config
    config.require_runs_on(device)
    with blaming(manifest.path):
        backend = LocalBackend(config, device)
    kind = SparseTable if config.init is None else EmbeddingTable
    if mmap:
        # Imported here, since it is slow to import and most programs map nothing.
        from multiprocessing.reduction import ForkingPickler

        ForkingPickler.register(kind, _for_another_process)
    else:
        check_indexes(manifest)  # it is rebuilt, but damage to any file is worth knowing of
    return kind.from_backend(backend)


def _for_another_process(table: SparseTable) -> Any:
    """A worker maps the same files, and so shares their pages, unless a save has removed them."""
    past, config = table._history, table._backend.config
    if past.mapped is None or not past.mapped.has_its_files():
        return table.__reduce_ex__(4)
    folder = past.source and past.source.folder  # a collection's table has none
    return _map_again, (past.mapped, folder, config.missing, table.metadata)


def _map_again(manifest: Manifest, folder: Folder | None, missing: str, metadata: Any) -> Any:
    try:
        table = _open(manifest, get_device("cpu"), mmap=True)
    except CheckpointError:
        if manifest.has_its_files():
            raise
        # The folder's newer rows would not be those of the table that was sent.
        raise CheckpointError(
            f"a mapped table was sent to this process, but its files in {manifest.folder} were "
            "removed on the way, as by a save. Send it again, or have this process call "
            "sparsetable.load(path, mmap=True) itself."
        ) from None
    if folder is None:
        table._history.source, table._history.lineage = None, Lineage()
    else:
        table._history.came_from(table._backend, replace(manifest, folder=folder))
    table._backend.configure(missing=missing)
    table.metadata = metadata
    return table


def info(path: PathLike) -> dict[str, Any]:
    """What a checkpoint holds, from its manifest alone."""
    return with_newest(Folder.at(path), _summary)


def verify(path: PathLike) -> dict[str, Any]:
    """Read a whole checkpoint, in little memory, and raise CheckpointError at any damage.

    Returns its `info`.
    """

    def read(manifest: Manifest) -> dict[str, Any]:
        bundle.verify(manifest)
        return _summary(manifest)

    return with_newest(Folder.at(path), read)


def compact(path: PathLike) -> None:
    """Rewrite a checkpoint's deltas and shards as one full save, which can be mapped.

    Only keys are in memory meanwhile. Tables that save to the folder, or refresh from it, carry on.
    """
    history.compact(Folder.at(path))


def _summary(manifest: Manifest) -> dict[str, Any]:
    if manifest.is_bundle:
        tables = {name: _summary(table) for name, table in manifest.tables.items()}
        return {
            "rows": sum(table["rows"] for table in tables.values()),
            **manifest.settings,
            "metadata": manifest.metadata,
            "tables": tables,
            "deltas": max((table["deltas"] for table in tables.values()), default=0),
            "mappable": all(table["mappable"] for table in tables.values()),
            "bytes": sum(file.size for file in manifest.files()),
        }
    newest = manifest.saves[-1]
    return {
        "rows": sum(piece.total for name, piece in newest.pieces() if name == "rows"),
        **manifest.settings,
        "metadata": manifest.metadata,
        "state": manifest.state,
        "deltas": len(manifest.saves) - 1,
        "shards": len(newest.parts),
        "bytes": sum(file.size for file in manifest.files()),
        "mappable": is_mappable(manifest),
    }
