"""One column as a .npy file, written and read in chunks under a checksum."""

import math
import mmap
import os
import struct
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from sparsetable._checkpoint.manifest import File, damaged
from sparsetable._checkpoint.progress import Advance
from sparsetable._store.base import Column

# Written whole and aligned, a block can be one huge page of the kernel's cache, and of a mapping.
_BLOCK = 2 << 20


def row_bytes(column: Column) -> int:
    return math.prod(column.shape) * column.dtype.itemsize


def _header(column: Column, rows: int) -> bytes:
    """Spelled out, since a file is checked against these bytes whatever NumPy is installed."""
    descr = "<u2" if column.dtype.name == "bfloat16" else column.dtype.str
    text = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {(rows, *column.shape)}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


class Writer(AbstractContextManager["Writer"]):
    def __init__(self, path: Path, column: Column, rows: int) -> None:
        self._name, self._rows, self._size = path.name, rows, 0
        self._hash, self._pending = xxhash.xxh3_64(), bytearray(_header(column, rows))
        self._file = FileIO(path, "x")

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def write(self, rows: NDArray[Any]) -> None:
        data = _bytes_of(np.ascontiguousarray(rows))
        while len(self._pending) + len(data) >= _BLOCK:
            room = _BLOCK - len(self._pending)
            if self._pending:
                self._pending += data[:room]
            self._put(memoryview(self._pending) if self._pending else data[:room])
            self._pending, data = bytearray(), data[room:]
        self._pending += data

    def _put(self, block: memoryview) -> None:
        self._hash.update(block)
        write_all(self._file.fileno(), block)
        if hasattr(os, "posix_fadvise") and len(block) == _BLOCK:
            # This starts the disk now, so that little is left for fsync to wait for.
            os.posix_fadvise(self._file.fileno(), self._size, _BLOCK, os.POSIX_FADV_DONTNEED)
        self._size += len(block)

    def finish(self) -> File:
        self._put(memoryview(self._pending))
        os.fsync(self._file.fileno())
        return File(self._name, self._rows, self._size, self._hash.hexdigest())


class Reader(AbstractContextManager["Reader"]):
    """An open file, whose size and header are those of `column`."""

    def __init__(self, folder: Path, entry: File, column: Column) -> None:
        self._path, self._entry, self._column = folder / entry.name, entry, column
        self._header = header = _header(column, entry.rows)
        self._hash, self._at, self._left = xxhash.xxh3_64(header), len(header), entry.rows
        try:
            self._file = FileIO(self._path)
        except (FileNotFoundError, IsADirectoryError):
            raise damaged(self._path, None) from None
        if fault := self._fault():
            self._file.close()
            raise damaged(self._path, fault)

    def _fault(self) -> str | None:
        size, rows = os.fstat(self._file.fileno()).st_size, self._entry.rows
        if size != (expected := len(self._header) + rows * row_bytes(self._column)):
            return f"it has {size:,} bytes, not {expected:,}"
        if self._file.read(len(self._header)) != self._header:
            return f"its header is not that of {rows:,} rows of {self._column.dtype}"
        return None

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def read(self, rows: int, advance: Advance) -> NDArray[Any]:
        """Up to `rows` more rows. Reading the last ones checks the checksum."""
        out = np.empty((min(rows, self._left), *self._column.shape), self._column.dtype)
        self.read_into(out, advance)
        return out

    def read_into(self, out: NDArray[Any], advance: Advance, threads: int = 1) -> None:
        data, start = _bytes_of(out), self._at

        def fetch(at: int, earlier: Future[None] | None = None) -> None:
            block, done = data[at : at + _BLOCK], 0
            while done < len(block):
                count = os.preadv(self._file.fileno(), [block[done:]], start + at + done)
                if not count:
                    raise damaged(self._path, "it was cut while it was being read")
                done += count
            if earlier:
                earlier.result()
            self._hash.update(block)  # in order, and by the thread that has it in its cache
            advance(len(block))

        starts = range(0, len(data), _BLOCK)
        if threads == 1 or len(starts) <= 2:
            for at in starts:
                fetch(at)
        else:
            pool, fetches = ThreadPoolExecutor(threads), list[Future[None]]()
            try:
                for at in starts:
                    fetches.append(pool.submit(fetch, at, *fetches[-1:]))
                wait(fetches, return_when=FIRST_EXCEPTION)
                for each in fetches:
                    each.result()
            finally:
                pool.shutdown(cancel_futures=True)
        self._at, self._left = start + len(data), self._left - len(out)
        if not self._left and self._hash.hexdigest() != self._entry.xxh3:
            raise damaged(self._path, "its checksum does not match")

    def check(self, advance: Advance) -> None:
        """Read all the rows, for their checksum alone."""
        rows = min(self._left, 1 + _BLOCK // row_bytes(self._column))
        buffer = np.empty((rows, *self._column.shape), self._column.dtype)
        while self._left:
            self.read_into(buffer[: self._left], advance)

    def map(self) -> NDArray[Any]:
        """All the rows, read-only and unchecked. They outlive this reader, and the file's name."""
        memory = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # only some kernels have huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        rows = np.frombuffer(memory, self._column.dtype, offset=len(self._header))
        return rows.reshape(self._entry.rows, *self._column.shape)
