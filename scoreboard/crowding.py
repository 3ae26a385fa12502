"""A machine that is not idle, as when a DataLoader's workers run beside the training loop."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product

import sparsetable as st
from asv_benchmarks.workload import BATCH, ROWS, filled, key_batches, random_keys, random_rows
from scoreboard.contest import TURNS, Case, contest
from scoreboard.steps import LR, step

SECONDS = 0.6  # of one turn: many of the scheduler's


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.enter_context(spinner)
            stack.callback(spinner.kill)
        yield


@contest("step beside busy processes", "our step on one thread", 1 / 1.3)
def crowded() -> Iterator[Case]:
    keys, default = random_keys(ROWS // 4), st.get_num_threads()
    table = filled(st.EmbeddingTable(32, optimizer=st.optim.Adagrad(LR)), keys)
    for busy, size in product((default, 4 * default), (BATCH // 32, BATCH // 8, BATCH)):
        batches, grad = key_batches(keys, "zipf", size), random_rows(size, 32)
        # Means, since a median would leave out the stalls.
        seconds, steps = [0.0, 0.0], [0, 0]
        with busy_processes(busy):
            for _, (side, threads) in product(range(TURNS), enumerate([default, 1])):
                st.set_num_threads(threads)
                start = time.perf_counter()
                while (elapsed := time.perf_counter() - start) < SECONDS:
                    step(table, grad, next(batches))
                    steps[side] += 1
                seconds[side] += elapsed
        st.set_num_threads(default)
        means = (total / (count * size) for total, count in zip(seconds, steps, strict=True))
        yield Case(f"{busy} processes, batch {size:,}", *means)
