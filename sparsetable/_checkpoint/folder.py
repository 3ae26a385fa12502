"""A folder and its files. Each call to a local file system is here, and `remote` has URLs."""

import errno
import fcntl
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Protocol, Self, TypeAlias

from sparsetable._checkpoint.remote import NoLock, RemoteFile, RemoteFolder
from sparsetable._paths import Url, as_url, local_path
from sparsetable._store.cpu.buffer import map_file

PathLike: TypeAlias = str | os.PathLike[str]

# What Lustre, FUSE and some network mounts answer to a lock, or to the sync of a folder.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}


class File(AbstractContextManager["File"]):
    """An open file. It outlives its name."""

    read_size = 2 << 20  # what a thread can checksum while that is in its cache
    read_threads = None  # as many as the caller has

    def __init__(self, path: PathLike, mode: str) -> None:
        self._file = FileIO(path, mode)

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read_into(self, data: memoryview, at: int) -> bool:
        """False if the file ends first."""
        while data:
            if not (count := os.preadv(self._file.fileno(), [data], at)):
                return False
            data, at = data[count:], at + count
        return True

    def map(self) -> memoryview:
        return map_file(self._file.fileno(), self.size)

    def write(self, data: bytes | memoryview) -> None:
        while data:
            data = data[os.write(self._file.fileno(), data) :]

    def start_sync(self, at: int, size: int) -> None:
        """Start the disk on these bytes now, so that little is left for `sync` to wait for."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), at, size, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        os.fsync(self._file.fileno())


class LockFile:
    """Makes processes take turns. The lock is on a file, as network file systems need."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: FileIO | None = None

    def try_acquire(self) -> bool:
        """True also where the file system has no locks."""
        file = FileIO(self._path, "a")
        try:
            with suppress(FileNotFoundError):  # the saver before has removed it
                if _lock(file) and os.path.samestat(os.fstat(file.fileno()), os.stat(self._path)):
                    self._file = file
        finally:
            if self._file is None:
                _unlock(file)
        return self._file is not None

    def release(self) -> None:
        if self._file is not None:
            try:
                self._path.unlink(missing_ok=True)
            finally:
                _unlock(self._file)


def _lock(file: FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    return True


def _unlock(file: FileIO) -> None:
    with file, suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)  # a forked child keeps the file open


class Folder(Protocol):
    """A folder here or at a URL. It can be hashed and pickled."""

    @property
    def path(self) -> Path | Url: ...
    @property
    def has_locks(self) -> bool: ...
    def resolved(self) -> Self: ...
    def exists(self) -> bool: ...
    def names(self) -> list[str]: ...
    def has(self, name: str) -> bool: ...
    def sizes(self, names: Iterable[str]) -> list[int | None]: ...
    def read(self, name: str) -> bytes: ...
    def open(self, name: str, mode: str = "r") -> File | RemoteFile: ...
    def lock(self, name: str) -> LockFile | NoLock: ...
    def make(self) -> None: ...
    def rename(self, name: str, to: str) -> None: ...
    def remove(self, name: str) -> None: ...
    def sync(self) -> None: ...

    @classmethod
    def at(cls, path: PathLike) -> "Folder":
        url = as_url(path)
        return RemoteFolder.at(url) if url else LocalFolder.at(path)


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    has_locks = True

    @classmethod
    def at(cls, path: PathLike) -> Self:
        return cls(local_path(path))

    def __str__(self) -> str:
        return str(self.path)

    def resolved(self) -> Self:
        """The folder that a symbolic link leads to now."""
        return type(self)(self.path.resolve())

    def exists(self) -> bool:
        return self.path.is_dir()

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def sizes(self, names: Iterable[str]) -> list[int | None]:
        return list(map(self._size_of, names))

    def _size_of(self, name: str) -> int | None:
        try:
            return (self.path / name).stat().st_size
        except FileNotFoundError:
            return None

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def open(self, name: str, mode: str = "r") -> File:
        return File(f"{self.path}/{name}", mode)  # a Path takes longer to join than to open

    def lock(self, name: str) -> LockFile:
        return LockFile(self.path / name)

    def make(self) -> None:
        new = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for path in new:
            LocalFolder(path.parent).sync()

    def rename(self, name: str, to: str) -> None:
        os.replace(self.path / name, self.path / to)

    def remove(self, name: str) -> None:
        os.unlink(self.path / name)

    def sync(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)


def write_whole(folder: Folder, name: str, data: bytes) -> None:
    with folder.open(name, "w") as file:
        file.write(data)
        file.sync()
    folder.sync()
