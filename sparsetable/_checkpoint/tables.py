"""Saving, loading and refreshing a table that is whole in this process."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from sparsetable._checkpoint.folder import Lineage, PathLike, Saving
from sparsetable._checkpoint.manifest import (
    CheckpointError,
    Manifest,
    Save,
    as_metadata,
    read_manifest,
)
from sparsetable._checkpoint.parts import Table, can_follow, settle, stores_of, track, write_part
from sparsetable._checkpoint.reading import (
    Edit,
    Files,
    check_indexes,
    configured,
    map_into,
    read_into,
    with_newest,
)
from sparsetable._store.signals import interruptible, uninterrupted
from sparsetable._store.whole import WORKING_BYTES, retry

# Readers size their results by these before they take the table's lock.
_FIXED_SETTINGS = ("kind", "shape", "dtype")


@dataclass(frozen=True)
class Source:
    """The folder that a table was loaded from, as of when the two were last equal."""

    folder: Path
    id: str
    missing: str | None  # the checkpoint's; a reader may choose its own
    fingerprint: object


@dataclass
class History:
    lineage: Lineage = field(default_factory=Lineage)
    source: Source | None = None


class WholeTable(Table, Protocol):
    _history: History

    def _take_settings(self, other: Self) -> None: ...
    def _become(self, other: Self) -> None: ...


_Table = TypeVar("_Table", bound=WholeTable)


def inherited(table: WholeTable) -> History:
    """For a copy, which came from the same checkpoints but has recorded no change since them."""
    saved = stores_of(table)["rows"].changes.names()
    return History(Lineage(origins={*table._history.lineage.origins, *saved}))


def _fingerprint(table: Table) -> object:
    versions = [store.version for store in stores_of(table).values()]
    return versions, {**table._settings(), "missing": None}


def _came_from(table: WholeTable, manifest: Manifest) -> None:
    missing = manifest.settings.get("missing")
    table._history.lineage.origins = {manifest.id}
    table._history.source = Source(manifest.folder, manifest.id, missing, _fingerprint(table))


def save(table: WholeTable, path: PathLike, metadata: Any, **options: bool) -> None:
    history = table._history
    metadata = as_metadata(table.metadata if metadata is None else metadata)
    with uninterrupted(), Saving(path, history.lineage, **options) as saving:
        with interruptible(), table._store.lock.frozen:
            order = saving.order if can_follow(table, saving.order) else saving.order.in_full()
            settings, fingerprint = table._settings(), _fingerprint(table)
            part = write_part(table, order, index=True)
        source = history.source
        is_source = source and source.folder.resolve() == order.folder.resolve()

        def note() -> None:
            if saving.is_committed:
                table.metadata = metadata
                if source and is_source:
                    missing = settings.get("missing")
                    history.source = Source(source.folder, order.id, missing, fingerprint)

        try:
            saving.commit(order, settings, metadata, [part])
        finally:
            retry(note)
        with interruptible():  # it may wait for another save, and only frees memory
            settle(table, order)


def load(kind: type[_Table], manifest: Manifest, device: Any, mmap: bool) -> _Table:
    table = configured(kind, manifest, device)
    if mmap:
        map_into(table, manifest)
    else:
        check_indexes(manifest)  # it is rebuilt, but damage to any file is worth knowing of
        read_into(table, manifest)
    _came_from(table, manifest)
    return table


def compact(path: PathLike, empty: Callable[[Manifest], Table]) -> None:
    read_manifest(Path(path))  # so that no folder is made where there is none
    with uninterrupted(), Saving(path, Lineage(), overwrite=True) as saving:
        with interruptible():
            manifest = read_manifest(saving.order.folder)
            read_into(table := empty(manifest), manifest)
            part = write_part(table, replace(saving.order, state=manifest.state), index=True)
        # Under the same id and writer, so that trainers and replicas carry on.
        saving.publish(replace(manifest, saves=[Save(manifest.id, [part])]))


def refresh(table: WholeTable) -> bool:
    with table._store.lock.frozen:
        source = table._history.source
        if source is None:
            raise CheckpointError("only a table from sparsetable.load has a folder to refresh from")
        if source.fingerprint != _fingerprint(table):
            raise CheckpointError(
                f"the table was changed since it was loaded from {source.folder}, and a refresh "
                "would lose that. Load the folder again to start from its state."
            )
        return with_newest(source.folder, lambda manifest: _catch_up(table, source, manifest))


def _catch_up(table: WholeTable, source: Source, manifest: Manifest) -> bool:
    if manifest.id == source.id:
        return False
    settings, store = table._settings(), stores_of(table)["rows"]
    for name in _FIXED_SETTINGS:
        if manifest.settings.get(name) != settings[name]:
            raise CheckpointError(
                f"{manifest.path} now holds a table whose {name} is {manifest.settings.get(name)}, "
                f"not {settings[name]}. Open it with sparsetable.load."
            )
    wanted = manifest
    if settings.get("missing") != source.missing:
        wanted = replace(manifest, settings={**manifest.settings, "missing": settings["missing"]})
    fresh = configured(type(table), wanted, store.device.name)
    ids = [save.id for save in manifest.saves]
    alike = (fresh._store.layout, fresh._store.columns) == (store.layout, store.columns)
    if source.id in ids and alike and not store.is_borrowed:
        saves = manifest.saves[ids.index(source.id) + 1 :]
        with Files(table, manifest, saves, "reading") as files:
            edits = list(files.edits(saves))
        undo = [step for edit in reversed(edits) for step in _undoing(edit)]
        take = partial(_apply_or_undo, table, source, edits, undo)
    else:
        (map_into if store.is_borrowed else read_into)(fresh, manifest)
        take = partial(table._become, fresh)

    def note() -> None:
        table._take_settings(fresh)
        for each in stores_of(table).values():
            each.changes.forget(source.id)
        if not store.is_borrowed:
            track(table, manifest.id, manifest.state)
        _came_from(table, manifest)

    with table._store.lock.writing:  # readers wait only now that all is read and checked
        take()
        retry(note)
    return True


def _apply_or_undo(table: WholeTable, source: Source, edits: list[Edit], undo: list[Edit]) -> None:
    most = max((len(edit.keys) for edit in edits), default=0)
    headroom = table._store.device.xp.empty(WORKING_BYTES * most, "uint8")  # for the undoing
    try:
        for edit in edits:
            edit.apply()
    except Exception:
        del headroom
        for edit in undo:
            edit.apply()
        table._history.source = replace(source, fingerprint=_fingerprint(table))
        raise


def _undoing(edit: Edit) -> tuple[Edit, Edit]:
    """What gives the keys of `edit` the rows that they have now."""
    store, keys, _ = edit
    found = store.has(keys)
    rows = store.gather(keys[found], [name for name in store.columns if name != "keys"])
    return Edit(store, keys[~found]), Edit(store, keys[found], rows)
