"""Checkpoints, against NumPy's files of the same columns. The index is our own extra cost."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np

import sparsetable as st
from asv_benchmarks.workload import BATCH, DRAWS, ROWS, WIDTHS, draw_rows, filled, random_keys
from scoreboard.contest import Case, contest, race

Columns = dict[str, Any]


def tables() -> Iterator[tuple[str, st.SparseTable, Columns]]:
    keys = random_keys(ROWS)
    for label, table in (
        *((f"width {width}", st.SparseTable(width)) for width in WIDTHS),
        ("width 16, Adagrad", st.EmbeddingTable(16, optimizer=st.optim.Adagrad())),
    ):
        yield label, table, filled(table, keys).__getstate__()["stores"]["rows"]
        table.clear()


def numpy_save(columns: Columns, folder: Path) -> None:
    for name, column in columns.items():
        with open(folder / f"{name}.npy", "wb") as file:
            np.save(file, column)
            file.flush()
            os.fsync(file.fileno())


def numpy_load(columns: Columns, folder: Path) -> Columns:
    return {name: np.load(folder / f"{name}.npy") for name in columns}


def saved(table: st.SparseTable, columns: Columns, root: str) -> tuple[Path, Path]:
    """Our folder and the peer's, checked to hold the same."""
    ours, peer = Path(mkdtemp(dir=root)), Path(mkdtemp(dir=root))
    table.save(ours)
    numpy_save(columns, peer)
    loaded = st.load(ours).__getstate__()["stores"]["rows"]
    for name, column in numpy_load(columns, peer).items():
        assert np.array_equal(loaded[name], column)
    return ours, peer


def new_folders(root: str, used: list[Path]) -> tuple[Path, Path]:
    """An empty one for each side, in place of those `used`, once the disk is idle."""
    for folder in used:
        shutil.rmtree(folder)
    os.sync()
    used[:] = Path(mkdtemp(dir=root)), Path(mkdtemp(dir=root))
    return used[0], used[1]


@contest("save", "np.save + fsync", 1 / 1.3, "row")
def save() -> Iterator[Case]:
    for label, table, columns in tables():
        with TemporaryDirectory() as root:
            draw = partial(new_folders, root, list(saved(table, columns, root)))
            yield race(label, table.save, lambda to: numpy_save(columns, to), draw, ROWS, 1)


@contest("load", "np.load", 1 / 2, "row")
def load() -> Iterator[Case]:
    for label, table, columns in tables():
        with TemporaryDirectory() as root:
            folders = saved(table, columns, root)
            yield race(label, st.load, lambda at: numpy_load(columns, at), lambda: folders, ROWS, 3)


@contest("mapped lookup", "the table in memory", 1 / 1.3)
def mapped_lookup() -> Iterator[Case]:
    keys = random_keys(ROWS)
    for width in WIDTHS:
        table = filled(st.EmbeddingTable(width), keys)
        with TemporaryDirectory() as folder:
            table.save(folder, state=False)
            mapped = st.load(folder, mmap=True)
            assert np.array_equal(mapped.lookup(keys), table.lookup(keys))
            for draw in DRAWS:
                yield race(
                    f"width {width}, {draw}",
                    mapped.lookup,
                    table.lookup,
                    lambda: 2 * (keys[draw_rows(draw)],),
                    BATCH,
                )
