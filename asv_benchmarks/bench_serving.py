"""Quantized tables: making, reading and publishing them, and their frozen layers."""

from tempfile import TemporaryDirectory

import numpy as np

import sparsetable as st

from .workload import BAG, BATCH, ROWS, WIDTHS, extra, filled, key_batches, random_keys


class Quantized:
    params = (["qint8", "qint4"], WIDTHS)
    param_names = ("dtype", "width")

    def setup(self, dtype, width):
        if not hasattr(st.SparseTable, "astype"):
            raise NotImplementedError("this commit has no quantized tables")
        keys, self.directory = random_keys(ROWS), TemporaryDirectory()
        self.table = filled(st.EmbeddingTable(width), keys)
        self.small, self.batches = self.table.astype(dtype), key_batches(keys, "zipf")
        self.offsets = np.arange(0, BATCH + 1, BAG)

    def teardown(self, *_):
        self.directory.cleanup()

    def time_astype(self, dtype, _):
        self.table.astype(dtype)

    def time_save(self, dtype, _):
        self.table.save(self.directory.name, dtype=dtype)

    def time_lookup(self, *_):
        self.small.lookup(next(self.batches))

    def time_pool(self, *_):
        self.small.pool(next(self.batches), self.offsets)


class Frozen:
    params, param_names, teardown = Quantized.params, Quantized.param_names, Quantized.teardown

    def setup(self, *params):
        self.torch, self.adapter = extra("torch"), extra("sparsetable.torch")
        Quantized.setup(self, *params)
        self.layer = self.adapter.EmbeddingBag(table=self.small)
        self.plain = self.adapter.freeze(self.layer, missing="zeros")

    def time_freeze(self, *_):
        self.adapter.freeze(self.layer, missing="zeros")

    def time_forward(self, *_):
        self.plain(self.torch.from_numpy(next(self.batches).reshape(-1, BAG)))
