"""One column as a .npy file, written and read in chunks under a checksum."""

import struct
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from sparsetable._arrays import BFLOAT16, bytes_of
from sparsetable._checkpoint.folder import Folder, LocalFolder
from sparsetable._checkpoint.manifest import Entry, damaged
from sparsetable._checkpoint.overlap import Behind, pipeline
from sparsetable._checkpoint.progress import Advance
from sparsetable._paths import Url
from sparsetable._store.base import Column, row_bytes
from sparsetable._store.cpu.runtime import get_num_threads
from sparsetable._store.signals import handle_signals

# Written whole and aligned, a block can be one huge page of the kernel's cache, and of a mapping.
_BLOCK = 2 << 20
_WAITING = 1  # blocks of a file that wait for its thread; more gain nothing


def _header(column: Column, rows: int) -> bytes:
    """Spelled out, since a file is checked against these bytes whatever NumPy is installed."""
    descr = "<u2" if column.dtype == BFLOAT16 else column.dtype.str
    text = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {(rows, *column.shape)}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


class Writer(AbstractContextManager["Writer"]):
    """It copies the rows into blocks, which a thread writes while the caller gets the next rows."""

    def __init__(self, folder: Folder, name: str, column: Column, rows: int) -> None:
        self._name, self._rows, self._size, self._hash = name, rows, 0, xxhash.xxh3_64()
        # A URL's client may have one connection, over which the caller is reading.
        is_threaded = isinstance(folder, LocalFolder) and get_num_threads() > 1
        is_long = rows * row_bytes(column) > 2 * _BLOCK
        self._block, self._spare = np.empty(_BLOCK, np.uint8), list[NDArray[Any]]()
        self._append(memoryview(_header(column, rows)))
        self._file = folder.open(name, "x")
        self._behind = Behind(_WAITING if is_threaded and is_long else 0)

    def __exit__(self, *error: object) -> None:
        try:
            self._behind.join()
        finally:
            self._file.__exit__(*error)

    def write(self, rows: NDArray[Any]) -> None:
        self._append(bytes_of(np.ascontiguousarray(rows)))

    def _append(self, data: memoryview) -> None:
        while data:
            at = self._size % _BLOCK
            count = min(len(data), _BLOCK - at)
            self._block[at : at + count] = data[:count]
            self._size, data = self._size + count, data[count:]
            if at + count == _BLOCK:
                self._put(_BLOCK)

    def _put(self, count: int) -> None:
        self._hash.update(self._block[:count].data)
        self._behind.submit(partial(self._store, self._block, count, self._size - count))
        self._block = self._spare.pop() if self._spare else np.empty(_BLOCK, np.uint8)
        handle_signals()

    def _store(self, block: NDArray[Any], count: int, at: int) -> None:
        self._file.write(block[:count].data)
        if count == _BLOCK:
            self._file.start_sync(at, _BLOCK)
        self._spare.append(block)

    def flush(self) -> None:
        """Write the rest, after the last rows, and free the blocks."""
        if self._block.size:
            self._put(self._size % _BLOCK)
            self._behind.join()
            self._behind.check()
            self._block, self._spare = np.empty(0, np.uint8), []

    def finish(self) -> Entry:
        self.flush()
        self._file.sync()
        return Entry(self._name, self._rows, self._size, self._hash.hexdigest())


class Reader(AbstractContextManager["Reader"]):
    """An open file, whose size and header are those of `column`."""

    def __init__(self, folder: Folder, entry: Entry, column: Column) -> None:
        self._folder, self._entry, self._column = folder, entry, column
        self._header = header = _header(column, entry.rows)
        self._hash, self._at, self._left = xxhash.xxh3_64(header), len(header), entry.rows
        try:
            self._file = folder.open(entry.name)
        except (FileNotFoundError, IsADirectoryError):
            raise damaged(self._path, None) from None
        if fault := self._fault():
            self._file.close()
            raise damaged(self._path, fault)

    @property
    def _path(self) -> Path | Url:
        return self._folder.path / self._entry.name

    def _fault(self) -> str | None:
        size, rows, header = self._file.size, self._entry.rows, bytearray(len(self._header))
        if size != (expected := len(header) + rows * row_bytes(self._column)):
            return f"it has {size:,} bytes, not {expected:,}"
        if not self._file.read_into(memoryview(header), 0) or header != self._header:
            return f"its header is not that of {rows:,} rows of {self._column.dtype}"
        return None

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def _require_checksum(self, checksum: str) -> None:
        if checksum != self._entry.xxh3:
            raise damaged(self._path, "its checksum does not match")

    def read(self, rows: int, advance: Advance) -> NDArray[Any]:
        """Up to `rows` more rows. Reading the last ones checks the checksum."""
        out = np.empty((min(rows, self._left), *self._column.shape), self._column.dtype)
        self.read_into(out, advance)
        return out

    def read_into(self, out: NDArray[Any], advance: Advance, threads: int = 1) -> None:
        data, start, size = bytes_of(out), self._at, self._file.read_size
        blocks = [data[at : at + size] for at in range(0, len(data), size)]
        threads = self._file.read_threads or threads

        def fetch(number: int) -> None:
            if not self._file.read_into(blocks[number], start + number * size):
                raise damaged(self._path, "it was cut or removed while it was being read")

        def digest(number: int) -> None:
            self._hash.update(blocks[number])  # by the thread that has it in its cache
            advance(len(blocks[number]))

        pipeline(len(blocks), fetch, digest, min(threads, len(blocks) // 2))
        self._at, self._left = start + len(data), self._left - len(out)
        if not self._left:
            self._require_checksum(self._hash.hexdigest())

    def check(self, advance: Advance) -> None:
        """Read all the rows, for their checksum alone."""
        size = self._file.read_size * (self._file.read_threads or 1)
        rows = min(self._left, 1 + size // row_bytes(self._column))
        buffer = np.empty((rows, *self._column.shape), self._column.dtype)
        while self._left:
            self.read_into(buffer[: self._left], advance)

    def map(self) -> tuple[NDArray[Any], Callable[[], None]]:
        """All the rows, read-only, and what checks them. Both outlive the file's name."""
        try:
            memory = self._file.map()
        except FileNotFoundError:  # at a URL, a later save has removed it
            raise damaged(self._path, None) from None
        rows = np.frombuffer(memory, self._column.dtype, offset=len(self._header))
        shape = self._entry.rows, *self._column.shape
        return rows.reshape(shape), lambda: self._require_checksum(xxhash.xxh3_64_hexdigest(memory))
