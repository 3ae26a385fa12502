"""Saving, loading and refreshing a backend, and what a table remembers of having done so."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

from sparsetable._backend.config import Counters, Settings, TableConfig, to_settings
from sparsetable._backend.folding import folded
from sparsetable._backend.interface import Backend
from sparsetable._checkpoint.folder import Folder
from sparsetable._checkpoint.manifest import (
    CheckpointError,
    Manifest,
    Part,
    Save,
    as_metadata,
    blaming,
    read_manifest,
)
from sparsetable._checkpoint.reading import Files, settings_of, with_newest
from sparsetable._checkpoint.saving import Lineage, Order, Saving, until_saved
from sparsetable._checkpoint.writing import has_dtype, stored_settings, write_part
from sparsetable._store.base import TableChangedError
from sparsetable._store.signals import uninterrupted

_SMALL_DELTAS = 32 << 20  # bytes


class Source(NamedTuple):
    """The folder that a table was loaded from, as of when the two were last equal."""

    folder: Folder
    id: str
    missing: str  # the checkpoint's; a reader may choose its own
    fingerprint: object

    @classmethod
    def of(cls, manifest: Manifest, backend: Backend) -> "Source":
        """For a backend that has just read `manifest`."""
        missing = manifest.settings.get("missing", backend.config.missing)
        return cls(manifest.folder, manifest.id, missing, fingerprint(backend))


class Written(NamedTuple):
    """A save's files, before they are committed."""

    settings: Settings
    parts: list[Part]
    is_delta: bool


def fingerprint(backend: Backend) -> object:
    """Compares equal until the rows change, or any setting but `missing`."""
    return backend.version, {**to_settings(backend.config, Counters()), "missing": None}


class History:
    """Saves and loads one table, and remembers which checkpoints it wrote or came from."""

    def __init__(self, lineage: Lineage | None = None, metadata: Any = None) -> None:
        self.lineage, self.metadata = lineage or Lineage(), metadata
        self.source: Source | None = None
        self.mapped: Manifest | None = None  # what the table maps, if it does

    def for_copy(self, backend: Backend) -> "History":
        """A copy came from the same checkpoints, but has recorded no change since them."""
        return type(self)(Lineage(self._lineage_of(backend).ids), deepcopy(self.metadata))

    def _lineage_of(self, backend: Backend) -> Lineage:
        return self.lineage

    def take_metadata(self, backend: Backend, metadata: Any) -> None:
        """Set the metadata after the table was filled from a state_dict or a bundle."""
        self.metadata = metadata

    # ---- Saving

    def save(self, backend: Backend, folder: Folder, metadata: Any, **options: Any) -> None:
        metadata = as_metadata(self.metadata if metadata is None else metadata)
        until_saved(lambda: self._try_to_save(backend, folder, metadata, options))

    def _try_to_save(
        self, backend: Backend, folder: Folder, metadata: Any, options: dict[str, Any]
    ) -> bool:
        with Saving(folder, self._lineage_of(backend), **options) as saving:
            order = saving.order
            if saving.previous and not has_dtype(saving.previous, backend.config, order):
                order = replace(order, since=None)
            with backend.frozen:
                state, missing = fingerprint(backend), backend.config.missing
                try:
                    written = self._write(backend, order)
                except TableChangedError:
                    if not saving.is_superseded:
                        raise
            if saving.is_superseded:
                backend.unmark(order.id)
                return False
            try:
                saving.commit(written.settings, metadata, written.parts, written.is_delta)
            finally:
                if saving.is_committed:
                    self.metadata = metadata
                    if self.source and self.source.folder.resolved() == folder.resolved():
                        self.source = Source(self.source.folder, order.id, missing, state)
                    self._saved(backend, order)
        return True

    def _write(self, backend: Backend, order: Order) -> Written:
        """Write the files of a frozen table, and record its changes from here on."""
        version, snapshot = backend.version, backend.snapshot(order.since, order.state)
        settings = stored_settings(snapshot, order)
        part = write_part(snapshot, order)
        if backend.version != version:
            raise TableChangedError
        backend.mark(order.id, order.state, order.replaces)
        return Written(settings, [part], snapshot.is_delta)

    def _saved(self, backend: Backend, order: Order) -> None:
        self.lineage.saved[order.folder.resolved()] = order.id
        if order.replaces is not None:
            backend.unmark(order.replaces)

    # ---- Loading

    def load(self, backend: Backend, manifest: Manifest, mmap: bool = False, **own: Any) -> None:
        """Make the backend what the checkpoint holds, but for its `own` settings."""
        with uninterrupted(except_waits=True), backend.frozen:
            self._read(backend, manifest, manifest.saves, mmap, own)
            self.came_from(backend, manifest)

    def _read(
        self, backend: Backend, manifest: Manifest, saves: list[Save], mmap: bool, own: Settings
    ) -> None:
        version = backend.version
        with Files(manifest, saves, "loading") as files:
            if backend.version != version:
                raise TableChangedError
            if mmap:
                with blaming(manifest.path):  # for its index's settings
                    backend.restore(files.mapped(), **own)
                self.mapped = replace(manifest, folder=manifest.folder.resolved())
            else:
                backend.restore(*files.snapshots(), **own)
                with suppress(MemoryError):  # then the next save is a full one
                    backend.mark(manifest.id, manifest.state)

    def came_from(self, backend: Backend, manifest: Manifest) -> None:
        self.lineage.origins, self.metadata = {manifest.id}, manifest.metadata
        self.source = Source.of(manifest, backend)

    def refresh(self, backend: Backend) -> bool:
        with uninterrupted(except_waits=True), backend.frozen:
            if (source := self.source) is None:
                raise CheckpointError(
                    "only a table from sparsetable.load, or one that was loaded or restored on "
                    "shards, has a folder to refresh from"
                )
            return with_newest(source.folder, lambda manifest: self._refresh(backend, manifest))

    def _refresh(self, backend: Backend, manifest: Manifest) -> bool:
        source = self.source
        assert source is not None
        if (new := what_is_new(backend, source, manifest)) is None:
            return False
        self._read(backend, manifest, new[0], backend.is_mapped, new[1])
        backend.unmark(source.id)
        self.came_from(backend, manifest)
        return True


def what_is_new(
    backend: Backend, source: Source, manifest: Manifest
) -> tuple[list[Save], Settings] | None:
    """The saves that a refresh must read, and the settings that the table keeps. None if none."""
    config, newer = backend.config, settings_of(manifest)[0]
    if source.fingerprint != fingerprint(backend):
        raise CheckpointError(
            f"the table was changed since it was loaded from {source.folder}, and a refresh "
            "would lose that. Load or restore the folder again to start from its state."
        )
    if manifest.id == source.id:
        return None
    # Readers size their results by these before they take the table's lock.
    for name, field in ("kind", "kind"), ("shape", "shape"), ("dtype", "stored_dtype"):
        if str(now := getattr(newer, field)) != str(own_value := getattr(config, field)):
            raise CheckpointError(
                f"{manifest.path} now holds a table whose {name} is {now}, not {own_value}. "
                "Open it with sparsetable.load."
            )
    own = {} if config.missing == source.missing else {"missing": config.missing}
    ids, saves = [save.id for save in manifest.saves], manifest.saves
    if source.id in ids and _is_alike(config, newer) and not backend.is_mapped:
        deltas = saves[ids.index(source.id) + 1 :]
        # Deltas are applied from memory, while a whole table is streamed into new stores.
        rows = sum(piece.rows for delta in deltas for _, piece in delta.pieces())
        fit = rows <= (config.cache_rows or rows) or sum(d.size for d in deltas) <= _SMALL_DELTAS
        saves = deltas if fit else saves
    return saves, own


def _is_alike(one: TableConfig, other: TableConfig) -> bool:
    return (one.layout, one.stores) == (other.layout, other.stores)


def compact(folder: Folder) -> None:
    read_manifest(folder)  # so that no folder is made where there is none
    with uninterrupted(), Saving(folder, Lineage(), overwrite=True) as saving:
        manifest = read_manifest(folder)
        order = replace(saving.order, state=manifest.state)
        if manifest.is_bundle:
            tables = enumerate(manifest.tables.items())
            compacted = replace(
                manifest, tables={n: _compacted(t, order, i) for i, (n, t) in tables}
            )
        else:
            compacted = _compacted(manifest, order, 0)
        if not saving.is_superseded:
            saving.publish(compacted)


def _compacted(table: Manifest, order: Order, number: int) -> Manifest:
    with Files(table, table.saves, "reading") as files:
        part = write_part(folded(files.snapshots()), order, number)
    # Under the same id and writer, so that trainers and replicas carry on.
    return replace(table, saves=[Save(table.id, [part])])
