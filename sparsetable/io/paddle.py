"""The file that paddle.save(selected_rows, path, use_binary_format=True) writes."""

import math
import os
import secrets
import shutil
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from sparsetable._arrays import DTYPES, bytes_of
from sparsetable._checkpoint.folder import local_path
from sparsetable._checks import instance_of
from sparsetable._store import CPU
from sparsetable.selected_rows import SelectedRows

_CODES = {
    "bool": 0, "int16": 1, "int32": 2, "int64": 3, "float16": 4, "float32": 5, "float64": 6,
    "uint8": 20, "int8": 21, "bfloat16": 22, "complex64": 23, "complex128": 24,
}  # fmt: skip
_DTYPES = {code: DTYPES[name] for name, code in _CODES.items()}
# The protobuf tags of the value's description.
_DTYPE_TAG, _SIZE_TAG, _PACKED_SIZES_TAG = 0x08, 0x10, 0x12
_LONGEST_DESCRIPTION = 1024


def read_paddle(path: str | os.PathLike[str]) -> SelectedRows:
    """Read PaddlePaddle's SelectedRows file. A cut, damaged or foreign one raises ValueError."""
    with open(local_path(path), "rb") as file:
        try:
            return _read(file)
        except ValueError as error:
            raise ValueError(
                f"{os.fspath(path)} is not a whole SelectedRows file: {error}. PaddlePaddle writes "
                "one with paddle.save(x, path, use_binary_format=True)."
            ) from None


def write_paddle(x: SelectedRows, path: str | os.PathLike[str]) -> None:
    """Write a file that PaddlePaddle loads as a SelectedRows. No height is stored as 0.

    A file that is there already is replaced only once the new one is whole.
    """
    name = instance_of("x", x, SelectedRows).dtype.name
    if name not in _CODES:
        raise TypeError(f"Paddle's file cannot hold {name}; convert to one of {', '.join(_CODES)}")
    rows, value = (np.ascontiguousarray(CPU.asarray(a)) for a in (x.rows, x.value))
    sizes = (bytes([_SIZE_TAG]) + _varint(size) for size in value.shape)
    description = bytes([_DTYPE_TAG, _CODES[name]]) + b"".join(sizes)
    with _replacing(local_path(path)) as file:
        file.write(struct.pack("<IQ", 0, len(rows)))
        file.write(bytes_of(rows))
        file.write(struct.pack("<qIi", x.height or 0, 0, len(description)) + description)
        file.write(bytes_of(value))


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():  # a pipe or a device
        with open(path, "wb") as file:
            yield file
        return
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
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


def _left(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()


def _array(file: BinaryIO, count: int, dtype: Any, what: str) -> Any:
    nbytes = count * np.dtype(dtype).itemsize
    if nbytes > _left(file):  # before any of it is allocated
        raise ValueError(f"{what} should take {nbytes:,} bytes, but {_left(file):,} are left")
    return np.fromfile(file, np.uint8, nbytes).view(dtype)


def _fields(file: BinaryIO, layout: str, what: str) -> tuple[int, ...]:
    return struct.unpack(layout, _array(file, struct.calcsize(layout), np.uint8, what).data)


def _read(file: BinaryIO) -> SelectedRows:
    version, count = _fields(file, "<IQ", "its header")
    if version:
        raise ValueError(f"its version is {version}, not 0")
    rows = _array(file, count, np.int64, f"its {count:,} rows")
    height, version, length = _fields(file, "<qII", "its value's header")
    if version or length > _LONGEST_DESCRIPTION:
        raise ValueError(f"its value has version {version} and a description of {length:,} bytes")
    dtype, shape = _parse(_array(file, length, np.uint8, "its value's description").tobytes())
    nbytes = math.prod(shape) * dtype.itemsize
    if not shape or shape[0] < count:
        raise ValueError(f"it has {count:,} rows, but a value of shape {shape}")
    if nbytes != _left(file):
        raise ValueError(
            f"its value, {shape}, takes {nbytes:,} bytes, but {_left(file):,} are left"
        )
    # Any further rows of the value are spare capacity.
    value = _array(file, count * math.prod(shape[1:]), dtype, "its value")
    if dtype == np.bool_ and value.view(np.uint8).max(initial=0) > 1:
        raise ValueError("its value has booleans other than 0 and 1")
    return SelectedRows(rows, value.reshape(count, *shape[1:]), height or None)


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
