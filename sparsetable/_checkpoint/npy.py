"""One column as a .npy file, written and read in chunks under a checksum."""

import struct
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from sparsetable._arrays import bytes_of
from sparsetable._checkpoint.folder import Folder
from sparsetable._checkpoint.manifest import Entry, damaged
from sparsetable._checkpoint.progress import Advance
from sparsetable._store.base import Column, row_bytes
from sparsetable._store.signals import handle_signals

# Written whole and aligned, a block can be one huge page of the kernel's cache, and of a mapping.
_BLOCK = 2 << 20


def _header(column: Column, rows: int) -> bytes:
    """Spelled out, since a file is checked against these bytes whatever NumPy is installed."""
    descr = "<u2" if column.dtype.name == "bfloat16" else column.dtype.str
    text = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {(rows, *column.shape)}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


class Writer(AbstractContextManager["Writer"]):
    def __init__(self, folder: Folder, name: str, column: Column, rows: int) -> None:
        self._name, self._rows, self._size = name, rows, 0
        self._hash, self._pending = xxhash.xxh3_64(), bytearray(_header(column, rows))
        self._file = folder.open(name, "x")

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def write(self, rows: NDArray[Any]) -> None:
        data = bytes_of(np.ascontiguousarray(rows))
        while len(self._pending) + len(data) >= _BLOCK:
            room = _BLOCK - len(self._pending)
            if self._pending:
                self._pending += data[:room]
            self._put(memoryview(self._pending) if self._pending else data[:room])
            self._pending, data = bytearray(), data[room:]
        self._pending += data

    def _put(self, block: memoryview) -> None:
        self._hash.update(block)
        self._file.write(block)
        if len(block) == _BLOCK:
            self._file.start_sync(self._size, _BLOCK)
        self._size += len(block)
        handle_signals()

    def finish(self) -> Entry:
        self._put(memoryview(self._pending))
        self._file.sync()
        return Entry(self._name, self._rows, self._size, self._hash.hexdigest())


class Reader(AbstractContextManager["Reader"]):
    """An open file, whose size and header are those of `column`."""

    def __init__(self, folder: Folder, entry: Entry, column: Column) -> None:
        self._path, self._entry, self._column = folder.path / entry.name, entry, column
        self._header = header = _header(column, entry.rows)
        self._hash, self._at, self._left = xxhash.xxh3_64(header), len(header), entry.rows
        try:
            self._file = folder.open(entry.name)
        except (FileNotFoundError, IsADirectoryError):
            raise damaged(self._path, None) from None
        if fault := self._fault():
            self._file.close()
            raise damaged(self._path, fault)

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

        _pipeline(len(blocks), fetch, digest, min(threads, len(blocks) // 2))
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


def _pipeline(
    count: int, first: Callable[[int], None], second: Callable[[int], None], threads: int
) -> None:
    """first(i), then second(i), for each i. Threads do the first side by side, the second in turn.

    An executor would not do: it takes no work once the main thread has returned, or in `atexit`.
    """
    numbers, errors = iter(range(count)), list[BaseException]()
    done = [threading.Event() for _ in range(count)] if threads > 1 else []

    def work() -> None:
        try:
            for number in numbers:
                first(number)
                while done and number and not errors and not done[number - 1].wait(0.05):
                    pass
                if errors:
                    return
                second(number)
                if done:
                    done[number].set()
        except BaseException as error:
            errors.append(error)

    helpers = [threading.Thread(target=work) for _ in range(threads - 1)]
    try:
        with suppress(RuntimeError):  # the interpreter is ending, or has no more threads
            for helper in helpers:
                helper.start()
        work()
    finally:
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    if errors:
        raise errors.pop(0)
