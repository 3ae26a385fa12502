"""Running a function on ranks of one thread each, over gloo on loopback."""

import os
import pickle
import sys
import tempfile
from pathlib import Path


def _run(rank, size, folder, work):
    import torch
    import torch.distributed as dist

    import sparsetable as st

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1), st.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    Path(folder, str(rank)).write_bytes(pickle.dumps(work()))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(size, work):
    """What `work()` returns on each."""
    import torch

    # The ranks import this package, which asv finds without the path.
    if (root := str(Path(__file__).parent.parent)) not in sys.path:
        sys.path.append(root)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run, (size, folder, work), nprocs=size)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
