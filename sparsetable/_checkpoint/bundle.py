"""A bundle: named tables and other files, which one manifest commits together."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparsetable._backend.config import Settings
from sparsetable._backend.interface import Backend, frozen_together
from sparsetable._checkpoint.folder import Folder
from sparsetable._checkpoint.history import Written
from sparsetable._checkpoint.manifest import Entry, Manifest, as_metadata
from sparsetable._checkpoint.npy import Reader, Writer
from sparsetable._checkpoint.reading import Files, check_indexes
from sparsetable._checkpoint.saving import Lineage, Order, Saving, until_saved
from sparsetable._checkpoint.writing import has_dtype, stored_settings, write_part
from sparsetable._store.base import Column, TableChangedError

_BYTES = Column((), np.dtype(np.uint8))


def write_table(
    backend: Backend, since: str | None, order: Order, number: int, index: bool = False
) -> Written:
    snapshot = backend.snapshot(since, order.state)
    settings = stored_settings(snapshot, order)
    return Written(settings, [write_part(snapshot, order, number, index=index)], snapshot.is_delta)


class Contents(NamedTuple):
    """What a bundle is to hold."""

    settings: Settings  # with its "kind"
    metadata: Any
    tables: Mapping[str, tuple[Backend, Any]]  # each with its metadata
    # Called while the tables are frozen. Names are letters, digits and underscores.
    attachments: Callable[[], Mapping[str, memoryview]] = dict
    is_mappable: bool = False  # whether a full save has each table's index
    on_commit: Callable[[str], None] = lambda id: None
    write: Callable[[Any, str | None, Order, int, bool], Written] = write_table


def save(folder: Folder, lineage: Lineage, contents: Contents, **options: Any) -> None:
    """Write the tables as of one moment. `options` are those of `Saving`."""
    contents = contents._replace(metadata=as_metadata(contents.metadata))
    until_saved(lambda: _try_to_save(folder, lineage, contents, options))


def _try_to_save(
    folder: Folder, lineage: Lineage, contents: Contents, options: dict[str, Any]
) -> bool:
    backends = {name: backend for name, (backend, _) in contents.tables.items()}
    with Saving(folder, lineage, **options) as saving:
        order = saving.order
        try:
            with frozen_together(backends.values()):
                manifest = _write(saving, contents, options.get("incremental", False))
            if not saving.is_superseded:
                saving.publish(manifest)
        finally:
            if saving.is_committed:
                lineage.saved[folder.resolved()] = order.id
                contents.on_commit(order.id)
            for name, backend in backends.items():
                backend.unmark(_mark(order.replaces if saving.is_committed else order.id, name))
        return not saving.is_superseded


def _mark(id: str | None, name: str) -> str:
    """It includes the name, so that a table saved under another name gets a full save."""
    return f"{id}/{name}"


def _write(saving: Saving, contents: Contents, incremental: bool) -> Manifest:
    order, tables = saving.order, {}
    versions = [backend.version for backend, _ in contents.tables.values()]
    attachments = {n: _attach(order, n, data) for n, data in contents.attachments().items()}
    for number, (name, (backend, metadata)) in enumerate(contents.tables.items()):
        previous = saving.previous.tables.get(name) if saving.previous else None
        is_alike = previous is not None and has_dtype(previous, backend.config, order)
        extends = incremental and previous is not None and is_alike and saving.extends(previous)
        since = _mark(order.replaces, name) if extends else None
        settings, parts, is_delta = contents.write(
            backend, since, order, number, contents.is_mappable
        )
        base = previous if is_delta else None
        tables[name] = saving.new_manifest(settings, as_metadata(metadata), parts, base)
    if versions != [backend.version for backend, _ in contents.tables.values()]:
        raise TableChangedError
    for name, (backend, _) in contents.tables.items():
        backend.mark(_mark(order.id, name), order.state, _mark(order.replaces, name))
    own = saving.new_manifest(contents.settings, contents.metadata, [], None)
    return replace(own, tables=tables, attachments=attachments)


def _attach(order: Order, name: str, data: memoryview) -> Entry:
    with Writer(order.folder, f"{order.prefix}0-attached-{name}.npy", _BYTES, len(data)) as writer:
        writer.write(np.frombuffer(data, np.uint8))
        return writer.finish()


def read_attachment(bundle: Manifest, name: str) -> memoryview:
    with Reader(bundle.folder, entry := bundle.attachments[name], _BYTES) as reader:
        return reader.read(entry.rows, lambda _: None).data


def note_load(bundle: Manifest, name: str, backend: Backend) -> None:
    """`backend` is now what the bundle has under `name`, so its next save may be a delta."""
    with suppress(MemoryError):  # then that save is a full one
        backend.mark(_mark(bundle.id, name), bundle.state)


def forget(id: str, name: str, backend: Backend) -> None:
    """Stop recording a table's changes since a save."""
    backend.unmark(_mark(id, name))


def verify(manifest: Manifest) -> None:
    """Read every file of a bundle, or of one table, for its checksum."""
    for table in manifest.tables.values() if manifest.is_bundle else [manifest]:
        check_indexes(table)
        with Files(table, table.saves, "verifying") as files:
            files.check()
    for entry in manifest.attachments.values():
        with Reader(manifest.folder, entry, _BYTES) as reader:
            reader.check(lambda _: None)
