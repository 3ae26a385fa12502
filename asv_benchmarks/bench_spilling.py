"""A table that keeps a tenth of its rows in memory, and the rest on disk."""

from pathlib import Path
from tempfile import TemporaryDirectory

import sparsetable as st

from .workload import BATCH, ROWS, filled, key_batches, random_keys, random_rows

WIDTH = 64


class Spilled:
    def setup(self) -> None:
        if not hasattr(st.SparseTable, "cache_rows"):
            raise NotImplementedError("an older commit")
        self.keys, self.directory = random_keys(ROWS), TemporaryDirectory()
        self.tiers = {"cache_rows": ROWS // 10, "spill": self.directory.name}
        self.table, self.gradient = self.new_table(), random_rows(BATCH, WIDTH)
        self.batches = key_batches(self.keys, "zipf")
        self.cached = key_batches(self.keys[-ROWS // 20 :], "zipf")
        self.table.save(Path(self.directory.name, "saved"))

    def teardown(self) -> None:
        self.directory.cleanup()

    def new_table(self) -> st.EmbeddingTable:
        optimizer = st.optim.RowwiseAdagrad()
        return filled(st.EmbeddingTable(WIDTH, optimizer=optimizer, **self.tiers), self.keys)

    def time_step(self) -> None:
        self.table.lookup(keys := next(self.batches))
        self.table.update(keys, self.gradient)

    def time_cached_step(self) -> None:
        self.table.lookup(keys := next(self.cached))
        self.table.update(keys, self.gradient)

    def time_fill(self) -> None:
        self.new_table()

    def time_save(self) -> None:
        self.table.save(Path(self.directory.name, "saved"))

    def time_load(self) -> None:
        st.load(Path(self.directory.name, "saved"), **self.tiers)

    def track_bytes_a_row(self) -> float:
        return self.table.nbytes / ROWS
