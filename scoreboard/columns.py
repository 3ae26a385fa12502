"""Parquet and descriptions, against what one would write by hand around `keys` and `values`."""

import contextlib
import io
import os
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import sparsetable as st
from asv_benchmarks.workload import ROWS, WIDTHS, random_keys
from scoreboard.contest import Case, contest, race
from sparsetable import cli

COUNT = ROWS // 8


def tables() -> Iterator[tuple[str, st.EmbeddingTable]]:
    for width in WIDTHS:
        table, keys = st.EmbeddingTable(width), random_keys(COUNT)
        table.insert(keys)  # rows that all differ, as learned ones do
        yield f"width {width}", table


def convert(paths: tuple[str, str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(["convert", *paths, "--overwrite"]) == 0


def write_by_hand(paths: tuple[str, str]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    table = st.load(paths[0])
    values = pa.FixedSizeListArray.from_arrays(table.values().reshape(-1), table.dim)
    with open(paths[1], "wb") as file:
        parquet.write_table(pa.table({"key": table.keys(), "value": values}), file)
        file.flush()
        os.fsync(file.fileno())


def read_by_hand(paths: tuple[str, str]) -> None:
    from pyarrow import parquet

    columns = parquet.read_table(paths[0])
    values = columns["value"].combine_chunks()
    table = st.SparseTable(width := values.type.list_size, capacity=len(values))
    table.set(columns["key"], values.flatten().to_numpy().reshape(-1, width))
    table.save(paths[1], overwrite=True)


def conversions(to_parquet: bool) -> Iterator[Case]:
    for label, table in tables():
        with TemporaryDirectory() as root:
            table.save(f"{root}/table", state=False)
            writes = [(f"{root}/table", f"{root}/{side}.parquet") for side in "ab"]
            reads = [(f"{root}/a.parquet", f"{root}/{side}") for side in "ab"]
            convert(writes[0]), write_by_hand(writes[1]), convert(reads[0]), read_by_hand(reads[1])
            for _, folder in reads:
                assert np.array_equal(st.load(folder).values(), table.values())
            peer, paths = (write_by_hand, writes) if to_parquet else (read_by_hand, reads)
            yield race(label, convert, peer, lambda: (paths[0], paths[1]), COUNT, 1)


@contest("checkpoint to Parquet", "load + pyarrow + fsync", 1, "row")
def to_parquet() -> Iterator[Case]:
    return conversions(to_parquet=True)


@contest("Parquet to checkpoint", "pyarrow + set + save", 1, "row")
def from_parquet() -> Iterator[Case]:
    return conversions(to_parquet=False)


def describe_by_hand(table: st.EmbeddingTable) -> Any:
    last_step, counts = table.usage(table.keys())
    columns = np.linalg.norm(table.values(), axis=1), table.step - last_step, counts
    return [np.quantile(c, [0, 0.01, 0.25, 0.5, 0.75, 0.99, 1], method="nearest") for c in columns]


@contest("describe", "NumPy on values and usage", 2, "row")
def describe() -> Iterator[Case]:
    for label, table in tables():
        ours = [list(quantiles.values()) for quantiles in table.describe().values()]
        assert np.allclose(ours, describe_by_hand(table))
        yield race(label, type(table).describe, describe_by_hand, lambda: (table, table), COUNT, 2)
