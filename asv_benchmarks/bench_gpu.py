"""A table on a GPU, with its inputs there already. Each time runs until the GPU has finished."""

from itertools import cycle

import sparsetable as st

from .workload import (
    BAG,
    DRAWS,
    GPU_BATCH,
    GPU_ROWS,
    GPU_WIDTH,
    draw_rows,
    filled,
    random_keys,
    random_rows,
)


class Gpu:
    params = (["SGD", "Adagrad"], DRAWS)
    param_names = ("optimizer", "draw")
    timeout = 600

    def setup(self, optimizer, draw):
        optimizer = getattr(st.optim, optimizer)(0.01)
        try:
            self.table = st.EmbeddingTable(GPU_WIDTH, optimizer=optimizer, device="cuda")
        except (ImportError, RuntimeError) as error:
            raise NotImplementedError("needs CuPy and a GPU") from error
        import cupy

        keys = random_keys(GPU_ROWS)
        filled(self.table, keys)
        batches = [cupy.asarray(keys[draw_rows(draw, GPU_ROWS, GPU_BATCH)]) for _ in range(8)]
        self.batches, self.grad = cycle(batches), cupy.asarray(random_rows(GPU_BATCH, GPU_WIDTH))
        self.finish = cupy.cuda.get_current_stream().synchronize
        self.finish()

    def time_index(self, *_):
        self.table.index(next(self.batches))
        self.finish()

    def time_lookup(self, *_):
        self.table.lookup(next(self.batches))
        self.finish()

    def time_pool(self, *_):
        self.table.pool(next(self.batches).reshape(-1, BAG))
        self.finish()

    def time_step(self, *_):
        self.table.lookup(keys := next(self.batches))
        self.table.update(keys, self.grad)
        self.finish()

    def track_bytes_a_row(self, *_):
        return self.table.nbytes / len(self.table)

    track_bytes_a_row.unit = "bytes"
