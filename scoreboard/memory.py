"""Memory and growth. These read /proc, so they need Linux."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import sparsetable as st
from asv_benchmarks.workload import (
    BATCH,
    ROWS,
    draw_rows,
    filled,
    random_keys,
    random_rows,
    warm_memory,
)
from scoreboard.contest import gauge, race

WIDTH = 16


def resident(field: str = "VmRSS") -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def growing(table: st.SparseTable, rows: int) -> Iterator[float]:
    """Grow a table a batch at a time, and yield the seconds that each took."""
    for _ in range(rows // BATCH):
        keys, start = random_keys(BATCH), time.perf_counter()
        table.set(keys, 1)
        yield time.perf_counter() - start


def bytes_a_row(kind: type[st.SparseTable], **settings: Any) -> float:
    """The most at any size from ROWS / 4 on."""
    table, limit = kind(WIDTH, **settings), settings.get("max_rows")
    sizes = ((len(table), table.nbytes) for _ in growing(table, 2 * ROWS))
    return max(nbytes / (limit or rows) for rows, nbytes in sizes if rows > ROWS // 4.2) - 4 * WIDTH


def peak_over_final() -> float:
    before, table = resident(), st.SparseTable(WIDTH)
    list(growing(table, ROWS))
    return (resident("VmHWM") - before) / (resident() - before)


def slowest_over_median() -> float:
    warm_memory(10 * ROWS * (4 * WIDTH + 40))
    times = list(growing(st.SparseTable(WIDTH), 10 * ROWS))
    return max(times) / statistics.median(times)


def large_over_small() -> float:
    keys = random_keys(10 * ROWS)
    large, small = (filled(st.EmbeddingTable(WIDTH), part) for part in (keys, keys[:ROWS]))

    def draw() -> tuple[Any, Any]:
        return keys[draw_rows("uniform", len(keys))], keys[draw_rows("uniform")]

    case = race("", large.lookup, small.lookup, draw, BATCH)
    return case.ours / case.peer


def stream_growth() -> float:
    """Resident memory at the end of the stream, over that after its first twentieth."""
    table = st.EmbeddingTable(WIDTH, optimizer=st.optim.Adagrad(), max_rows=ROWS // 4)
    grad, sizes = random_rows(BATCH, WIDTH), []
    for _ in range(25 * ROWS // BATCH):
        table.update(random_keys(BATCH), grad)
        sizes.append(resident())
    return max(sizes) / sizes[len(sizes) // 20]


def empty_kibibytes() -> float:
    before = resident()
    tables = [st.EmbeddingTable(64, optimizer=st.optim.Adam()) for _ in range(1000)]
    return (resident() - before) / len(tables) / 1024


gauge("bytes a row beyond values, SparseTable", 32, "", partial(bytes_a_row, st.SparseTable))
gauge("the same, EmbeddingTable", 40, "", partial(bytes_a_row, st.EmbeddingTable))
gauge("the same, at max_rows", 40, "", partial(bytes_a_row, st.EmbeddingTable, max_rows=ROWS // 4))
gauge("peak resident memory while growing, over the final", 1.15, "×", peak_over_final)
gauge("slowest set while growing to 40M rows, over the median", 10, "×", slowest_over_median)
gauge("time of a lookup at 40M rows, over that at 4M", 1.5, "×", large_over_small)
gauge("resident memory as 100M keys pass through 1M rows", 1.05, "×", stream_growth)
gauge("an empty table, resident", 64, " KiB", empty_kibibytes)
