"""A column in pages, so that it grows without a second copy; and copying rows to and from one."""

from __future__ import annotations

import math
from typing import Any

import cupy
import numpy as np

from sparsetable._store.base import Array, Column
from sparsetable._store.cuda import kernels
from sparsetable._store.cuda.kernels import Launch, Teams

PAGE_BYTES = 32 << 20  # at most, unless one row is larger
UNPAGED = 32  # the shift of a column that is always one page


class Pages:
    """Pages of 2**shift flat rows. Only the last may have fewer."""

    def __init__(self, column: Column, shift: int, pages: list[Array]) -> None:
        self.column, self.shift, self.pages = column, shift, pages
        self.dtype = column.dtype
        self.shape = sum(map(len, pages)), math.prod(column.shape)
        self.row_bytes = self.shape[1] * self.dtype.itemsize
        self.nbytes = self.shape[0] * self.row_bytes
        addresses = [page.data.ptr for page in pages]
        table = cupy.asarray(np.array(addresses, np.uint64)) if len(pages) > 1 else None
        self.rows = pages[0], table, self.row_bytes, shift  # common.cu's Rows

    @classmethod
    def empty(cls, column: Column, is_paged: bool) -> Pages:
        width = math.prod(column.shape)
        rows = PAGE_BYTES // (width * column.dtype.itemsize) if is_paged and width else 2**UNPAGED
        shift = max(rows.bit_length() - 1, 0)
        return cls(column, shift, [cupy.empty((0, width), column.dtype)])

    def __len__(self) -> int:
        return self.shape[0]

    def resized(self, rows: int, used: int) -> Pages:
        """Room for `rows`, with the first `used` as they are. At most one page is copied."""
        size, pages = 1 << self.shift, []
        for number, start in enumerate(range(0, max(rows, 1), size)):
            old, length = self.pages[number : number + 1], min(size, rows - start)
            if old and len(old[0]) == length:
                pages.append(old[0])
                continue
            pages.append(cupy.empty((length, self.shape[1]), self.dtype))
            if (kept := min(used - start, length)) > 0:
                pages[-1][:kept] = old[0][:kept]
        return Pages(self.column, self.shift, pages)

    def with_spare(self, rows: int) -> int:
        """What to grow to, so that the copying stays in proportion to the rows."""
        size = 1 << self.shift
        return min(rows + rows // 4 + 64, -(-rows // size) * size)

    def joined(self) -> Pages:
        return Pages(self.column, UNPAGED, [cupy.concatenate(self.pages)])


def bind_copy(
    count: int,
    target: Array | Pages,
    to: Array | int,
    source: Array | Pages,
    at: Array | int,
    absent_is_zero: bool = False,
) -> Launch:
    """target[to] = source[at] for `count` rows, where a number is the start of a slice.

    `to` must not repeat, and the target's rows must be contiguous.
    """
    nbytes = source.shape[1] * source.dtype.itemsize
    source = source if isinstance(source, Pages) else kernels.vectorised(source, 1)
    sides = _side(target, to), _side(source, at)
    steps = [n for (first, _, stride, _), *_ in sides for n in (first.data.ptr, stride)]
    unit = math.gcd(kernels.UNITS[0], nbytes, *steps)
    teams = Teams.moving(count if nbytes else 0, nbytes // unit)
    return kernels.copying(unit).bind(
        "copy_rows", teams, *sides, nbytes // unit, int(absent_is_zero)
    )


def rows_of(matrix: Array | Pages) -> tuple[Any, ...]:
    """common.cu's Rows."""
    return matrix.rows if isinstance(matrix, Pages) else (matrix, None, matrix.strides[0], 0)


def _side(matrix: Array | Pages, index: Array | int) -> tuple[Any, ...]:
    place = (None, index) if isinstance(index, int) else (cupy.ascontiguousarray(index), 0)
    return rows_of(matrix), len(matrix), *place
