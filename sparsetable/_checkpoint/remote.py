"""A folder at a URL. Every call to fsspec is here, and nothing imports it until a URL is used."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from tempfile import TemporaryFile
from typing import Any, BinaryIO, Self, cast

from sparsetable._checkpoint.progress import progress
from sparsetable._checks import optional_module
from sparsetable._paths import Url
from sparsetable._store.cpu.buffer import map_file

_HEAD = 1 << 16  # bytes that come with a file's header, so that a small one takes one request


@contextmanager
def _naming(url: Url) -> Iterator[None]:
    """Each client has errors of its own, as for no credentials, and few of them name the file."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        kinds = FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError
        kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
        raise kind(f"{url}: {type(error).__name__}: {error}") from error


class RemoteFile(AbstractContextManager["RemoteFile"]):
    """It appears when it is synced or closed. Unlike a local one, it goes with its name."""

    read_size = 8 << 20  # each read is a request, which takes tens of milliseconds to begin

    def __init__(self, system: Any, path: str, url: Url, mode: str) -> None:
        self._system, self._path, self._url, self._head = system, path, url, b""
        self.read_threads = 8 if system.async_impl else 1  # the others have one connection
        with _naming(url):
            self._upload = None if mode == "r" else system.open(path, "wb")
            self.size: int = system.size(path) if mode == "r" else 0

    def __exit__(self, kind: object, *error: object) -> None:
        try:
            self.close()
        except OSError:
            if kind is None:  # or else the first error is the one to tell
                raise

    def close(self) -> None:
        upload, self._upload, self._head = self._upload, None, b""
        if upload is not None:
            with _naming(self._url):
                upload.close()

    def _fetch(self, start: int, stop: int) -> bytes | memoryview:
        if stop > len(self._head):
            with _naming(self._url):
                end = min(max(stop, _HEAD), self.size)
                data: bytes = self._system.cat_file(self._path, start=start, end=end)
            is_whole = len(data) == self.size  # also from a web server that ignores ranges
            if not is_whole and (start or end > _HEAD):
                return memoryview(data)[: stop - start]
            self._head = data
        return memoryview(self._head)[start:stop]

    def read_into(self, data: memoryview, at: int) -> bool:
        """False if the file ends first, or has been removed."""
        with suppress(FileNotFoundError):
            if at + len(data) <= self.size:
                fetched = self._fetch(at, at + len(data))
                data[: len(fetched)] = fetched
                return len(fetched) == len(data)
        return False

    def map(self) -> memoryview:
        """A copy in a temporary file, whose space is freed with the mapping."""
        with TemporaryFile() as copy, progress(f"fetching {self._url.name}", self.size) as advance:
            for at in range(0, self.size, step := 4 * self.read_size):
                advance(copy.write(self._fetch(at, min(at + step, self.size))))
            copy.truncate(self.size)
            return map_file(copy.fileno(), self.size)

    def write(self, data: bytes | memoryview) -> None:
        assert self._upload is not None
        with _naming(self._url):
            self._upload.write(data)

    def start_sync(self, at: int, size: int) -> None:
        pass

    def sync(self) -> None:
        """Nothing can be written after this."""
        self.close()


class NoLock:
    def try_acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


@dataclass(frozen=True)
class RemoteFolder:
    """It takes its client's options along when it is pickled, as for a shard."""

    path: Url
    _root: str = field(compare=False)
    # fsspec keeps a client for each process, and one cannot be used after a fork.
    _connect: Callable[[], Any] = field(compare=False, repr=False)

    has_locks = False

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        text = os.fspath(path)
        url = Url(re.sub(r"(?<=[^:/])/+$", "", text))
        fsspec = optional_module("fsspec", f"the URL {url}")
        for protocol in re.findall(r"(?:^|::)([\w+.-]+)(?=::|://)", text):
            try:
                fsspec.get_filesystem_class(protocol)
            except ImportError as error:
                raise ImportError(f"{url} needs a package for {protocol}://. {error}") from error
            except ValueError:
                raise ValueError(
                    f"fsspec knows no {protocol}://, so {url} cannot be opened. Install the "
                    "package that provides it, or start a local path with ./"
                ) from None
        with _naming(url):
            system, root = fsspec.core.url_to_fs(url.text)
        kind: Callable[..., Any] = type(system)
        connect = partial(kind, *system.storage_args, **system.storage_options)
        return cls(url, root.rstrip("/"), connect)

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def _system(self, name: str = "") -> Iterator[tuple[Any, str]]:
        """The file system as it is now, past any cache, and the name's path there."""
        from fsspec.implementations.cached import CachingFileSystem

        with _naming(self.path / name if name else self.path):
            system, path = self._connect(), f"{self._root}/{name}" if name else self._root
            while isinstance(system, CachingFileSystem):
                system = system.fs
            system.invalidate_cache(path)
            yield system, path

    def split(self) -> tuple[Self, str]:
        """For a URL that is a file's: its folder, and its name."""
        root, _, name = self._root.rpartition("/")
        return replace(self, path=self.path.parent, _root=root), name

    def resolved(self) -> Self:
        return self

    def exists(self) -> bool:
        with self._system() as (system, path):
            with suppress(FileNotFoundError):  # `isdir` takes a refusal for a no
                return bool(system.info(path)["type"] == "directory")
            return False

    def _listing(self) -> dict[str, int]:
        with suppress(FileNotFoundError), self._system() as (system, path):
            entries = system.ls(path, detail=True)
            return {e["name"].rstrip("/").rpartition("/")[2]: e["size"] for e in entries}
        return {}

    def names(self) -> list[str]:
        return sorted(self._listing())

    def has(self, name: str) -> bool:
        with suppress(FileNotFoundError), self._system(name) as (system, path):
            return bool(system.info(path))
        return False

    def sizes(self, names: Iterable[str]) -> list[int | None]:
        return list(map(self._listing().get, names))

    def read(self, name: str) -> bytes:
        with self._system(name) as (system, path):
            return bytes(system.cat_file(path))

    def open(self, name: str, mode: str = "r") -> RemoteFile:
        with self._system(name) as (system, path):
            if mode == "r" and name.endswith(".npy"):  # these never change, so a cache is safe
                system = self._connect()
        return RemoteFile(system, path, self.path / name, mode)

    def stream(self, name: str, mode: str) -> BinaryIO:
        """fsspec's own file object, for a library to read or write."""
        with self._system(name) as (system, path):
            return cast(BinaryIO, system.open(path, mode))

    def lock(self, name: str) -> NoLock:
        return NoLock()

    def make(self) -> None:
        with self._system() as (system, path):
            if "s3" not in system.protocol:  # it has no folders, and would make a mistyped bucket
                system.makedirs(path, exist_ok=True)

    def rename(self, name: str, to: str) -> None:
        """`to` changes at once. An object store copies, so `name` may outlast a failure."""
        from fsspec import AbstractFileSystem

        with self._system(name) as (system, path):
            target = f"{self._root}/{to}"
            try:
                if type(system).mv is not AbstractFileSystem.mv:  # which takes [ for a pattern
                    system.mv(path, target)
                    return
                system.cp_file(path, target)
            except NotImplementedError:
                with system.open(path, "rb") as source, system.open(target, "wb") as copy:
                    while data := source.read(RemoteFile.read_size):
                        copy.write(data)
        with suppress(FileNotFoundError):
            self.remove(name)

    def remove(self, name: str) -> None:
        with self._system(name) as (system, path):
            system.rm_file(path)

    def sync(self) -> None:
        pass
