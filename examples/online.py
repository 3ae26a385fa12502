"""Train for ever in bounded memory, and serve from another process.

A trainer follows a generated stream of clicks whose ids drift, and ships deltas to a folder. A
server follows the folder with refresh(). Halfway, the trainer is killed. A new one resumes at the
stream offset in the checkpoint's metadata, and ends with the same bits as a run never stopped.
"""

import argparse
import multiprocessing
import tempfile
import time
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import sparsetable as st

WIDTH, BATCH, MAX_ROWS, SAVE_EVERY = 8, 8192, 20_000, 25
# What each id really likes. Reading makes no rows, so this table stays empty.
TASTES = st.EmbeddingTable(WIDTH, init=st.init.Normal(std=1), seed=1)


class Clicks(NamedTuple):
    ids: NDArray[np.int64]
    contexts: NDArray[np.float32]
    clicked: NDArray[np.bool_]


def chance(table: st.SparseTable, ids: Any, contexts: Any) -> Any:
    return 1 / (1 + np.exp(-np.einsum("ij,ij->i", table[ids], contexts)))


def stream(offset: int) -> Clicks:
    """The batch at an offset. The popular ids move on, and a fifth of all ids come only once."""
    rng = np.random.default_rng(offset)
    ids = 100 * offset - rng.geometric(1 / 3000, BATCH)
    ids[: BATCH // 5] = rng.integers(2**40, 2**63, BATCH // 5)
    contexts = rng.standard_normal((BATCH, WIDTH), np.float32)
    return Clicks(ids, contexts, rng.random(BATCH) < chance(TASTES, ids, contexts))


def new_table() -> st.EmbeddingTable:
    optimizer = st.optim.Adagrad(lr=0.5, initial_accumulator_value=0.5)
    return st.EmbeddingTable(
        WIDTH, optimizer=optimizer, dtype="bfloat16", seed=0, admit_after=2, max_rows=MAX_ROWS
    )


def learn(table: st.EmbeddingTable, offset: int) -> None:
    ids, contexts, clicked = stream(offset)
    table.update(ids, (chance(table, ids, contexts) - clicked)[:, None] * contexts)


def load(folder: Path) -> st.EmbeddingTable:
    table = st.load(folder)
    assert isinstance(table, st.EmbeddingTable)
    return table


def train(folder: Path, steps: int, halfway: Event) -> None:
    table = load(folder)
    print(f"trainer: starts at offset {table.metadata['offset']}", flush=True)
    for offset in range(table.metadata["offset"], steps):
        learn(table, offset)
        if (offset + 1) % SAVE_EVERY == 0 or offset + 1 == steps:
            table.save(folder, incremental=True, metadata={"offset": offset + 1})
        if offset >= steps // 2:
            halfway.set()
    print(f"trainer: done, {table.stats()}", flush=True)


def serve(folder: Path, steps: int) -> None:
    table, offset = load(folder), None
    while offset != steps:
        time.sleep(0.2)
        table.refresh()
        if offset != (offset := table.metadata["offset"]):
            ids, contexts, clicked = stream(offset)  # which the trainer had not seen
            right = np.mean((chance(table, ids, contexts) > 0.5) == clicked)
            print(
                f"server:  offset {offset:4}, {len(table):6,} rows, {right:.1%} right", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps = max(parser.parse_args().steps, 1)
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "clicks")
        new_table().save(folder, metadata={"offset": 0})
        server = processes.Process(target=serve, args=(folder, steps), daemon=True)
        server.start()
        for doomed in True, False:
            halfway = processes.Event()
            trainer = processes.Process(target=train, args=(folder, steps, halfway), daemon=True)
            trainer.start()
            if doomed:
                while trainer.is_alive() and not halfway.wait(0.1):
                    pass
                trainer.kill()
                print("trainer: killed", flush=True)
            trainer.join()
        if trainer.exitcode:
            raise SystemExit("the trainer failed")
        server.join()
        resumed = load(folder)

    unbroken = new_table()
    for offset in range(steps):
        learn(unbroken, offset)
    keys = unbroken.keys()
    same = len(resumed) == len(keys) and np.array_equal(resumed[keys], unbroken[keys])
    print(f"The same bits as a run that was never stopped: {same}")


if __name__ == "__main__":
    main()
