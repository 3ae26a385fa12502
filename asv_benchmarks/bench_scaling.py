"""What limits a call on many cores: the share of its work that one thread does alone."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

import sparsetable as st
from sparsetable._store.cpu.threads import parallel_seconds

from .workload import BAG, BATCH, ROWS, filled, key_batches, random_keys, random_rows

CALLS: dict[str, Callable[[Any, Any, Any], object]] = {
    "index": lambda table, keys, rows: table.index(keys),
    "lookup": lambda table, keys, rows: table.lookup(keys),
    "pool": lambda table, keys, rows: table.pool(keys.reshape(-1, BAG)),
    "set": lambda table, keys, rows: table.set(keys, rows),
    "set, new keys": lambda table, keys, rows: table.set(keys + len(table), rows),
    "add": lambda table, keys, rows: table.add(keys, rows),
    "update": lambda table, keys, rows: table.update(keys, rows),
    "update, new keys": lambda table, keys, rows: table.update(keys + len(table), rows),
    "update_pooled": lambda table, keys, rows: table.update_pooled(
        keys.reshape(-1, BAG), rows[: BATCH // BAG]
    ),
    "erase": lambda table, keys, rows: table.erase(keys),
    "merge": lambda table, keys, rows: st.SelectedRows(keys, rows).merge(),
}


class SerialShare:
    params, param_names, unit = list(CALLS), ("call",), "%"

    def setup(self, _: str) -> None:
        keys = random_keys(ROWS)
        self.table = filled(st.EmbeddingTable(64, optimizer=st.optim.Adagrad()), keys)
        self.batches, self.rows = key_batches(keys, "uniform"), random_rows(BATCH, 64)

    def track_serial_share(self, call: str) -> float:
        shares = []
        for _ in range(15):
            keys, shared, start = next(self.batches), parallel_seconds(), time.perf_counter()
            CALLS[call](self.table, keys, self.rows)
            whole, shared = time.perf_counter() - start, parallel_seconds() - shared
            shares.append((whole - shared) / (whole + shared * (st.get_num_threads() - 1)))
        return 100 * float(np.median(shares))
