"""A GPU store's memory: its columns and its index, and how they grow and shrink."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cupy

from sparsetable._store.base import MAX_ROWS, Array, Column
from sparsetable._store.cuda.index import Index
from sparsetable._store.cuda.pages import UNPAGED, Pages

_SCANNED = ("keys", "usage", "changed")  # narrow, and read as whole arrays: never in pages
_WORTH_RETURNING = 64 << 20  # bytes, from CuPy's pool to the driver


class Memory:
    """Each change replaces one part at a time, so an error leaves every row as it was."""

    def __init__(self, columns: dict[str, Column]) -> None:
        self.size = 0
        self.revision = 0  # grows with whatever makes a bound kernel's arguments wrong
        self.pages = {name: _new(name, column) for name, column in columns.items()}
        self._retired: list[Pages] = []  # joined since the last write, and perhaps still being read
        self.index = Index(0, self.view("keys"))

    def share(self, arrays: dict[str, Array], index: Index) -> None:
        """Read from these arrays, in place of memory of its own."""
        self.pages = {n: Pages(self.pages[n].column, UNPAGED, [rows]) for n, rows in arrays.items()}
        self.size, self.index = len(arrays["keys"]), index

    def clear(self) -> None:
        with self.replacing():
            empty = Memory({name: pages.column for name, pages in self.pages.items()})
            self.size, self.pages, self.index = 0, empty.pages, empty.index
        self.free_retired()

    @property
    def capacity(self) -> int:
        return min(self.index.capacity, *map(len, self.pages.values()))

    @property
    def nbytes(self) -> int:
        return self.index.nbytes + sum(p.nbytes for p in (*self.pages.values(), *self._retired))

    def view(self, name: str) -> Array:
        """A view of a column's rows. One that is in pages is joined first, for good."""
        if len((pages := self.pages[name]).pages) > 1:
            self._retired.append(pages)  # the caller may be one reader of several
            pages = pages.joined()
            cupy.cuda.get_current_stream().synchronize()  # before another stream can find it
            self.pages[name], self.revision = pages, self.revision + 1
        return pages.pages[0][: self.size].reshape(self.size, *pages.column.shape)

    def free_retired(self) -> None:
        """Only a writer may, since its stream has waited for all the readers."""
        if self._retired:
            cupy.cuda.get_current_stream().synchronize()
            self._retired = []

    def address(self, name: str) -> Any:
        """Of a scanned column, or None if there is none."""
        return self.pages[name].pages[0] if name in self.pages else None

    def filled(self, name: str, column: Column) -> Pages:
        """A new column, in which each row has its `first`."""
        pages = _new(name, column).resized(self.capacity, 0)
        for page in pages.pages:
            page.fill(column.first)
        return pages

    def grow(self, rows: int, with_spare: bool) -> None:
        if rows > MAX_ROWS:
            raise ValueError(f"a table holds at most {MAX_ROWS:,} rows; shard it to hold more")
        before = {name: len(pages) for name, pages in self.pages.items()}
        try:
            for name, length in before.items():
                if length < rows:
                    self._resize(name, self.pages[name].with_spare(rows) if with_spare else rows)
            if self.index.capacity < rows:
                self._reindex(rows + rows // 2 if with_spare else rows)
        except MemoryError:
            with suppress(MemoryError):  # what a refused call took, the next may need
                for name, length in before.items():
                    self._resize(name, length)
            raise

    def shrink(self, rows: int, tolerance: int) -> None:
        """Cut each part down to `rows`, if it is over `tolerance` times as large."""
        self.free_retired()
        for name in list(self.pages):
            if len(self.pages[name]) > tolerance * rows:
                self._resize(name, rows)
        if self.index.capacity > tolerance * rows:
            self._reindex(rows)

    def _resize(self, name: str, rows: int) -> None:
        if rows != len(self.pages[name]):
            with self.replacing():
                self.pages[name] = self.pages[name].resized(rows, self.size)

    def _reindex(self, rows: int) -> None:
        with self.replacing():
            self.index = Index(rows, self.view("keys"))

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """Keep the old parts until the GPU is done with them: another stream may get them next."""
        pool, old = cupy.get_default_memory_pool(), (self.index, *self.pages.values())
        self.revision += 1
        yield
        cupy.cuda.get_current_stream().synchronize()
        cached = pool.free_bytes()
        del old
        if pool.free_bytes() - cached >= _WORTH_RETURNING:
            pool.free_all_blocks()


def _new(name: str, column: Column) -> Pages:
    return Pages.empty(column, is_paged=name not in _SCANNED)
