"""A table on two shards. It starts Ray on loopback, so they share this machine's cores."""

import pickle
import statistics
import time
from importlib.util import find_spec

import sparsetable as st

from .workload import BAG, BATCH, DRAWS, ROWS, filled, key_batches, random_keys, random_rows

WIDTH = 64
COMPUTE_SECONDS = 0.03


class Shards:
    params = (DRAWS,)
    param_names = ("draw",)
    timeout = 300

    def setup(self, draw):
        if find_spec("ray") is None:
            raise NotImplementedError("needs ray")
        from sparsetable.distributed import ShardedTable

        keys = random_keys(ROWS)
        self.table = filled(ShardedTable(WIDTH, optimizer=st.optim.RowwiseAdagrad(0.01)), keys)
        self.batches, self.grad = key_batches(keys, draw), random_rows(BATCH, WIDTH)

    def teardown(self, draw):
        self.table.close()

    def time_step(self, draw):
        keys = next(self.batches)
        self.table.lookup(keys)
        self.table.update(keys, self.grad)

    def time_small_step(self, draw):
        keys = next(self.batches)[:64]
        self.table.lookup(keys)
        self.table.update(keys, self.grad[:64])

    def time_pooled_step(self, draw):
        keys = next(self.batches).reshape(-1, BAG)
        self.table.pool(keys)
        self.table.update_pooled(keys, self.grad[: len(keys)])

    def track_share_of_a_lookup_that_prefetch_hides(self, draw):
        """Behind a computation that leaves the CPUs free, as one on an accelerator does."""
        plain, prefetched = [], []
        for _ in range(min(BATCH // 256, 40)):
            plain.append(timed(self.table.lookup, next(self.batches))[1])
            rows, starting = timed(self.table.prefetch, next(self.batches))
            time.sleep(COMPUTE_SECONDS)
            prefetched.append(starting + timed(rows.result)[1])
        return 1 - statistics.median(prefetched) / statistics.median(plain)

    def track_bytes_a_row(self, draw):
        return self.table.nbytes / len(self.table)

    def track_bytes_a_step(self, draw):
        """What a lookup and an update send and receive, without Ray's own headers."""
        from unittest.mock import patch

        from sparsetable._shards.calls import Round

        result, sizes = Round._result, []

        def measured(calls, shard):
            answer = result(calls, shard)
            sizes.append(len(pickle.dumps((calls._arguments[shard], answer))))
            return answer

        with patch.object(Round, "_result", measured):
            self.time_step(draw)
        return sum(sizes)

    track_share_of_a_lookup_that_prefetch_hides.unit = "share"
    track_bytes_a_row.unit = track_bytes_a_step.unit = "bytes"


def timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start
