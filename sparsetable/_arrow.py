"""Keys and rows as Arrow's record batches."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sparsetable._backend.interface import Backend
from sparsetable._backend.snapshot import chunk_rows
from sparsetable._checks import optional_module
from sparsetable._store import CPU
from sparsetable._store.base import Chunk, Column, widened


def stream(backend: Backend) -> Any:
    """A RecordBatchReader, which copies the rows as they are asked for."""
    column = Column(backend.config.shape, backend.config.dtype)
    size = 4 * chunk_rows([column])  # a reader may keep them, and large ones are on huge pages
    return reader(column, backend.scan(("keys", "values"), size))


def reader(column: Column, chunks: Iterable[Chunk], notes: dict[str, str] | None = None) -> Any:
    """Half precision becomes float32: Arrow has no bfloat16, and DuckDB reads no float16.

    `notes` are the metadata of the field `value`.
    """
    pa, dtype = optional_module("pyarrow", "reading a table as Arrow"), widened(column.dtype)
    if dtype.kind == "c":
        raise TypeError(f"Arrow has no {dtype}; take the rows' real and imaginary parts apart")
    kind = pa.from_numpy_dtype(dtype)
    for size in reversed(column.shape):
        kind = pa.list_(kind, size)
    schema = pa.schema([pa.field("key", pa.int64()), pa.field("value", kind, metadata=notes)])

    def batch(chunk: Chunk) -> Any:
        values = pa.array(np.asarray(CPU.asarray(chunk["values"]), dtype).reshape(-1))
        for size in reversed(column.shape):
            values = pa.FixedSizeListArray.from_arrays(values, size)
        return pa.record_batch([pa.array(CPU.asarray(chunk["keys"])), values], schema=schema)

    return pa.RecordBatchReader.from_batches(schema, map(batch, chunks))
