"""manifest.json: which files make up a checkpoint, and what table they hold."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from sparsetable._checkpoint.folder import Folder
from sparsetable._checks import instance_of, whole_number
from sparsetable._paths import Url

FORMAT, VERSION = "sparsetable", 1
# A format of its own, so that a release which does not know bundles leaves their files alone.
BUNDLE = "sparsetable bundle"
MANIFEST = "manifest.json"
# No file with any other name is ever read as data, or removed.
OUR_NAME = re.compile(r"st-[0-9a-f]{16}-(\d+-\w+-\w+\.npy|(manifest|commit)\.tmp)", re.ASCII)


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, missing, foreign or too new, or cannot be used as was asked."""

    __module__ = "sparsetable"


class ForeignFileError(CheckpointError):
    """Another program's file has the manifest's name."""


def damaged(path: Path | Url, fault: str | None) -> CheckpointError:
    """With no fault, the file is missing."""
    remedy = "Restore the checkpoint from a copy"
    if path.name.endswith("-index.npy"):
        remedy = f"No row is lost: `sparsetable compact {path.parent}` rebuilds it"
    return CheckpointError(f"{path} is {f'damaged: {fault}' if fault else 'missing'}. {remedy}.")


@dataclass(frozen=True)
class Entry:
    """A file, as the manifest lists it."""

    name: str
    rows: int
    size: int
    xxh3: str


@dataclass(frozen=True)
class Piece:
    """What one part wrote of one store. No file is written for nothing."""

    total: int  # the rows that the store had, written or not
    columns: dict[str, Entry]
    erased: Entry | None = None
    index: Entry | None = None
    index_settings: dict[str, int] | None = None

    @property
    def rows(self) -> int:
        return self.columns["keys"].rows if self.columns else 0


@dataclass(frozen=True)
class Part:
    stores: dict[str, Piece]
    notes: Any = None  # JSON, for whoever wrote it


@dataclass(frozen=True)
class Save:
    id: str  # names the table's state after it, and so survives compaction
    parts: list[Part]

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        for part in self.parts:
            yield from part.stores.items()

    def files(self) -> Iterator[Entry]:
        """Those that hold the table, which an index does not."""
        for _, piece in self.pieces():
            yield from filter(None, (*piece.columns.values(), piece.erased))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files())


@dataclass(frozen=True)
class Manifest:
    folder: Folder
    writer: str
    state: bool
    settings: dict[str, Any]
    metadata: Any
    saves: list[Save]  # a full one, then the deltas
    # Only in a bundle, whose one save has no parts:
    tables: dict[str, "Manifest"] = field(default_factory=dict)
    attachments: dict[str, Entry] = field(default_factory=dict)

    @property
    def is_bundle(self) -> bool:
        return not self.saves[0].parts

    @property
    def id(self) -> str:
        return self.saves[-1].id

    @property
    def path(self) -> Path | Url:
        return self.folder.path / MANIFEST

    def indexes(self) -> list[Entry]:
        return [piece.index for save in self.saves for _, piece in save.pieces() if piece.index]

    def files(self) -> list[Entry]:
        own = [file for save in self.saves for file in save.files()] + self.indexes()
        members = [file for table in self.tables.values() for file in table.files()]
        return [*own, *members, *self.attachments.values()]

    def has_its_files(self) -> bool:
        files = self.files()
        return self.folder.sizes(file.name for file in files) == [file.size for file in files]


def as_metadata(value: Any) -> Any:
    """`value` as it will be loaded."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=_plain_number))
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"metadata must be JSON (dicts, lists, text, finite numbers, bools, None): {error}"
        ) from None


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value.item()
    raise TypeError(f"got {type(value).__name__}")


def _checksum(document: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(document).encode())


def _fields(manifest: Manifest, *more: str) -> dict[str, Any]:
    names = (*more, "state", "settings", "metadata", "saves")
    return {name: getattr(manifest, name) for name in names}


def encode(manifest: Manifest) -> bytes:
    document = {"format": FORMAT, "version": VERSION, **_fields(manifest, "writer")}
    if manifest.is_bundle:
        tables = {name: _fields(table) for name, table in manifest.tables.items()}
        document |= {"format": BUNDLE, "tables": tables, "attachments": manifest.attachments}
    document = json.loads(json.dumps(document, default=vars))
    return json.dumps({**document, "xxh3": _checksum(document)}).encode()


def read_manifest(folder: Folder) -> Manifest:
    path = folder.path / MANIFEST
    try:
        document = json.loads(folder.read(MANIFEST))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise CheckpointError(
            f"{path} is missing, so there is no checkpoint there. Name a folder that `save` wrote."
        ) from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") not in (FORMAT, BUNDLE):
        raise ForeignFileError(f"{path} is not sparsetable's manifest. Name another folder.")
    with blaming(path):
        if whole_number("version", document["version"], 1) > VERSION:
            raise CheckpointError(
                f"{path} is of format version {document['version']}, newer than the {VERSION} "
                "that this release reads. Upgrade sparsetable."
            )
        if document.pop("xxh3") != _checksum(document):
            raise ValueError("its checksum does not match")
        return (_parse if document["format"] == FORMAT else _parse_bundle)(folder, document)


@contextmanager
def blaming(path: Path | Url) -> Iterator[None]:
    """Report a bad value inside this block as damage to the manifest at `path`."""
    try:
        yield
    except KeyError as error:
        raise damaged(path, f"it lacks {error}") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise damaged(path, str(error).rstrip(".")) from None


def _manifest(folder: Folder, document: dict[str, Any], saves: list[Save], **more: Any) -> Manifest:
    kinds = {"writer": str, "state": bool, "settings": dict, "metadata": object}
    fields: Any = {name: instance_of(name, document[name], kind) for name, kind in kinds.items()}
    manifest = Manifest(folder, saves=saves, **fields, **more)
    names = [file.name for file in manifest.files()]
    if len(set(names)) < len(names):
        raise ValueError("it lists a file twice")
    return manifest


def _parse(folder: Folder, document: dict[str, Any]) -> Manifest:
    saves = [
        Save(instance_of("id", save["id"], str), [_part(part) for part in save["parts"]])
        for save in document["saves"]
    ]
    if not saves or not all(save.parts for save in saves):
        raise ValueError("it lists no save, or one without parts")
    if any(piece.rows != piece.total or piece.erased for _, piece in saves[0].pieces()):
        raise ValueError("its first save is not a full one")
    return _manifest(folder, document, saves)


def _parse_bundle(folder: Folder, document: dict[str, Any]) -> Manifest:
    (save,), writer = document["saves"], {"writer": document["writer"]}
    return _manifest(
        folder,
        document,
        [Save(instance_of("id", save["id"], str), [])],
        tables={name: _parse(folder, {**t, **writer}) for name, t in document["tables"].items()},
        attachments={name: _entry(file) for name, file in document["attachments"].items()},
    )


def _part(part: dict[str, Any]) -> Part:
    return Part({name: _piece(piece) for name, piece in part["stores"].items()}, part["notes"])


def _piece(piece: dict[str, Any]) -> Piece:
    columns = {name: _entry(file) for name, file in piece["columns"].items()}
    if any(file.rows != columns["keys"].rows for file in columns.values()):
        raise ValueError("it lists columns of different lengths")
    erased, index = (None if piece[k] is None else _entry(piece[k]) for k in ("erased", "index"))
    settings = instance_of("index_settings", piece["index_settings"], dict) if index else None
    return Piece(whole_number("total", piece["total"]), columns, erased, index, settings)


def _entry(file: dict[str, Any]) -> Entry:
    if not OUR_NAME.fullmatch(file["name"]):
        raise ValueError(f"{file['name']!r} is not the name of a checkpoint's file")
    rows, size = whole_number("rows", file["rows"], 1), whole_number("size", file["size"])
    return Entry(file["name"], rows, size, instance_of("xxh3", file["xxh3"], str))
