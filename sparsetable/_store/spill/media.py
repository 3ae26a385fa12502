"""Where a log keeps its bytes: in files that are read past the page cache, or in host memory."""

import errno
import fcntl
import os
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from sparsetable._store.base import Array
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.futures import side_by_side
from sparsetable._store.spill.reads import read_in_turn, read_together

Fill: TypeAlias = Callable[[Array], None]
Found: TypeAlias = tuple[slice, Array, Array]  # which records, some bytes, and each one's start

_PATTERN = "sparsetable-*.spill"
_SECTOR, _BLOCK = 512, 4096
_GAP = 8 << 10  # reading this much that is not wanted costs less than another read
_LONGEST_READ = 1 << 20
_BUFFER_BYTES = 16 << 20
_THREADS = 16
_FIRST_PROCESS = os.getpid()


class Blob(Protocol):
    """Bytes that are only ever appended to."""

    size: int

    def takes(self, nbytes: int) -> bool: ...
    def append(self, nbytes: int, fill: Fill) -> None: ...


class Medium(Protocol):
    def new_blob(self, room: int) -> Blob: ...

    def read(
        self, blobs: Sequence[Any], numbers: Array, offsets: Array, size: int
    ) -> Iterator[Found]:
        """`size` bytes at each of some places, which are sorted: a blob's number and an offset."""


class Block:
    def __init__(self, room: int) -> None:
        self.data, self.size = np.empty(room, np.uint8), 0

    def takes(self, nbytes: int) -> bool:
        return self.size + nbytes <= len(self.data)

    def append(self, nbytes: int, fill: Fill) -> None:
        fill(self.data[self.size : self.size + nbytes])
        self.size += nbytes


class HostMemory:
    def new_blob(self, room: int) -> Block:
        return Block(room)

    def read(
        self, blobs: Sequence[Block], numbers: Array, offsets: Array, size: int
    ) -> Iterator[Found]:
        bounds = np.searchsorted(numbers, np.arange(len(blobs) + 1))
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            own = slice(bounds[number], bounds[number + 1])
            yield own, blobs[number].data, offsets[own]


class File:
    """It is read by its descriptor alone, so it outlives its name and its folder.

    Its lock shows other processes that it is in use. A forked child reads it as it was at the fork,
    and appends to files of its own.
    """

    def __init__(self, folder: Path, room: int, is_direct: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / _PATTERN.replace("*", secrets.token_hex(8))
        self.size, self._room, self._owner, self._folder = 0, room, os.getpid(), folder
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        weakref.finalize(self, os.close, self.descriptor).atexit = False  # a later handler may save
        remove = weakref.finalize(self, _remove, path, self._owner)
        # Without the lock, nobody could tell later that its process has died.
        if not _try_lock(self.descriptor) or _is_worker():
            remove()
        self._is_direct = is_direct
        if is_direct:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)
        elif hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self._partial = np.empty(0, np.uint8)  # the last block, which the next append writes again

    def takes(self, nbytes: int) -> bool:
        return self.size + nbytes <= self._room and self._owner == os.getpid()

    def append(self, nbytes: int, fill: Fill) -> None:
        lead, end = len(self._partial), len(self._partial) + nbytes
        data = _aligned(-(-end // _BLOCK) * _BLOCK)
        data[:lead], data[end:] = self._partial, 0
        fill(data[lead:end])
        last, written = data[end - end % _BLOCK : end].copy(), 0
        with _explained("write to", self._folder):
            while written < len(data):
                written += os.pwrite(self.descriptor, data[written:], self.size - lead + written)
        self.size, self._partial = self.size + nbytes, last
        self.drop_from_cache()

    def drop_from_cache(self) -> None:
        if not self._is_direct and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


class Disk:
    """Files in a folder, which other tables and processes may share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with _explained("make a file in", folder):
            for path in folder.glob(_PATTERN):
                _remove_if_abandoned(path)
            self._direct_unit = _direct_unit(folder)

    def new_blob(self, room: int) -> File:
        with _explained("make a file in", self.folder):
            return File(self.folder, room, self._direct_unit is not None)

    def read(
        self, blobs: Sequence[File], numbers: Array, offsets: Array, size: int
    ) -> Iterator[Found]:
        unit = self._direct_unit or _SECTOR
        lows, highs = offsets // unit * unit, (offsets + size + unit - 1) // unit * unit
        is_first = np.ones(len(offsets) + 1, bool)  # of the records of one read
        is_first[1:-1] = (lows[1:] > highs[:-1] + _GAP) | (numbers[1:] != numbers[:-1])
        is_first[1:-1] |= np.diff(lows // _LONGEST_READ) != 0
        bounds = np.flatnonzero(is_first)
        reads = np.zeros((len(bounds) - 1, 5), np.int64)
        descriptors, starts, sizes, places, _ = reads.T
        descriptors[:] = np.array([blob.descriptor for blob in blobs])[numbers[bounds[:-1]]]
        starts[:] = lows[bounds[:-1]]
        sizes[:] = highs[bounds[1:] - 1] - starts
        ends, first = sizes.cumsum(), 0
        while first < len(reads):
            before = ends[first] - sizes[first]
            last = max(np.searchsorted(ends, before + _BUFFER_BYTES, "right"), first + 1)
            own, records = slice(first, last), slice(bounds[first], bounds[last])
            places[own] = ends[own] - sizes[own] - before
            buffer = _aligned(ends[last - 1] - before)
            if error := _read(reads[own], buffer, self._direct_unit is not None):
                with _explained("read from", self.folder):
                    raise OSError(error, os.strerror(error))
            shifts = np.repeat(places[own] - starts[own], np.diff(bounds[first : last + 1]))
            yield records, buffer, offsets[records] + shifts
            first = last
        for blob in blobs:
            blob.drop_from_cache()


def _read(reads: Array, buffer: Array, is_direct: bool) -> int:
    """Returns an errno, or 0."""
    # The kernel's queue would do reads through the page cache one by one.
    if len(reads) > 1 and not (is_direct and read_together(reads, buffer)):
        count = max(min(_THREADS, len(reads) // 8), 1)
        own, *others = (partial(read_in_turn, reads[at::count], buffer) for at in range(count))
        side_by_side(own, others)
    return read_in_turn(reads, buffer)


def _aligned(nbytes: int) -> Array:
    data = kernels.empty((nbytes + _BLOCK,), np.dtype(np.uint8))
    return data[-data.ctypes.data % _BLOCK :][:nbytes]


def _direct_unit(folder: Path) -> int | None:
    """The least that can be read past the page cache; None if the file system refuses that."""
    file, data = File(folder, 0, is_direct=False), _aligned(_BLOCK)
    data[:] = 0
    for unit in (_SECTOR, _BLOCK) if hasattr(os, "O_DIRECT") else ():
        try:
            fcntl.fcntl(file.descriptor, fcntl.F_SETFL, os.O_DIRECT)
            os.pwrite(file.descriptor, data, 0)
            os.preadv(file.descriptor, [data[-unit:]], _BLOCK - unit)
            return unit
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
    return None


def _is_worker() -> bool:
    """Such a process usually ends without running its exit handlers."""
    from multiprocessing import parent_process  # here, since it is slow to import

    return os.getpid() != _FIRST_PROCESS or parent_process() is not None


def _try_lock(descriptor: int) -> bool:
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            path.unlink()


def _remove_if_abandoned(path: Path) -> None:
    with suppress(OSError), path.open("r+b") as file:
        if _try_lock(file.fileno()):
            path.unlink()


@contextmanager
def _explained(action: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Free some space there" if error.errno == errno.ENOSPC else "Check that folder"
        raise OSError(
            error.errno,
            f"could not {action} the spill folder {folder}: {error.strerror}. No row was changed. "
            f"{remedy}, or give spill= another.",
        ) from None
