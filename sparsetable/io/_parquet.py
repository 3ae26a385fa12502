"""Parquet files of keys and vectors, read and written a few megabytes at a time."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from sparsetable import _arrow
from sparsetable._arrays import DTYPES
from sparsetable._backend.config import TableConfig
from sparsetable._backend.snapshot import Section, chunk_rows
from sparsetable._checkpoint import files
from sparsetable._checkpoint.folder import Folder, PathLike
from sparsetable._checks import optional_module
from sparsetable._paths import as_url
from sparsetable._store.base import Array, Chunk, Column, widened
from sparsetable._vectors import from_column
from sparsetable.keys import as_keys

MAGIC = b"PAR1"
# Notes on the field `value`, for the way back. They go with it if a user replaces the column.
_DTYPE, _HEIGHT = "sparsetable.dtype", "sparsetable.paddle_height"


def has_suffix(path: PathLike) -> bool:
    return re.search(r"\.(parquet|parq|pq)$", str(path), re.IGNORECASE) is not None


def parts_in(folder: PathLike, names: list[str]) -> list[str]:
    """The files among a folder's names and in its partitions, such as day=1; 9 comes before 10."""
    if "_delta_log" in names:
        raise ValueError(
            f"{files.shown(folder)} is a Delta Lake table, whose files also hold rows that were "
            "replaced or deleted. Export it as plain Parquet first."
        )
    parts = []
    for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name)):
        path = os.path.join(folder, name)
        if "=" in name and (partition := Folder.at(path)).exists():
            parts += parts_in(path, partition.names())
        elif has_suffix(name) and not name.startswith(("_", ".")):
            parts.append(path)
    return parts


def _library() -> Any:
    return optional_module("pyarrow.parquet", "Parquet")


def write(section: Section, height: int | None, path: PathLike) -> None:
    parquet, column = _library(), section.columns["values"]
    notes = {_DTYPE: column.dtype.name, **({_HEIGHT: str(height)} if height else {})}
    batches = _arrow.reader(column, section.chunks(["keys", "values"]), notes)
    # Keys are distinct and learned floats are noise, so these would only take time.
    plain = {"use_dictionary": False, "write_statistics": ["key"]}
    with files.replacing(path) as file, parquet.ParquetWriter(file, batches.schema, **plain) as out:
        for batch in filter(len, batches):
            out.write_batch(batch)


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    parquet, pa = _library(), optional_module("pyarrow", "Parquet")
    with files.reading(path) as file:
        try:
            # Or else a whole row group is in memory at once, and that may be the whole file.
            small = {"buffer_size": 1 << 20, "pre_buffer": False}
            yield parquet.ParquetFile(file, page_checksum_verification=True, **small)
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError):
                raise
            raise ValueError(f"{files.shown(path)} cannot be read as Parquet: {error}") from None


class _Layout(NamedTuple):
    key: str
    values: list[str]  # one column of vectors or numbers, or a column for each element
    column: Column
    height: int | None


def scan(
    paths: Sequence[PathLike], key: str | None, value: str | None
) -> tuple[Section, int | None]:
    """The rows of all the files, whose keys may repeat; and Paddle's height, if they have one."""
    layouts, rows = dict[PathLike, _Layout](), 0
    for path in paths:
        with _opened(path) as file:
            rows += file.metadata.num_rows
            if file.metadata.num_rows or (path == paths[-1] and not layouts):
                layouts[path] = _layout(file, files.shown(path), key, value)
    (first, (_, _, column, height)), *others = layouts.items()
    for path, (_, _, other, _) in others:
        if other != column:
            raise ValueError(
                f"the rows of {files.shown(path)} are {other.shape} of {other.dtype}, but those of "
                f"{files.shown(first)} are {column.shape} of {column.dtype}"
            )

    def chunks(names: Sequence[str]) -> Iterator[Chunk]:
        for path, layout in layouts.items():
            yield from _chunks(path, layout, names)

    columns = TableConfig(column.shape, column.dtype).layout.columns
    return Section(columns, rows, chunks), height


def _chunks(path: PathLike, layout: _Layout, names: Sequence[str]) -> Iterator[Chunk]:
    sources = {"keys": [layout.key], "values": layout.values}
    wanted, first = [source for name in names for source in sources[name]], 0

    def read(source: str, shape: tuple[int, ...]) -> Array:
        place = f"the column {source!r} of {files.shown(path)}"
        return np.asarray(from_column(batch[source], shape, place, first))

    with _opened(path) as file, ThreadPoolExecutor(1) as decoder:
        size = 1 + chunk_rows([layout.column]) // 4  # decoding takes several times its memory
        # Arrow's own threads take a column each.
        batches = file.iter_batches(size, columns=wanted, use_threads=len(layout.values) > 1)
        # A URL's client may have one connection, over which the caller is writing.
        for batch in batches if as_url(path) else _ahead(batches, decoder):
            chunk = {"keys": as_keys(read(layout.key, ()))} if "keys" in names else {}
            if "values" in names:
                if len(layout.values) == 1:
                    rows = read(layout.values[0], layout.column.shape)
                else:
                    rows = np.stack([read(source, ()) for source in layout.values], axis=1)
                chunk["values"] = rows.astype(layout.column.dtype, copy=False)
            yield chunk
            first += len(batch)


def _ahead(batches: Iterator[Any], decoder: Executor) -> Iterator[Any]:
    """Each is decoded while the caller has the one before."""
    coming = decoder.submit(next, batches, None)
    while (batch := coming.result()) is not None:
        coming = decoder.submit(next, batches, None)
        yield batch


def _layout(file: Any, path: str, key: str | None, value: str | None) -> _Layout:
    pa, schema = optional_module("pyarrow", "Parquet"), file.schema_arrow
    key, values = _choose_columns(schema, path, key, value)
    if not pa.types.is_integer(kind := _plain(schema.field(key).type)):
        remedy = "Save ids as integers, since floats lose digits above 2**53"
        if not pa.types.is_floating(kind):
            remedy = "Add a column of sparsetable.hash_keys of it, or name another with --key"
        raise TypeError(f"the column {key!r} of {path} holds {kind}, not integers. {remedy}.")
    kinds = [_element_type(schema.field(name).type) for name in values]
    for name, (kind, axes) in zip(values, kinds, strict=True):
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
        if not is_number or (axes and len(values) > 1):
            raise TypeError(
                f"the column {name!r} of {path} holds {schema.field(name).type}. --value takes one "
                "column of lists of numbers, or a pattern for columns of numbers."
            )
    dtype = np.result_type(*(kind.to_pandas_dtype() for kind, _ in kinds))
    shape = (len(values),) if len(values) > 1 else _shape(file, path, values[0], kinds[0][1])
    notes = {k.decode(): v.decode() for k, v in (schema.field(values[0]).metadata or {}).items()}
    if (stored := DTYPES.get(notes.get(_DTYPE, ""))) is not None and widened(stored) == dtype:
        dtype = stored
    height = int(notes[_HEIGHT]) if _HEIGHT in notes else None
    return _Layout(key, values, Column(shape, dtype), height)


def _choose_columns(
    schema: Any, path: str, key: str | None, value: str | None
) -> tuple[str, list[str]]:
    """Those that are named; else `key` and `value`; else the only ones that they can be."""
    names = schema.names
    free = [name for name in names if not name.startswith("__index_level_")]  # pandas' row numbers
    if value is None:
        lists = [name for name in names if _element_type(schema.field(name).type)[1]]
        values = ["value"] if "value" in names else lists if len(lists) == 1 else []
    else:
        values = [value] if value in names else [n for n in free if fnmatchcase(n, value)]
    if key is None:
        others = [name for name in free if name not in values]
        key = "key" if "key" in names else others[0] if len(others) == 1 else None
    values = [name for name in values if name != key]
    if key in names and values and key is not None:
        return key, values
    shown = ", ".join(f"{field.name} ({field.type})" for field in list(schema)[:12])
    remedy = "the vectors with --value, as one column or as a pattern such as 'dim_*'"
    if values:
        remedy = "the keys with --key"
    raise ValueError(f"{path} has the columns {shown}{', ...' * (len(names) > 12)}. Name {remedy}.")


def _plain(kind: Any) -> Any:
    """Without a dictionary's codes, or an extension's wrapping."""
    return kind.value_type if hasattr(kind, "index_type") else getattr(kind, "storage_type", kind)


def _element_type(kind: Any) -> tuple[Any, int]:
    """And how deep in lists it is."""
    kind, axes = _plain(kind), 0
    while hasattr(kind, "value_type"):
        kind, axes = _plain(kind.value_type), axes + 1
    return kind, axes


def _shape(file: Any, path: str, name: str, axes: int) -> tuple[int, ...]:
    """That of the type if it has one, or else of the first row."""
    kind, shape = _plain(file.schema_arrow.field(name).type), list[int]()
    while hasattr(kind, "list_size"):
        kind, shape = kind.value_type, [*shape, kind.list_size]
    if len(shape) == axes:
        return tuple(shape)
    if not file.metadata.num_rows:
        raise ValueError(f"{path} has no rows, so the length of its vectors is unknown")
    row, shape = next(file.iter_batches(1, columns=[name]))[name][0].as_py(), []
    for _ in range(axes):
        if not row:
            raise ValueError(
                f"row 0 of the column {name!r} of {path} is {'null' if row is None else 'empty'}. "
                "Fill that row, or leave it out."
            )
        row, shape = row[0], [*shape, len(row)]
    return tuple(shape)
