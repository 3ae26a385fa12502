"""EmbeddingTable: reads, steps and bounded tables."""

from typing import Any

import numpy as np

import sparsetable as st

from .workload import BAG, BATCH, DRAWS, ROWS, WIDTHS, filled, key_batches, random_keys, random_rows


class _Trained:
    def prepare(self, width: int, draw: str, optimizer: str = "SGD", **settings: Any) -> None:
        keys, rule = random_keys(ROWS), getattr(st.optim, optimizer)()
        self.table = filled(st.EmbeddingTable(width, optimizer=rule, **settings), keys)
        self.batches, self.grad = key_batches(keys, draw), random_rows(BATCH, width)

    def step(self, keys: Any) -> None:
        self.table.lookup(keys)
        self.table.update(keys, self.grad)


class Lookup(_Trained):
    params, param_names = ((1, 7, *WIDTHS, 100), DRAWS), ("width", "draw")

    def setup(self, width: int, draw: str) -> None:
        self.prepare(width, draw)

    def time_lookup(self, *_: Any) -> None:
        self.table.lookup(next(self.batches))

    def time_lookup_unseen(self, *_: Any) -> None:
        self.table.lookup(~next(self.batches))


class Upkeep(_Trained):
    def setup(self) -> None:
        self.prepare(16, "zipf", "Adam")

    def time_insert(self) -> None:
        self.table.insert(next(self.batches))

    def time_touch(self) -> None:
        self.table.touch(next(self.batches))

    def time_state(self) -> None:
        self.table.state(next(self.batches))

    def time_usage(self) -> None:
        self.table.usage(next(self.batches))

    def time_update_and_expire(self) -> None:
        self.table.update(next(self.batches), self.grad)
        self.table.expire(older_than=2)


class AwkwardSteps(_Trained):
    params, param_names = (1, 7, 100), ("width",)

    def setup(self, width: int) -> None:
        self.prepare(width, "uniform", padding_key=0)
        self.columns = random_rows(BATCH, 2 * width)[:, :width]
        self.weights = random_rows(BATCH // BAG, BAG)

    def time_new_keys(self, _: int) -> None:
        self.step(next(self.batches) + len(self.table))

    def time_sixteen_keys(self, _: int) -> None:
        self.table.update(next(self.batches)[:16], self.grad[:16])

    def time_strided_gradient(self, _: int) -> None:
        self.table.update(next(self.batches), self.columns)

    def time_selected_rows(self, _: int) -> None:
        self.table.update(st.SelectedRows(next(self.batches), self.grad))

    def time_weighted_and_padded_bags(self, _: int) -> None:
        bags = next(self.batches).reshape(-1, BAG) * (self.weights > -1)
        pooled = self.table.pool(bags, weights=self.weights)
        self.table.update_pooled(bags, self.grad[: len(pooled)], weights=self.weights)


class Pool(_Trained):
    params, param_names = (WIDTHS, ("sum", "mean", "max")), ("width", "mode")

    def setup(self, width: int, _: str) -> None:
        self.prepare(width, "zipf")

    def time_pool(self, _: int, mode: str) -> None:
        self.table.pool(next(self.batches).reshape(-1, BAG), mode=mode)

    def time_update_pooled(self, _: int, mode: str) -> None:
        bags = next(self.batches).reshape(-1, BAG)
        self.table.update_pooled(bags, self.grad[: len(bags)], mode=mode)


class Step(_Trained):
    params = WIDTHS, DRAWS, ("SGD", "Adagrad", "RowwiseAdagrad", "Adam", "AdamW", "FTRL")
    param_names = "width", "draw", "optimizer"

    def setup(self, width: int, draw: str, optimizer: str) -> None:
        self.prepare(width, draw, optimizer)

    def time_step(self, *_: Any) -> None:
        self.step(next(self.batches))


class Precision(_Trained):
    params, param_names = ("float16", "bfloat16", "float32", "float64"), ("dtype",)

    def setup(self, dtype: str) -> None:
        self.prepare(64, "zipf", dtype=dtype)
        self.grad = self.grad.astype(self.table.lookup(0).dtype)

    def time_step(self, _: str) -> None:
        self.step(next(self.batches))


class Bounded(_Trained):
    params, param_names = (("lru", "lfu"), (1, 2)), ("evict", "admit_after")

    def setup(self, evict: str, admit_after: int) -> None:
        self.prepare(16, "zipf", max_rows=ROWS, evict=evict, admit_after=admit_after)

    def time_twelve_steps_with_new_keys(self, *_: Any) -> None:
        for _step in range(12):  # only some steps evict
            self.step(np.append(next(self.batches)[BATCH // 5 :], random_keys(BATCH // 5)))

    def peakmem_streaming_new_keys(self, *_: Any) -> None:
        for _step in range(3 * ROWS // BATCH):
            self.step(random_keys(BATCH))

    def track_bytes_a_row_beyond_values(self, *_: Any) -> float:
        self.time_twelve_steps_with_new_keys()
        return self.table.nbytes / ROWS - 4 * 16
