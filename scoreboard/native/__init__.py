"""Peers that are C++ loops: Abseil's map, and the bare memory traffic that limits any table."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import sparsetable as st
from asv_benchmarks.workload import (
    BATCH,
    DRAWS,
    ROWS,
    WIDTHS,
    draw_rows,
    filled,
    random_keys,
    random_rows,
)
from scoreboard.contest import Case, contest, race
from scoreboard.steps import LR, step
from sparsetable._store.cpu.runtime import kernels

DISTANCES = (16, 32, 64, 128, 256)  # from a prefetch to its use. A peer races with its best.


def compiled(name: str, *flags: str) -> Callable[..., int]:
    """Calls a function of that file by its name, with arrays and integers."""
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O3", "-march=native", "-DNDEBUG"]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(__file__).with_name(name), f"{folder}/peer.so"
        options = ["-fopenmp", "-shared", "-fPIC", str(source), "-o", target, *flags]
        subprocess.run([*compiler, *options], check=True)
        library = ctypes.CDLL(target)

    def call(name: str, *arguments: Any) -> int:
        (function := library[name]).restype = ctypes.c_int64
        words = (each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments)
        return function(*map(ctypes.c_int64, words))

    return call


def race_at_best_distance(label: str, ours: Any, peer: Any, draw: Any) -> Case:
    def at(ahead: int) -> Case:
        return race(label, ours, partial(peer, ahead, st.get_num_threads()), draw, BATCH)

    return at(min(DISTANCES, key=lambda ahead: at(ahead).peer))


@contest("index", "Abseil's map, prefetching", 4)
def abseil() -> Iterator[Case]:
    asked = "pkg-config --cflags --libs absl_flat_hash_map"
    flags = subprocess.run(asked, shell=True, capture_output=True, text=True)
    if flags.returncode:
        raise ModuleNotFoundError(name="pkg-config and Abseil")
    call, keys = compiled("abseil.cpp", *flags.stdout.split()), random_keys(ROWS)
    table, peer = filled(st.SparseTable(1), keys), call("make", keys, ROWS)
    slots = np.empty(BATCH, np.int64)

    def find(ahead: int, threads: int, batch: Any) -> None:
        call("find", peer, batch, BATCH, slots, ahead, threads)

    for draw in DRAWS:
        find(1, 1, sample := keys[draw_rows(draw)])
        np.testing.assert_array_equal(table.index(sample), slots)
        yield race_at_best_distance(draw, table.index, find, lambda: 2 * (keys[draw_rows(draw)],))
    call("destroy", peer)


def zeros(*shape: int, dtype: str) -> Any:
    """On whole cache lines, and on huge pages as NumPy's large arrays are."""
    (array := kernels.empty(shape, dtype)).fill(0)
    return array


def traffic(work: str) -> Iterator[Case]:
    call, keys = compiled("traffic.cpp"), random_keys(ROWS)
    buckets, slots = zeros(ROWS // 3 + 1, 8, dtype="int64"), zeros(BATCH, dtype="int64")
    usage, state = zeros(ROWS, dtype="int64"), zeros(ROWS, dtype="float32")
    for width in WIDTHS[:1] if work == "index" else WIDTHS:
        table = filled(st.EmbeddingTable(width, optimizer=st.optim.RowwiseAdagrad(LR)), keys)
        values, out = (zeros(rows, width, dtype="float32") for rows in (ROWS, BATCH))
        grad, lines = random_rows(BATCH, width), width // 16

        def bare(ahead: int, threads: int, rows: Any) -> None:
            call("probe", buckets, rows, BATCH, slots, ahead, threads)
            if work != "index":
                call("gather", values, lines, rows, BATCH, out, ahead, threads)
            if work == "step":
                call("update", values, lines, usage, state, rows, BATCH, grad, ahead, threads)

        ours = partial(step, table, grad) if work == "step" else getattr(table, work)
        yield race_at_best_distance(
            f"width {width}", ours, bare, lambda: (keys[rows := draw_rows("uniform")], rows)
        )


for work, label in ("index", "index"), ("lookup", "lookup"), ("step", "step, RowwiseAdagrad"):
    contest(label, "its memory traffic alone", None)(partial(traffic, work))
