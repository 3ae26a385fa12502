"""Saving and restoring shards side by side, in the format of a local table."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sparsetable._checkpoint import (
    CheckpointError,
    Lineage,
    Manifest,
    Saving,
    configured,
    read_into,
)
from sparsetable._checkpoint.folder import PathLike
from sparsetable._checkpoint.manifest import Save
from sparsetable._checkpoint.reading import Files
from sparsetable._settings import Settings
from sparsetable._store.base import Array
from sparsetable._store.signals import uninterrupted
from sparsetable.distributed._part import Part
from sparsetable.distributed._routing import Routing
from sparsetable.distributed._session import Session
from sparsetable.distributed._store import SharedLock
from sparsetable.embedding import EmbeddingTable


class Source(NamedTuple):
    """The folder that a handle restored from, as of when it and the shards were last equal."""

    folder: Path
    id: str
    fingerprints: list[object]


def save(
    session: Session, lock: SharedLock, path: PathLike, missing: str, metadata: Any, **options: bool
) -> Source:
    # The lineage is the table's, so that any handle may save where another one has.
    lineage = Lineage(session.actors.plan.id, session.read_all("origins")[0])
    with uninterrupted(), Saving(path, lineage, **options) as saving, lock.frozen:
        session.require_whole()
        order = saving.order
        if not all(session.read_all("can_follow", order)):
            order = order.in_full()
        settings = {**session.settings(), "missing": missing}
        del settings["shard_counters"]  # they are in the parts' notes
        parts = session.read_all("save", order)
        if not all((order.folder / file.name).exists() for file in Save(order.id, parts).files()):
            raise CheckpointError(
                f"a shard wrote to another {order.folder} than this process sees, so nothing was "
                "saved. Save to a file system that all the machines share."
            )
        saving.commit(order, settings, metadata, parts)
        session.read_all("saved", order, metadata)
        return Source(order.folder, order.id, session.read_all("fingerprint"))


def model_of(manifest: Manifest) -> EmbeddingTable:
    """An empty local table with the checkpoint's settings, which are thereby checked."""
    if (kind := manifest.settings.get("kind")) != "EmbeddingTable":
        raise CheckpointError(
            f"{manifest.path} holds a {kind}, and shards hold only an EmbeddingTable. "
            "Open it with sparsetable.load."
        )
    return configured(EmbeddingTable, manifest)


def saved_routing(manifest: Manifest) -> dict[str, Any]:
    """The constructor's arguments for shards like those that made the newest save."""
    parts = manifest.saves[-1].parts
    routing = (parts[0].notes or {}).get("routing", {})
    return {"shards": len(parts), "height_sections": routing.get("height_sections")}


def restore(session: Session, routing: Routing, manifest: Manifest, verify: bool) -> Source:
    """With `verify`, the files are read twice, so that a damaged one leaves the shards alone."""
    settings, parts = manifest.settings, manifest.saves[-1].parts
    if _same_routing(manifest.saves[-1:], routing):
        settings = {**settings, "shard_counters": [part.notes["counters"] for part in parts]}
    with session.opening():
        if verify:
            session.prepare([partial(_verify, manifest, routing, i) for i in session.shards])
        session.open([partial(_read, manifest, settings, routing, i) for i in session.shards])
        return Source(manifest.folder, manifest.id, session.read_all("fingerprint"))


def _same_routing(saves: list[Save], routing: Routing) -> bool:
    notes = (part.notes or {} for save in saves for part in save.parts)
    return all(each.get("routing") == routing.description() for each in notes)


# ---- These run on the shards.


def _share(manifest: Manifest, routing: Routing, shard: int) -> Manifest:
    """Each part is in one shard's share: in its writer's, if the shards are the same."""
    saves = [Save(save.id, save.parts[shard :: routing.shards]) for save in manifest.saves]
    return replace(manifest, saves=saves)


def _verify(manifest: Manifest, routing: Routing, shard: int) -> None:
    share = _share(manifest, routing, shard)
    with Files(model_of(manifest), share, share.saves, "verifying") as files:
        for edit in files.edits(share.saves):
            if edit.rows is not None:
                routing.check(edit.keys, None)


def _read(manifest: Manifest, settings: Settings, routing: Routing, shard: int) -> Part:
    def keep(keys: Array) -> Array:
        routing.check(keys, None)
        return routing.owners(keys) == shard

    part = Part(settings, routing, shard, manifest.metadata, {manifest.id})
    if _same_routing(manifest.saves, routing):
        read_into(part.table, _share(manifest, routing, shard))
    else:
        read_into(part.table, manifest, keep)
    return part
