"""A save as one transaction on a folder: lock it, let the parts write, commit, and tidy up."""

import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from sparsetable._checkpoint import lockless
from sparsetable._checkpoint.folder import Folder, write_whole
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
from sparsetable._store.signals import handle_signals, uninterrupted

LOCK = ".sparsetable.lock"
MAX_DELTAS = 256  # every save rewrites the list of them
_DRAFT = "manifest.tmp"
_RETRIES = 3  # of a save that another process overtook

_savers: dict[tuple[int, Folder], "Saving"] = {}  # by process and folder


class CheckpointExistsError(CheckpointError, FileExistsError):
    """A save would replace another table's checkpoint."""


def _token() -> str:
    return secrets.token_hex(8)


@dataclass
class Lineage:
    """The checkpoints that a table wrote or was loaded from, which it may therefore replace."""

    origins: set[str] = field(default_factory=set)  # the ids of those that it came from
    saved: dict[Folder, str] = field(default_factory=dict)  # the id of its last in each folder
    shared_name: str | None = None  # if several processes save one table
    _names: dict[int, str] = field(default_factory=dict)

    @property
    def writer(self) -> str:
        """One for each process, since a forked child's table is another table."""
        return self.shared_name or self._names.setdefault(os.getpid(), _token())

    @property
    def ids(self) -> set[str]:
        """Those of the checkpoints that it, or a copy of it, may replace."""
        return {*self.origins, *self.saved.values()}


@dataclass(frozen=True)
class Order:
    """The instructions that each part of a save is given: where to write, and what."""

    folder: Folder
    id: str
    state: bool
    replaces: str | None  # the id that the folder has now
    since: str | None  # the same, if a delta would do
    dtype: Any = None  # what the rows are converted to

    @property
    def prefix(self) -> str:
        return f"st-{self.id}-"


class Saving:
    """Holds a folder's lock. Unless `commit` succeeds, the folder is left as it was.

    Use it under `signals.uninterrupted`, so that no KeyboardInterrupt lands in its own cleaning up.
    A signal handler that saves to the folder meanwhile takes it over, and sets `is_superseded`.
    At a URL there is no lock, and a commit raises OvertakenError if another came first.
    """

    order: Order
    previous: Manifest | None

    def __init__(
        self,
        folder: Folder,
        lineage: Lineage,
        *,
        incremental: bool = False,
        state: bool = True,
        overwrite: bool = False,
        dtype: Any = None,
    ) -> None:
        self._dtype = dtype
        self._folder, self._lineage, self._lock = folder, lineage, folder.lock(LOCK)
        self._incremental, self._state, self._overwrite = incremental, bool(state), overwrite
        self.thread = threading.get_ident()
        self.is_committed = self.is_superseded = False

    def __enter__(self) -> Self:
        self._folder.make()
        self._key = os.getpid(), self._folder.resolved()
        try:
            self._acquire()
            if not self._folder.has_locks:
                self._started_from = lockless.manifest_bytes(self._folder)
            self.previous = previous = self._claim()
            replaces = previous.id if previous else None
            extends = self._incremental and previous is not None and self.extends(previous)
            since = replaces if extends else None
            self.order = Order(self._folder, _token(), self._state, replaces, since, self._dtype)
            if previous is None:  # marks the files of a first save as unfinished, not orphaned
                self._folder.open(f"{self.order.prefix}{_DRAFT}", "w").close()
        except BaseException:
            self._release()
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            with suppress(OSError):  # whatever stays, the next save removes
                if not self.is_committed:
                    _remove(self._folder, lambda name: name.startswith(self.order.prefix))
        finally:
            self._release()

    def _acquire(self) -> None:
        while True:
            holder = _savers.setdefault(self._key, self)
            if holder is not self and holder.thread == self.thread:  # this is a signal handler
                holder.is_superseded = True
                return
            if holder is self:
                if self._lock.try_acquire():
                    return
                del _savers[self._key]
            time.sleep(0.01)  # some libraries keep signals from ending a wait in flock
            handle_signals()

    def _release(self) -> None:
        if _savers.get(self._key) is self:
            try:
                self._lock.release()
            finally:
                del _savers[self._key]

    def _claim(self) -> Manifest | None:
        """The checkpoint that is there, if it may be replaced and can be read."""
        previous, lineage = None, self._lineage
        if self._folder.has(MANIFEST):
            try:
                previous = read_manifest(self._folder)
            except ForeignFileError:
                raise
            except CheckpointError as error:
                if self._overwrite:
                    return None
                raise CheckpointError(f"{error} Or replace it, with overwrite=True.") from None
            if not (
                self._overwrite or previous.writer == lineage.writer or previous.id in lineage.ids
            ):
                raise CheckpointExistsError(
                    f"{self._folder} holds a checkpoint that this table neither wrote nor came "
                    "from. Resume from it with sparsetable.load, or replace it with overwrite=True."
                )
        elif not self._overwrite and self._has_orphans():
            raise CheckpointExistsError(
                f"{self._folder} holds a checkpoint's rows, but its {MANIFEST} is missing. "
                "Restore that from a copy, or replace the checkpoint with overwrite=True."
            )
        if self._folder.has_locks:  # or else other files may be those of a save that is under way
            _sweep(self._folder, previous)  # what a killed save left may be filling the disk
        return previous

    def _has_orphans(self) -> bool:
        """Whether there are files that another table committed."""
        names = set(filter(OUR_NAME.fullmatch, self._folder.names()))
        ids = {name.split("-")[1] for name in names}
        finished = {id for id in ids if f"st-{id}-{_DRAFT}" not in names}
        return bool(finished) and not finished & self._lineage.ids

    def extends(self, previous: Manifest) -> bool:
        """Whether a delta can follow a table's saves, and is better than a new full save."""
        base, *deltas = previous.saves
        outgrown = len(deltas) >= MAX_DELTAS or sum(delta.size for delta in deltas) >= base.size
        return previous.state == self._state and not outgrown and previous.has_its_files()

    def commit(
        self, settings: dict[str, Any], metadata: Any, parts: list[Part], is_delta: bool
    ) -> None:
        """Make the parts that were written to `order` the folder's newest state."""
        self.publish(
            self.new_manifest(settings, metadata, parts, self.previous if is_delta else None)
        )

    def new_manifest(
        self, settings: dict[str, Any], metadata: Any, parts: list[Part], base: Manifest | None
    ) -> Manifest:
        """It lists `parts` as a full save, or as a delta after the saves of `base`."""
        if not self._state and "optimizer" in settings:
            settings = {**settings, "optimizer": None}
        saves = [*(base.saves if base else []), Save(self.order.id, parts)]
        return Manifest(self._folder, self._lineage.writer, self._state, settings, metadata, saves)

    def publish(self, manifest: Manifest) -> None:
        has_locks, old = self._folder.has_locks, None
        draft = f"{self.order.prefix}{_DRAFT if has_locks else lockless.BID}"
        if has_locks:
            write_whole(self._folder, draft, encode(manifest))
        else:
            old = lockless.place(self._folder, draft, encode(manifest), self._started_from)
        if not manifest.has_its_files():
            if not has_locks and lockless.manifest_bytes(self._folder) != self._started_from:
                raise lockless.OvertakenError(self._folder)
            raise CheckpointError(
                f"some files of this save are not in {self._folder}, so nothing was saved. Save to "
                "a file system that all the machines share, and if it has no locks, from one "
                "process at a time."
            )
        self.is_committed = True  # until the folder says otherwise, so that no needed file goes
        try:
            self._folder.rename(draft, MANIFEST)
        except BaseException as error:
            self.is_committed = self._was_renamed(draft)  # one that raised may have taken place
            if not (has_locks or self.is_committed) and isinstance(error, FileNotFoundError):
                raise lockless.OvertakenError(self._folder) from None
            raise
        _sweep(self._folder, manifest, old)

    def _was_renamed(self, draft: str) -> bool:
        if self._folder.has_locks:
            return not self._folder.has(draft)
        lockless.withdraw(self._folder, [draft])
        return self.order.id.encode() in lockless.manifest_bytes(self._folder)


def until_saved(try_to_save: Callable[[], bool]) -> None:
    """Start a save again while others come between, as if it had waited for its turn.

    A signal handler's own save to the folder sweeps away the files of this one, and so does that
    of another process at a URL. The next try raises if the folder has become another table's.
    """
    retries = _RETRIES
    with uninterrupted(except_waits=True):
        while True:
            try:
                if try_to_save():
                    return
            except lockless.OvertakenError:
                if (retries := retries - 1) < 0:
                    raise


def _sweep(folder: Folder, manifest: Manifest | None, among: list[str] | None = None) -> None:
    """Make sure that `manifest` is on disk, and remove the files of ours that it does not list."""
    folder.sync()
    needed = {file.name for file in manifest.files()} if manifest else set()
    _remove(folder, lambda name: name not in needed, among)


def _remove(folder: Folder, chosen: Callable[[str], bool], among: list[str] | None = None) -> None:
    for name in among or folder.names():  # a draft goes after the files that it marks
        if chosen(name) and OUR_NAME.fullmatch(name):
            with suppress(OSError):  # the next save tries again
                folder.remove(name)
