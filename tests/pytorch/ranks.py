"""Two ranks on loopback. Starting them is slow, so each launch runs many cases."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist


def _run(rank, work, folder):
    # Frameworks read these, and then find the process group made already.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(str(folder / "store"), 2), timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    torch.save(work(rank, folder), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def on_two_ranks(work, folder):
    """What `work(rank, folder)` returns on each."""
    torch.multiprocessing.spawn(_run, (work, folder), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]
