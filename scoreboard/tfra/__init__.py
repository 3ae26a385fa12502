"""Against the cuckoo table of TensorFlow Recommenders Addons, run by turns in its own process."""

import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    random_keys,
    random_rows,
    warm_memory,
)
from scoreboard.contest import REPEATS, TURNS, WARM_UP, Case, contest, time_each
from scoreboard.steps import EPS, LR, step

Turn = Callable[[str, st.SparseTable, Callable[[Any], object], Any, Any], list[list[float]]]


@contextmanager
def turns() -> Iterator[Turn]:
    """A function that times the same batches on both sides, and checks the rows afterwards."""
    python = os.environ.get("TFRA_PYTHON", "")
    if not os.path.isfile(python):
        raise ModuleNotFoundError(name="TFRA_PYTHON to name a Python with TFRA")
    command = [python, Path(__file__).with_name("worker.py"), str(st.get_num_threads())]
    settings = {"TF_USE_LEGACY_KERAS": "1", "TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONPATH": ""}
    pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with (
        tempfile.TemporaryDirectory() as folder,
        open(Path(folder, "log"), "w+") as log,
        subprocess.Popen(
            command, env=os.environ | settings, text=True, stderr=log, **pipes
        ) as peer,
    ):

        def turn(call: str, table: st.SparseTable, ours: Any, batches: Any, rows: Any) -> Any:
            path = str(Path(folder, "arrays.npz"))
            np.savez(path, batches=batches, rows=rows)
            print(json.dumps([call, not len(table), path]), file=peer.stdin, flush=True)
            answer = next((line for line in peer.stdout if line.startswith("seconds")), None)
            if answer is None:
                raise RuntimeError(f"TFRA failed:\n{Path(log.name).read_text()[-3000:]}")
            times = time_each(ours, batches)
            np.testing.assert_allclose(table[batches[-1]], np.load(path)["rows"], atol=1e-3)
            return times, json.loads(answer.removeprefix("seconds"))

        yield turn


def grow(turn: Turn, table: st.SparseTable, keys: Any, rows: Any) -> Any:
    return turn("set", table, lambda batch: table.set(batch, rows), keys.reshape(-1, BATCH), rows)


@contest("set from empty, growing", "TFRA", 10)
def growing() -> Iterator[Case]:
    keys = random_keys(ROWS // BATCH * BATCH)
    for width in WIDTHS:
        totals = []
        for _ in range(TURNS):
            with turns() as turn:
                warm_memory(ROWS * width * 24)
                times = grow(turn, st.SparseTable(width), keys, random_rows(BATCH, width))
            totals.append(np.sum(times, axis=1))
        yield Case(f"width {width}", *np.median(totals, axis=0) / len(keys))


def on_full_tables(call: str) -> Iterator[Case]:
    keys = random_keys(ROWS // BATCH * BATCH)
    for width in WIDTHS:
        table = st.EmbeddingTable(width, optimizer=st.optim.Adagrad(LR, eps=EPS))
        rows = random_rows(BATCH, width)
        ours = partial(step, table, rows) if call == "step" else table.lookup
        with turns() as turn:
            grow(turn, table, keys, rows)
            turn(call, table, ours, keys.reshape(-1, BATCH), rows)  # TFRA makes its state now
            for draw in DRAWS:
                times = []
                for _ in range(TURNS):
                    batches = np.stack([keys[draw_rows(draw, len(keys))] for _ in range(REPEATS)])
                    times.append(np.array(turn(call, table, ours, batches, rows))[:, WARM_UP:])
                medians = (statistics.median(side) / BATCH for side in np.hstack(times))
                yield Case(f"width {width}, {draw}", *medians)


contest("lookup", "TFRA", 10)(partial(on_full_tables, "lookup"))
contest("step, Adagrad", "TFRA", 10)(partial(on_full_tables, "step"))
