"""Ranks on loopback. Starting them is slow, so each launch runs many cases."""

import os
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist


def _run(rank, size, work, folder, last):
    # Frameworks read these, and then find the process group made already.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(str(folder / "store"), size), timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    torch.save(results := work(rank, folder), folder / f"{rank}.pt")
    dist.barrier()
    if last is None:
        dist.destroy_process_group()
    else:
        torch.save(results | last(rank), folder / f"{rank}.pt")
        os._exit(0)


def on_ranks(size, work, folder, last=None):
    """What `work(rank, folder)` returns on each; and `last(rank)`, which may break the group."""
    torch.multiprocessing.spawn(_run, (size, work, folder, last), nprocs=size)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(size)]


def on_two_ranks(work, folder):
    return on_ranks(2, work, folder)


@contextmanager
def as_one_rank():
    """This process is the only one."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
