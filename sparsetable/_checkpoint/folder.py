"""A save as one transaction on a folder: lock it, let the parts write, commit, and tidy up."""

import fcntl
import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import FileIO
from pathlib import Path
from typing import Any, Self, TypeAlias

from sparsetable._checkpoint.manifest import (
    MANIFEST,
    OUR_NAME,
    CheckpointError,
    ForeignFileError,
    Manifest,
    Part,
    Save,
    encode,
    read_manifest,
)
from sparsetable._checkpoint.npy import write_all
from sparsetable._store.signals import interruptible

PathLike: TypeAlias = str | os.PathLike[str]

LOCK = ".sparsetable.lock"
_DRAFT = "manifest.tmp"
MAX_DELTAS = 256  # every save rewrites the list of them

_held: set[tuple[int, int, Path]] = set()  # (process, thread, folder)


class CheckpointExistsError(CheckpointError, FileExistsError):
    """A save would replace another table's checkpoint."""


def _token() -> str:
    return secrets.token_hex(8)


@dataclass
class Lineage:
    """Tells the checkpoints that a table wrote or came from."""

    writer: str = field(default_factory=_token)
    origins: set[str] = field(default_factory=set)  # their ids
    last_saved: str | None = None

    def owns(self, manifest: Manifest) -> bool:
        return manifest.writer == self.writer or manifest.id in self.origins


@dataclass(frozen=True)
class Order:
    """What each part is to write."""

    folder: Path
    id: str
    state: bool
    replaces: str | None  # the id that the folder has now
    is_delta: bool

    def in_full(self) -> Self:
        return replace(self, is_delta=False)

    @property
    def prefix(self) -> str:
        return f"st-{self.id}-"


class Saving:
    """Holds a folder's lock. Unless `commit` succeeds, the folder is left as it was.

    Use it under `signals.uninterrupted`, so that no KeyboardInterrupt lands in its own cleaning up.
    """

    order: Order
    previous: Manifest | None
    _draft: str | None = None  # the new manifest, once it is ready to be renamed

    def __init__(
        self,
        path: PathLike,
        lineage: Lineage,
        *,
        incremental: bool = False,
        state: bool = True,
        overwrite: bool = False,
    ) -> None:
        self._folder, self._lineage = Path(path).absolute(), lineage
        self._incremental, self._state, self._overwrite = incremental, bool(state), overwrite

    def __enter__(self) -> Self:
        _make(self._folder)
        self._lock = _FolderLock(self._folder)
        try:
            self._lock.acquire()
            self.previous = previous = self._claim()
            is_delta = self._incremental and previous is not None and self._extends(previous)
            self.order = Order(
                self._folder, _token(), self._state, previous.id if previous else None, is_delta
            )
            if previous is None:  # marks the files of a first save as unfinished, not orphaned
                (self._folder / f"{self.order.prefix}{_DRAFT}").touch()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._tidy()  # not in line: its closure would be allocated before the `try`
        finally:
            self._lock.release()

    def _tidy(self) -> None:
        with suppress(OSError):  # whatever stays, the next save removes
            if not self.is_committed:
                _remove(self._folder, lambda name: name.startswith(self.order.prefix))

    @property
    def is_committed(self) -> bool:
        # Only the folder can say whether a rename that raised took place.
        return self._draft is not None and not os.path.exists(self._draft)

    def _claim(self) -> Manifest | None:
        """The checkpoint that is there, if it may be replaced and can be read."""
        previous = None
        if os.path.lexists(self._folder / MANIFEST):
            try:
                previous = read_manifest(self._folder)
            except ForeignFileError:
                raise
            except CheckpointError as error:
                if self._overwrite:
                    return None
                raise CheckpointError(f"{error} Or replace it, with overwrite=True.") from None
            if not (self._overwrite or self._lineage.owns(previous)):
                raise CheckpointExistsError(
                    f"{self._folder} holds a checkpoint that this table neither wrote nor came "
                    "from. Resume from it with sparsetable.load, or replace it with overwrite=True."
                )
        elif not self._overwrite and self._has_orphans():
            raise CheckpointExistsError(
                f"{self._folder} holds a checkpoint's rows, but its {MANIFEST} is missing. "
                "Restore that from a copy, or replace the checkpoint with overwrite=True."
            )
        _sweep(self._folder, previous)  # what a killed save left may be filling the disk
        return previous

    def _has_orphans(self) -> bool:
        """Whether there are files that another table committed."""
        names = set(filter(OUR_NAME.fullmatch, os.listdir(self._folder)))
        ids = {name.split("-")[1] for name in names}
        finished = {id for id in ids if f"st-{id}-{_DRAFT}" not in names}
        return bool(finished) and not finished & {self._lineage.last_saved, *self._lineage.origins}

    def _extends(self, previous: Manifest) -> bool:
        base, *deltas = previous.saves
        outgrown = len(deltas) >= MAX_DELTAS or sum(delta.size for delta in deltas) >= base.size
        return previous.state == self._state and not outgrown and _has_files(previous)

    def commit(
        self, order: Order, settings: dict[str, Any], metadata: Any, parts: list[Part]
    ) -> Manifest:
        """Make the parts that were written to `order` the folder's newest state."""
        if not order.state and "optimizer" in settings:
            settings = {**settings, "optimizer": None}
        earlier = self.previous.saves if self.previous and order.is_delta else []
        saves = [*earlier, Save(order.id, parts)]
        manifest = Manifest(
            self._folder, self._lineage.writer, order.state, settings, metadata, saves
        )
        self.publish(manifest)
        self._lineage.last_saved = order.id
        return manifest

    def publish(self, manifest: Manifest) -> None:
        draft = self._folder / f"{self.order.prefix}{_DRAFT}"
        with FileIO(draft, "w") as file:
            write_all(file.fileno(), encode(manifest))
            os.fsync(file.fileno())
        _sync(self._folder)
        self._draft = str(draft)
        os.replace(draft, manifest.path)
        _sweep(self._folder, manifest)


def _has_files(manifest: Manifest) -> bool:
    try:
        return all((manifest.folder / f.name).stat().st_size == f.size for f in manifest.files())
    except FileNotFoundError:
        return False


def _make(folder: Path) -> None:
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        _sync(path.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sweep(folder: Path, manifest: Manifest | None) -> None:
    """Make sure that `manifest` is on disk, and remove the files of ours that it does not list."""
    _sync(folder)
    needed = {file.name for file in manifest.files()} if manifest else set()
    _remove(folder, lambda name: name not in needed)


def _remove(folder: Path, chosen: Callable[[str], bool]) -> None:
    for name in sorted(os.listdir(folder)):  # a draft goes after the files that it marks
        if chosen(name) and OUR_NAME.fullmatch(name):
            with suppress(OSError):  # the next save tries again
                os.unlink(folder / name)


def _is_locked(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class _FolderLock:
    """Makes savers take turns. The lock is on a file, as network file systems need."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / LOCK
        self._holder = os.getpid(), threading.get_ident(), folder.resolve()
        self._file: FileIO | None = None
        self._is_ours = False
        if self._holder in _held:  # in a signal handler, which would wait for ever
            raise CheckpointError(f"this thread is in the middle of a save to {folder}")

    def acquire(self) -> None:
        _held.add(self._holder)
        while not self._is_ours:
            self._close()
            self._file = FileIO(self._path, "a")
            while not _is_locked(self._file):
                with interruptible():
                    time.sleep(0.01)  # some libraries keep signals from ending a wait in flock
            with suppress(FileNotFoundError):  # the saver before removed it
                self._is_ours = os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._path))

    def release(self) -> None:
        """Also after an `acquire` that raised."""
        _held.discard(self._holder)
        try:
            if self._is_ours:
                self._path.unlink(missing_ok=True)
        finally:
            self._close()

    def _close(self) -> None:
        if self._file is not None and not self._file.closed:
            try:
                fcntl.flock(self._file, fcntl.LOCK_UN)  # a forked child keeps the file open
            finally:
                self._file.close()
