"""SparseTable and keys."""

import pickle
import time
from typing import Any

import numpy as np

import sparsetable as st

from .workload import (
    BATCH,
    DRAWS,
    ROWS,
    WIDTHS,
    extra,
    filled,
    in_batches,
    key_batches,
    random_keys,
    random_rows,
    warm_memory,
)


class Batches:
    params, param_names = (WIDTHS, DRAWS), ("width", "draw")

    def setup(self, width: int, draw: str) -> None:
        keys = random_keys(ROWS)
        self.table = filled(st.SparseTable(width), keys)
        self.batches, self.rows = key_batches(keys, draw), random_rows(BATCH, width)

    def time_index(self, *_: Any) -> None:
        self.table.index(next(self.batches))

    def time_has_key(self, *_: Any) -> None:
        self.table.has_key(next(self.batches))

    def time_get(self, *_: Any) -> None:
        self.table.get(next(self.batches))

    def time_get_with_default(self, *_: Any) -> None:
        self.table.get(next(self.batches), 1.5)

    def time_get_into(self, *_: Any) -> None:
        self.table.get_into(next(self.batches), self.rows)

    def time_set(self, *_: Any) -> None:
        self.table.set(next(self.batches), self.rows)

    def time_add(self, *_: Any) -> None:
        self.table.add(next(self.batches), self.rows)

    def time_erase_and_set(self, *_: Any) -> None:
        keys = next(self.batches)
        self.table.erase(keys)
        self.table.set(keys, self.rows)


class AwkwardKeys:
    params, param_names = ("sequential", "high bits", "absent", "hot", "int32", "list"), ("keys",)

    def setup(self, kind: str) -> None:
        keys = np.arange(ROWS) << (40 if kind == "high bits" else 0)
        self.table = filled(st.SparseTable(1), keys)
        forms: dict[str, Any] = {
            "absent": lambda: -1 - keys,
            "hot": lambda: np.where(keys % 10, 0, keys),
            "int32": lambda: keys.astype(np.int32),
        }
        self.batches = key_batches(forms.get(kind, lambda: keys)(), "uniform")
        if kind == "list":
            self.batches = iter(next(self.batches).tolist, None)

    def time_index(self, _: str) -> None:
        self.table.index(next(self.batches))

    def time_add(self, _: str) -> None:
        self.table.add(next(self.batches), 1)


class SmallCalls:
    def setup(self) -> None:
        keys = random_keys(ROWS // 4)
        self.table = filled(st.SparseTable(16), keys)
        self.key, self.sixteen = int(keys[0]), keys[:16]

    def time_contains(self) -> None:
        _ = self.key in self.table

    def time_get_one(self) -> None:
        self.table[self.key]

    def time_set_one(self) -> None:
        self.table[self.key] = 1.0

    def time_get_sixteen(self) -> None:
        self.table[self.sixteen]


class Growth:
    params, param_names = (1, *WIDTHS), ("width",)
    number = 1

    def setup(self, width: int) -> None:
        self.keys = random_keys(ROWS)

    def time_from_empty(self, width: int) -> None:
        filled(st.SparseTable(width), self.keys)

    def time_one_batch_from_empty(self, width: int) -> None:
        st.SparseTable(width).set(self.keys[:BATCH], 1)

    def time_reserved(self, width: int) -> None:
        filled(st.SparseTable(width, capacity=ROWS), self.keys)

    def peakmem_from_empty(self, width: int) -> None:
        filled(st.SparseTable(width), self.keys)

    def track_bytes_a_row_beyond_values(self, width: int) -> float:
        return filled(st.SparseTable(width), self.keys).nbytes / ROWS - 4 * width

    def track_slowest_set_over_median(self, width: int) -> float:
        warm_memory(ROWS * (4 * width + 32))
        table, ends = st.SparseTable(width), [time.perf_counter()]
        for batch in in_batches(self.keys):
            table.set(batch, 1)
            ends.append(time.perf_counter())
        return float(np.diff(ends).max() / np.median(np.diff(ends)))


class WholeTable:
    def setup(self) -> None:
        self.table = filled(st.SparseTable(16), random_keys(ROWS // 4))

    def time_copy(self) -> None:
        self.table.copy()

    def time_pickle(self) -> None:
        pickle.loads(pickle.dumps(self.table, protocol=5))

    def time_keys_and_values(self) -> None:
        self.table.keys()
        self.table.values()

    def time_iter(self) -> None:
        list(self.table)

    def time_iter_batches(self) -> None:
        list(self.table.iter_batches(BATCH))

    def time_through_selected_rows(self) -> None:
        st.SparseTable.from_selected_rows(self.table.to_selected_rows())

    def time_reserve_and_shrink(self) -> None:
        self.table.reserve(4 * len(self.table))
        self.table.shrink()

    def peakmem_copy(self) -> None:
        self.table.copy()


class HashKeys:
    params = "integers", "decimal text", "text", "long text", "NumPy", "Arrow", "categorical"
    param_names = ("values",)

    def setup(self, kind: str) -> None:
        self.values: Any = random_keys(BATCH)
        if kind != "integers":
            form = {"decimal text": "{0}", "long text": 16 * "item_{0}"}.get(kind, "user_{0}")
            texts = [form.format(value) for value in self.values]
            self.values = np.array(texts, str if kind == "NumPy" else object)
        if kind == "Arrow":
            self.values = extra("pyarrow").array(self.values)
        elif kind == "categorical":
            self.values = extra("pandas").Categorical(np.resize(self.values[:100], BATCH))

    def time_hash_keys(self, _: str) -> None:
        st.hash_keys(self.values, salt="user")
