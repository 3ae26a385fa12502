"""One of two ranks. At the stated point it prints a line, and waits for one in answer."""

import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import sparsetable as st
from sparsetable._checkpoint.folder import File
from sparsetable.torch import Embedding, SparseOptimizer, save, shard

TIMEOUT, STEPS, STEP_OF_FAULT = 15, 6, 3


def new_layer():
    return Embedding(16, optimizer=st.optim.Adam(0.01), seed=0)


def loss_of(layer, step, rank):
    return (layer(np.random.default_rng([step, rank]).integers(0, 5000, 2000)) - 1).square().sum()


def pausing(owner, name, calls):
    """Pause before this call of a function."""
    function, numbers = getattr(owner, name), iter(range(1, sys.maxsize))

    def paused(*arguments):
        if next(numbers) == calls:
            input("paused\n")
        return function(*arguments)

    mock.patch.object(owner, name, paused).start()


def main(rank, folder, point):
    store, timeout = dist.FileStore(str(folder / "store"), 2), timedelta(seconds=200)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    optimizer = SparseOptimizer(layer := shard(new_layer()))
    dist.group.WORLD.set_timeout(timedelta(seconds=TIMEOUT))
    for step in range(STEPS):
        loss_of(layer, step, rank).backward()
        if (step, point) == (STEP_OF_FAULT, "step"):  # when the gradients have been sent
            pausing(dist, "all_to_all_single", 2)
        if (step, point) == (STEP_OF_FAULT, "save"):  # when some of its files are written
            pausing(File, "sync", 2)
        optimizer.step()
        save(folder / "run", layer, optimizer, incremental=True, metadata=step + 1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
