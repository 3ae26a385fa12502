"""Single files, such as Parquet's, here or at a URL."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sparsetable._checkpoint.folder import PathLike
from sparsetable._checkpoint.remote import RemoteFolder
from sparsetable._paths import Url, as_url, local_path


def shown(path: PathLike) -> str:
    return str(Url(url)) if (url := as_url(path)) else os.fspath(path)


def exists(path: PathLike) -> bool:
    if url := as_url(path):
        folder, name = RemoteFolder.at(url).split()
        return folder.has(name)
    return local_path(path).exists()


def reading(path: PathLike) -> BinaryIO:
    if url := as_url(path):
        folder, name = RemoteFolder.at(url).split()
        return folder.stream(name, "rb")
    return open(local_path(path), "rb")


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of the one at `path` only once it is whole."""
    url, draft = as_url(path), f".{secrets.token_hex(8)}.tmp"
    with _replacing_remote(url, draft) if url else _replacing(local_path(path), draft) as file:
        yield file


@contextmanager
def _replacing_remote(url: str, draft: str) -> Iterator[BinaryIO]:
    folder, name = RemoteFolder.at(url).split()
    try:
        with folder.stream(draft, "wb") as file:
            yield file
        folder.rename(draft, name)
    except BaseException:
        with suppress(OSError):
            folder.remove(draft)
        raise


@contextmanager
def _replacing(path: Path, draft_name: str) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():  # a pipe or a device
        with open(path, "wb") as file:
            yield file
        return
    if not (path := path.resolve()).parent.is_dir():  # or the error would name the draft
        raise FileNotFoundError(f"{path} cannot be written, since there is no folder {path.parent}")
    draft = path.with_name(draft_name)
    try:
        with open(draft, "xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
