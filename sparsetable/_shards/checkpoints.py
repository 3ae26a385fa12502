"""Saving and restoring shards side by side, in the format of a local table."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

from sparsetable._backend.config import Settings, TableConfig
from sparsetable._backend.interface import Backend
from sparsetable._backend.routing import Routing
from sparsetable._checkpoint import parts
from sparsetable._checkpoint.history import History, Written
from sparsetable._checkpoint.manifest import CheckpointError, Manifest, Save
from sparsetable._checkpoint.reading import Files, settings_of
from sparsetable._checkpoint.saving import Lineage, Order
from sparsetable._checkpoint.writing import stored_settings
from sparsetable._shards.backend import ShardedBackend
from sparsetable._shards.rows import ShardRows
from sparsetable._shards.session import Session


def _session_of(backend: Backend) -> Session:
    return cast(ShardedBackend, backend).session


class ShardedHistory(History):
    """The shards write and read their own files. They also keep the lineage, for every handle."""

    def _lineage_of(self, backend: Backend) -> Lineage:
        session = _session_of(backend)
        ids = self.lineage.ids | session.read_all("checkpoint_ids")[0]
        return Lineage(ids, shared_name=session.transport.spec.id)

    def take_metadata(self, backend: Backend, metadata: Any) -> None:
        _session_of(backend).read_all("inherit", self._lineage_of(backend).ids, metadata)
        self.metadata = metadata

    def _write(self, backend: Backend, order: Order) -> Written:
        session = _session_of(backend)
        session.require_untorn()
        if not all(session.read_all("has_delta", order)):
            order = replace(order, since=None)
        table = session.settings()
        own = session.read_all("save", order)
        return Written(stored_settings(table, order), own, order.since is not None)

    def _saved(self, backend: Backend, order: Order) -> None:
        _session_of(backend).read_all("saved", order, self.metadata)

    def _read(
        self, backend: Backend, manifest: Manifest, saves: list[Save], mmap: bool, own: Settings
    ) -> None:
        shards = cast(ShardedBackend, backend)
        missing = shards.config.missing  # a handle keeps its own, whether it chose it or not
        with shards.lock.writing, shards.session.opening():
            read_into_shards(shards, manifest, verify=True)
            shards.configure(missing=missing)


def config_of(manifest: Manifest) -> TableConfig:
    if (config := settings_of(manifest)[0]).init is None:
        raise CheckpointError(
            f"{manifest.path} holds a {config.kind}, and shards hold only an EmbeddingTable. "
            "Open it with sparsetable.load."
        )
    if config.quantization is not None:
        raise CheckpointError(
            f"{manifest.path} holds {config.quantization} rows, which shards do not serve. "
            "Open it with sparsetable.load."
        )
    return config


def saved_routing(manifest: Manifest) -> dict[str, Any]:
    """The constructor's arguments for shards like those that made the newest save."""
    newest = manifest.saves[-1].parts
    routing = (newest[0].notes or {}).get("routing", {})
    return {"shards": len(newest), "height_sections": routing.get("height_sections")}


def read_into_shards(backend: ShardedBackend, manifest: Manifest, verify: bool) -> None:
    """With `verify`, the files are read twice, so that a damaged one leaves the shards alone.

    The session must be `opening`.
    """
    session, routing, config = backend.session, backend.routing, config_of(manifest)
    backend.require_room_for(config)
    if verify:
        session.verify([partial(_verify, manifest, routing, i) for i in session.shards])
    read = partial(_read, manifest, routing, session.transport.spec.tiers)
    session.open([partial(read, i) for i in session.shards], config.missing)


# ---- These run on the shards.


def _verify(manifest: Manifest, routing: Routing, shard: int) -> None:
    with Files(manifest, parts.share_of(manifest, routing, shard), "verifying") as files:
        for section in (s for snapshot in files.snapshots() for s in snapshot.sections.values()):
            section.erased()
            for chunk in section.chunks(section.names):
                routing.check(chunk["keys"], None)


def _read(manifest: Manifest, routing: Routing, tiers: Settings, shard: int) -> ShardRows:
    with parts.files_for(manifest, routing, shard) as files:
        snapshots = parts.snapshots_of(files, manifest, routing)
        rows = ShardRows(snapshots[-1], tiers, routing, shard)
        if parts.has_routing(manifest.saves, routing):  # then they are read straight into place
            rows.backend.restore(*snapshots, replace(rows.settings(), is_delta=True))
        else:
            rows.backend.restore(*routing.shard_of(snapshots, shard))
    rows.backend.mark(manifest.id, manifest.state)
    rows.inherit({manifest.id}, manifest.metadata)
    return rows
