"""Compiling the .cu files, each variant on its first use, and launching their kernels."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np

from sparsetable._store.base import Array

Launch: TypeAlias = Callable[[], None]

OPTIONS = ("--std=c++17", "--fmad=false")  # see formulas.h
PIECE = 128  # see sum.cu
FORMULAS = ("sgd", "momentum", "adagrad", "rowwise_adagrad", "adam", "ftrl")
UNITS = (16, 8, 4, 2, 1)
_BLOCK = 256
_FOLDER = Path(__file__).parent
_FLOATS = {"float16": "Float16", "bfloat16": "BFloat16", "float32": "float", "float64": "double"}
# A signed integer adds like an unsigned one, and a complex number like two floats.
_ELEMENTS = {
    **_FLOATS,
    "bool": "bool",
    **{f"{sign}int{bits}": f"u{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "complex64": "float",
    "complex128": "double",
}


class Teams(NamedTuple):
    """As in common.cu."""

    items: int
    bits: int

    @classmethod
    def of(cls, items: int, parts: int) -> Teams:
        """A thread for each of an item's `parts`, up to a warp."""
        return cls(items, min(max(parts - 1, 0).bit_length(), 5))

    @classmethod
    def moving(cls, items: int, parts: int) -> Teams:
        """For `move_row`: four parts a thread, once eight threads cover a cache line."""
        return cls.of(items, max(min(parts, 8), (parts + 3) // 4))


class Module(NamedTuple):
    """Some files, and the macros that they are compiled with."""

    files: tuple[str, ...]
    macros: tuple[tuple[str, object], ...] = ()

    def source(self) -> str:
        # Joined rather than included: CuPy's cache on disk does not see what an include holds.
        lines = [f"#define {name} {value}" for name, value in self.macros]
        for name in "../formulas.h", "common.cu", *self.files:
            text = (_FOLDER / name).read_text("utf-8").replace("#pragma once", "")
            lines += [f'#line 1 "{name}"', text]
        return "\n".join(lines)

    def bind(self, name: str, work: int | Teams, *arguments: Any) -> Launch:
        """A launch that is ready, so that nothing is compiled or loaded in the middle of a write.

        `work` is the kernel's first argument. A tuple becomes a struct.
        """
        threads = work.items << work.bits if isinstance(work, Teams) else work
        if not threads:
            return lambda: None
        kernel = _kernel(self, name, cupy.cuda.runtime.getDevice())
        packed = tuple(_struct(a) if isinstance(a, tuple) else a for a in (work, *arguments))

        def launch(alive: object = arguments) -> None:  # a struct has only the arrays' addresses
            kernel((-(-threads // _BLOCK),), (_BLOCK,), packed)

        return launch

    def run(self, name: str, work: int | Teams, *arguments: Any) -> None:
        self.bind(name, work, *arguments)()


@cache
def _compiled(module: Module, device: int) -> Any:
    return cupy.RawModule(code=module.source(), options=OPTIONS)


@cache
def _kernel(module: Module, name: str, device: int) -> Any:
    return _compiled(module, device).get_function(name)


def _struct(fields: tuple[Any, ...]) -> np.ndarray[Any, Any]:
    """CuPy passes a NumPy array of one element by value."""
    raw = b"".join(_words(fields))
    return np.frombuffer(raw, f"V{len(raw)}")


def _words(fields: tuple[Any, ...]) -> Iterator[bytes]:
    for field in fields:
        if isinstance(field, tuple):
            yield from _words(field)
        elif isinstance(field, float):
            yield struct.pack("d", field)
        else:
            word = field.data.ptr if isinstance(field, cupy.ndarray) else field or 0
            yield struct.pack("Q", word % 2**64)


KEYS = Module(("keys.cu",))


@cache
def copying(unit: int) -> Module:
    return Module(("copy.cu",), (("WORD", f"u{8 * min(unit, 4)}"), ("WORDS", max(unit // 4, 1))))


@cache
def _rows(element: str, vector: int) -> Module:
    files = ("rows.cu", "sum.cu", *(("read.cu", "bounds.cu") * (element in _FLOATS.values())))
    blocks = 2 if element in ("double", "u64") else 4
    macros = {"ELEMENT": element, "VECTOR": vector, "PIECE": PIECE, "BLOCKS": blocks}
    return Module(files, tuple(macros.items()))


def for_rows(dtype: np.dtype[Any], width: int) -> tuple[Module, int]:
    """The kernels for rows of this kind, and the number of vectors in a row."""
    width *= 2 if dtype.kind == "c" else 1
    vector = 1 if width % 4 else 4
    return _rows(_ELEMENTS[dtype.name], vector), width // vector


@cache
def stepping(rows: Module, formula: str) -> Module:
    """One formula a module, or each would need the registers of the largest."""
    files = "rows.cu", "sum.cu", "bounds.cu", "step.cu"
    return Module(files, (*rows.macros, ("FORMULA", formula.upper())))


def vectorised(rows: Array, nbytes: int) -> Array:
    """A matrix whose rows can be taken in vectors of `nbytes`: `rows`, unless that needs a copy."""
    is_whole = rows.shape[1] == 1 or rows.strides[1] == rows.itemsize
    if is_whole and math.gcd(rows.data.ptr, rows.strides[0]) % min(nbytes, 16) == 0:
        return rows
    return rows.copy() if rows.strides[0] else cupy.broadcast_to(rows[:1].copy(), rows.shape)
