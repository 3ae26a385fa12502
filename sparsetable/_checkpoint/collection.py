"""Saving, loading and refreshing the tables of a collection, as one bundle."""

from collections.abc import Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import Any, cast

from sparsetable._backend.interface import Backend, frozen_together
from sparsetable._backend.local import LocalBackend
from sparsetable._checkpoint import bundle
from sparsetable._checkpoint.folder import Folder
from sparsetable._checkpoint.history import History, Source, fingerprint, what_is_new
from sparsetable._checkpoint.manifest import CheckpointError, Manifest, Save, as_metadata, blaming
from sparsetable._checkpoint.reading import Files, with_newest
from sparsetable._checkpoint.saving import Lineage
from sparsetable._store.base import TableChangedError
from sparsetable._store.lock import writing_all
from sparsetable._store.signals import uninterrupted

KIND = "TableCollection"

Members = Mapping[str, tuple[Backend, History]]


def members_of(tables: Mapping[str, Any]) -> Members:
    return {name: (table._backend, table._history) for name, table in tables.items()}


class CollectionHistory:
    """Remembers a collection's checkpoints. Each table's `History` has only the table's own."""

    def __init__(self) -> None:
        self._lineage, self.metadata = Lineage(), cast(Any, None)
        self._sources: dict[str, Source] = {}  # of each table, if the collection was loaded
        self._features: Any = None  # as they were stored

    def for_copy(self) -> "CollectionHistory":
        twin = CollectionHistory()
        twin._lineage, twin.metadata = Lineage(self._lineage.ids), deepcopy(self.metadata)
        return twin

    def save(
        self, members: Members, features: Any, folder: Folder, metadata: Any, **options: Any
    ) -> None:
        metadata = as_metadata(self.metadata if metadata is None else metadata)
        states, place = dict[str, Any](), folder.resolved()

        def note_states() -> dict[str, memoryview]:
            for name, (backend, _) in members.items():
                states[name] = backend.config.missing, fingerprint(backend)
            return {}

        tables = {name: (backend, history.metadata) for name, (backend, history) in members.items()}

        def on_commit(id: str) -> None:
            self.metadata = metadata
            for name, source in self._sources.items():
                if source.folder.resolved() == place:
                    self._sources[name] = Source(source.folder, id, *states[name])

        settings = {"kind": KIND, "features": features}
        contents = bundle.Contents(settings, metadata, tables, note_states, True, on_commit)
        bundle.save(folder, self._lineage, contents, **options)

    def load(self, members: Members, manifest: Manifest, mmap: bool) -> None:
        """Fill tables that no other thread has."""
        reads = {name: (table.saves, dict[str, Any]()) for name, table in manifest.tables.items()}
        with uninterrupted():
            self._read(members, manifest, reads, mmap)

    def refresh(self, members: Members) -> bool:
        if not self._sources:
            raise CheckpointError(
                "only a collection from sparsetable.load has a folder to refresh from"
            )
        folder = next(iter(self._sources.values())).folder
        with uninterrupted(except_waits=True), frozen_together(b for b, _ in members.values()):
            return with_newest(folder, lambda manifest: self._refresh(members, manifest))

    def _refresh(self, members: Members, manifest: Manifest) -> bool:
        features = manifest.settings.get("features", {})
        if manifest.tables.keys() != members.keys() or list(features.items()) != self._features:
            raise CheckpointError(
                f"{manifest.path} now holds other tables or features. "
                "Open it with sparsetable.load."
            )
        reads: dict[str, tuple[list[Save], dict[str, Any]]] = {}
        for name, (backend, _) in members.items():
            try:
                read = what_is_new(backend, self._sources[name], manifest.tables[name])
            except CheckpointError as error:
                raise CheckpointError(f"in the table {name!r}: {error}") from None
            reads |= {} if read is None else {name: read}
        if reads:
            self._read(members, manifest, reads, any(b.is_mapped for b, _ in members.values()))
        return bool(reads)

    def _read(
        self,
        members: Members,
        manifest: Manifest,
        reads: Mapping[str, tuple[list[Save], dict[str, Any]]],
        mmap: bool,
    ) -> None:
        """Read and allocate for every table, and only then change any."""
        backends = {name: cast(LocalBackend, backend) for name, (backend, _) in members.items()}
        before, commits = [fingerprint(backend) for backend in backends.values()], []
        for name, (saves, own) in reads.items():
            mapping = blaming(manifest.path) if mmap else nullcontext()  # an index's settings
            with Files(manifest.tables[name], saves, f"loading {name} of") as files, mapping:
                snapshots = [files.mapped()] if mmap else files.snapshots()
                commits.append(backends[name].prepare_restore(*snapshots, **own))
        with writing_all([backend.lock.host for backend in backends.values()]):
            if before != [fingerprint(backend) for backend in backends.values()]:
                raise TableChangedError
            for commit in commits:
                commit()
        self._lineage.origins, self.metadata = {manifest.id}, manifest.metadata
        self._features = list(manifest.settings["features"].items())
        for name, (_, history) in members.items():
            backend = backends[name]
            table, history.metadata = manifest.tables[name], manifest.tables[name].metadata
            if name in self._sources:
                bundle.forget(self._sources[name].id, name, backend)
            if mmap:
                history.mapped = replace(table, folder=table.folder.resolved())
            else:
                bundle.note_load(manifest, name, backend)
            self._sources[name] = Source.of(table, backend)
