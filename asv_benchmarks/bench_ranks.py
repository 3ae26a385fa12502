"""26 features on two ranks, which share this machine's cores."""

import statistics
import time
from functools import partial

from . import bench_features
from .ranks import on_ranks
from .workload import BATCH, extra


def median_step(samples):
    import torch.distributed as dist

    from sparsetable.torch import shard

    (model := bench_features.Layer()).setup("SGD", samples, 1)
    shard(model.layer)
    for _ in range(dist.get_rank()):  # so that the ranks' batches differ
        next(model.batches)
    times = []
    for _ in range(30):
        start = time.perf_counter()
        model.time_step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class Ranks:
    params, param_names = ([128, BATCH // 32],), ("samples",)
    timeout = 300

    def setup(self, samples):
        if not hasattr(extra("sparsetable.torch"), "shard"):
            raise NotImplementedError("this commit has no shard")

    def track_step(self, samples):
        return on_ranks(2, partial(median_step, samples))[0]

    track_step.unit = "seconds"
