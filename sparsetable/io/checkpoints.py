"""Opening, checking and compacting the folders that `save` writes."""

from typing import Any

from sparsetable._checkpoint import CheckpointError, Manifest, configured, tables, with_newest
from sparsetable._checkpoint.folder import PathLike
from sparsetable._checkpoint.reading import Files, check_indexes, is_mappable
from sparsetable.embedding import EmbeddingTable
from sparsetable.table import SparseTable


def _kind(manifest: Manifest) -> type[SparseTable]:
    name = manifest.settings.get("kind")
    for kind in SparseTable, EmbeddingTable:
        if kind.__name__ == name:
            return kind
    raise CheckpointError(f"{manifest.path} holds an unknown {name!r}. Upgrade sparsetable.")


def _empty(manifest: Manifest) -> SparseTable:
    return configured(_kind(manifest), manifest)


def load(path: PathLike, *, device: Any = "cpu", mmap: bool = False) -> Any:
    """The SparseTable or EmbeddingTable in a checkpoint, with all its settings and state.

    A damaged, missing or foreign checkpoint raises CheckpointError, naming the file.

    Args:
        path: the folder.
        device: where the rows are to live.
        mmap: open it read-only, in constant time, with pages that processes share. This needs a
            full save, and leaves the checksums to `verify`.
    """
    return with_newest(path, lambda manifest: tables.load(_kind(manifest), manifest, device, mmap))


def info(path: PathLike) -> dict[str, Any]:
    """What a checkpoint holds, from its manifest alone."""
    return with_newest(path, _summary)


def verify(path: PathLike) -> dict[str, Any]:
    """Read a whole checkpoint, in little memory, and raise CheckpointError at any damage.

    Returns its `info`.
    """

    def read(manifest: Manifest) -> dict[str, Any]:
        check_indexes(manifest)
        with Files(_empty(manifest), manifest, manifest.saves, "verifying") as files:
            files.check()
        return _summary(manifest)

    return with_newest(path, read)


def compact(path: PathLike) -> None:
    """Rewrite a checkpoint's deltas and shards as one full save, which can be mapped.

    The table is in memory meanwhile. Tables that save to the folder, or refresh from it, carry on.
    """
    tables.compact(path, _empty)


def _summary(manifest: Manifest) -> dict[str, Any]:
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
