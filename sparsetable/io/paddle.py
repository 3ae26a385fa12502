"""The file that paddle.save(selected_rows, path, use_binary_format=True) writes."""

import math
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from sparsetable._arrays import DTYPES, bytes_of, check_indices
from sparsetable._backend.snapshot import Section, chunk_rows
from sparsetable._checkpoint import files
from sparsetable._checkpoint.folder import PathLike
from sparsetable._checks import instance_of, whole_number
from sparsetable._store import CPU
from sparsetable._store.base import Array, Chunk, Column, Layout, row_bytes
from sparsetable.selected_rows import SelectedRows

_CODES = {
    "bool": 0, "int16": 1, "int32": 2, "int64": 3, "float16": 4, "float32": 5, "float64": 6,
    "uint8": 20, "int8": 21, "bfloat16": 22, "complex64": 23, "complex128": 24,
}  # fmt: skip
_DTYPES = {code: DTYPES[name] for name, code in _CODES.items()}
# The protobuf tags of the value's description.
_DTYPE_TAG, _SIZE_TAG, _PACKED_SIZES_TAG = 0x08, 0x10, 0x12
_LONGEST_DESCRIPTION = 1024


def read_paddle(path: PathLike) -> SelectedRows:
    """Read PaddlePaddle's SelectedRows file. A cut, damaged or foreign one raises ValueError."""
    with files.reading(path) as file:
        section, height = scan(file, path)
        arrays = section.arrays(section.names, CPU)
    return SelectedRows(arrays["keys"], arrays["values"], height)


def write_paddle(x: SelectedRows, path: PathLike) -> None:
    """Write a file that PaddlePaddle loads as a SelectedRows. No height is stored as 0.

    A file that is there already is replaced only once the new one is whole.
    """
    columns = Layout(instance_of("x", x, SelectedRows).value.shape[1:], x.dtype).columns
    write(Section.of_arrays(columns, {"keys": x.rows, "values": x.value}), x.height, path)


def write(section: Section, height: int | None, path: PathLike) -> None:
    """In two passes, since the file has all the keys before any row."""
    shape, dtype, _ = section.columns["values"]
    if dtype.name not in _CODES:
        raise TypeError(f"Paddle's file cannot hold {dtype}; convert to one of {', '.join(_CODES)}")
    sizes = (bytes([_SIZE_TAG]) + _varint(size) for size in (section.rows, *shape))
    description = bytes([_DTYPE_TAG, _CODES[dtype.name]]) + b"".join(sizes)
    headers = {
        "keys": struct.pack("<IQ", 0, section.rows),
        "values": struct.pack("<qIi", height or 0, 0, len(description)) + description,
    }
    with files.replacing(path) as file:
        for name, header in headers.items():
            file.write(header)
            for chunk in section.chunks([name]):
                array = np.ascontiguousarray(CPU.asarray(chunk[name]))
                if name == "keys" and height is not None:
                    check_indices(array, height, "the key", "the height", ValueError)
                file.write(bytes_of(array))


def scan(file: BinaryIO, path: PathLike) -> tuple[Section, int | None]:
    """The rows, whose keys may repeat, and the height. They are read while `file` is open."""
    size = file.seek(0, os.SEEK_END)
    with _blaming(path):
        columns, starts, count, height = _layout(file, size)

    def fill(name: str, first: int, out: Array) -> Array:
        with _blaming(path):
            file.seek(starts[name] + first * row_bytes(columns[name]))
            if file.readinto(bytes_of(out)) != out.nbytes:  # type: ignore[attr-defined]
                raise ValueError("it was cut while it was being read")
            if name == "keys" and height:
                check_indices(out, height, "row", "its height", ValueError)
            if out.dtype == np.bool_ and out.view(np.uint8).max(initial=0) > 1:
                raise ValueError("its value has booleans other than 0 and 1")
        return out

    def chunks(names: Sequence[str]) -> Iterator[Chunk]:
        for first in range(0, count, step := chunk_rows(columns.values())):
            rows, kinds = min(step, count - first), {name: columns[name] for name in names}
            yield {n: fill(n, first, np.empty((rows, *c.shape), c.dtype)) for n, c in kinds.items()}

    def read_into(arrays: Chunk) -> None:
        for name, out in arrays.items():
            fill(name, 0, out)

    return Section(columns, count, chunks, read_into=read_into), height or None


@contextmanager
def _blaming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"{files.shown(path)} is not a whole SelectedRows file: {error}. PaddlePaddle writes "
            "one with paddle.save(x, path, use_binary_format=True)."
        ) from None


def _layout(file: BinaryIO, size: int) -> tuple[dict[str, Column], dict[str, int], int, int]:
    """The columns, where each starts, the number of rows and the height."""
    at = 0

    def skip(nbytes: int, what: str) -> int:
        nonlocal at
        if nbytes > size - at:
            raise ValueError(f"{what} should take {nbytes:,} bytes, but {size - at:,} are left")
        at += nbytes
        return at - nbytes

    def fields(layout: str, what: str) -> tuple[Any, ...]:
        file.seek(skip(nbytes := struct.calcsize(layout), what))
        return struct.unpack(layout, file.read(nbytes))

    version, count = fields("<IQ", "its header")
    if version:
        raise ValueError(f"its version is {version}, not 0")
    keys_at = skip(8 * count, f"its {count:,} rows")
    height, version, length = fields("<qII", "its value's header")
    if version or length > _LONGEST_DESCRIPTION:
        raise ValueError(f"its value has version {version} and a description of {length:,} bytes")
    dtype, shape = _parse(*fields(f"{length}s", "its value's description"))
    nbytes = math.prod(shape) * dtype.itemsize
    if not shape or shape[0] < count:  # any further rows of the value are spare capacity
        raise ValueError(f"it has {count:,} rows, but a value of shape {shape}")
    if nbytes != size - at:
        raise ValueError(f"its value, {shape}, takes {nbytes:,} bytes, but {size - at:,} are left")
    np.empty((0, *shape[1:]), dtype)  # which refuses a shape that no array can have
    whole_number("its height", height)
    return Layout(shape[1:], dtype).columns, {"keys": keys_at, "values": at}, count, height


def _parse(description: bytes) -> tuple[np.dtype[Any], tuple[int, ...]]:
    data, code, shape = iter(description), None, []
    for tag in data:
        if tag == _DTYPE_TAG:
            code = _read_varint(data)
        elif tag == _SIZE_TAG:
            shape.append(_read_varint(data))
        elif tag == _PACKED_SIZES_TAG:
            length = _read_varint(data)
            while length > 0:
                shape.append(_read_varint(data))
                length -= len(_varint(shape[-1]))
        else:
            raise ValueError(f"its value's description has the unknown tag {tag}")
    if code not in _DTYPES:
        raise ValueError(f"its value has the unknown dtype {code}")
    return _DTYPES[code], tuple(shape)


def _read_varint(data: Iterator[int]) -> int:
    number = 0
    for shift, byte in zip(range(0, 63, 7), data, strict=False):
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("its value's description has a cut or negative number")


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
