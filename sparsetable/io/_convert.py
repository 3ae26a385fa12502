"""`sparsetable convert`: rows stream from a checkpoint, Parquet or Paddle's file to another."""

import os
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparsetable._arrays import as_rows
from sparsetable._backend.config import Counters, TableConfig, to_settings
from sparsetable._backend.snapshot import Section, Snapshot, chunk_rows
from sparsetable._checkpoint import files
from sparsetable._checkpoint.folder import Folder, PathLike
from sparsetable._checkpoint.manifest import MANIFEST, Manifest
from sparsetable._checkpoint.reading import with_newest
from sparsetable._checkpoint.saving import Lineage, Saving
from sparsetable._checkpoint.writing import KEYS, write_part
from sparsetable._checks import whole_number
from sparsetable._store import CPU
from sparsetable._store.base import Chunk, Column, Layout, row_bytes, widened
from sparsetable._store.signals import uninterrupted
from sparsetable.io import _parquet, paddle
from sparsetable.io._streams import choose_table, newest_rows, with_progress
from sparsetable.table import SparseTable

SCRATCH_BYTES = 256 << 20  # of rows in memory


class Options(NamedTuple):
    table: str | None = None
    key: str | None = None
    value: str | None = None
    height: int | None = None
    overwrite: bool = False


class Rows(NamedTuple):
    section: Section  # with distinct keys
    height: int | None  # Paddle's
    remark: str = ""


def scratch_table(shape: tuple[int, ...], dtype: np.dtype[Any], rows: int) -> SparseTable:
    """Where a file's repeated keys are resolved: the one table of rows that `convert` makes."""
    if rows <= (cache_rows := 1 + SCRATCH_BYTES // row_bytes(Column(shape, dtype))):
        return SparseTable(shape, dtype=dtype)
    return SparseTable(shape, dtype=dtype, cache_rows=cache_rows, spill=tempfile.gettempdir())


def convert(source: PathLike, target: PathLike, options: Options) -> Rows:
    if options.height is not None:
        whole_number("--height", options.height, 1)
    folder = Folder.at(source)
    names = folder.names() if folder.exists() else None
    parts = _parquet.parts_in(source, names) if names and MANIFEST not in names else []
    is_checkpoint = names is not None and not parts
    is_to_file = is_checkpoint or _parquet.has_suffix(target)
    if is_to_file and not options.overwrite and files.exists(target):
        raise FileExistsError(f"{files.shown(target)} exists. Replace it with --overwrite.")

    def from_checkpoint(manifest: Manifest) -> Rows:
        table = choose_table(manifest, options.table)
        height = table.metadata.get("paddle_height") if isinstance(table.metadata, dict) else None
        with newest_rows(table) as section:
            return _write_file(Rows(section, options.height or height), target)

    if is_checkpoint:
        _refuse(options, "key", "value", source="a checkpoint")
        return with_newest(folder, from_checkpoint)
    with ExitStack() as stack:
        paths = parts or [os.fspath(source)]
        file = stack.enter_context(files.reading(paths[0]))
        if (start := file.read(4)) == _parquet.MAGIC or _parquet.has_suffix(paths[0]):
            _refuse(options, "table", source="Parquet")
            (section, height), is_summed = _parquet.scan(paths, options.key, options.value), False
        elif start and b"\0" not in start and start.removeprefix(BOM_UTF8).isascii():
            raise ValueError(
                f"{files.shown(source)} is not a checkpoint, Parquet or Paddle's file. If it is "
                "CSV or other text, write it as Parquet first, as with pandas' to_parquet."
            )
        else:
            (section, height), is_summed = paddle.scan(file, source), True
            _refuse(options, "table", "key", "value", source="Paddle's file")
        rows = _distinct(Rows(section, options.height or height), is_summed)
        if is_to_file:
            return _write_file(rows, target)
        metadata = {"paddle_height": rows.height} if is_summed or rows.height else None
        _save(rows.section, Folder.at(target), metadata, options.overwrite)
        return rows


def _refuse(options: Options, *names: str, source: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise ValueError(f"the source is {source}, which --{name} is not for; leave that out")


def _distinct(rows: Rows, is_summed: bool) -> Rows:
    """A repeated key's rows are summed, as Paddle means them; or its last wins, as in `set`."""
    section, keys = rows.section, CPU.new_store(Layout((0,), np.dtype(np.uint8)))
    if keys.load(replace(with_progress(section, "reading keys"), columns={"keys": KEYS})):
        return rows._replace(section=replace(section, index=keys.export_index))
    del keys
    shape, dtype, _ = section.columns["values"]
    table = scratch_table(shape, widened(dtype) if is_summed else dtype, section.rows)
    for chunk in with_progress(section, "merging repeated keys").chunks(["keys", "values"]):
        (table.add if is_summed else table.set)(chunk["keys"], chunk["values"])

    def chunks(names: Sequence[str]) -> Iterator[Chunk]:
        for chunk in table._backend.scan(["keys", *names], chunk_rows(section.columns.values())):
            if "values" in names:  # a sum that the dtype cannot hold raises
                flat = as_rows(
                    CPU, Layout(shape, dtype), chunk["values"], chunk["keys"], dtype, "a sum"
                )
                chunk["values"] = flat.reshape(chunk["values"].shape)
            yield {name: chunk[name] for name in names}

    fate = "were added to it" if is_summed else "replaced it"
    remark = f"; {section.rows - len(table):,} more had an earlier row's key, and {fate}"
    return Rows(Section(section.columns, len(table), chunks), rows.height, remark)


def _write_file(rows: Rows, target: PathLike) -> Rows:
    section = with_progress(rows.section, f"writing {os.path.basename(target)}")
    (_parquet if _parquet.has_suffix(target) else paddle).write(section, rows.height, target)
    return rows


def _save(section: Section, folder: Folder, metadata: Any, overwrite: bool) -> None:
    config = TableConfig(*section.columns["values"][:2])
    with uninterrupted(except_waits=True), Saving(folder, Lineage(), overwrite=overwrite) as saving:
        part = write_part(Snapshot(config, Counters(), {"rows": section}), saving.order)
        saving.commit(to_settings(config, Counters()), metadata, [part], is_delta=False)
