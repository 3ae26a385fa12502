"""26 features in one call, through NumPy and through PyTorch."""

from itertools import cycle

import numpy as np

import sparsetable as st

from .workload import BATCH, FEATURE_ROWS, MIXED_WIDTHS, draw_rows, extra, random_keys, random_rows


class Collection:
    params = (["SGD", "Adagrad"], [1, 128, BATCH // 32], [1, 8])
    param_names = ("optimizer", "samples", "bag")

    def setup(self, optimizer, samples, bag):
        if not hasattr(st, "TableCollection"):
            raise NotImplementedError("this commit has no collections")
        keys = {f"f{number}": random_keys(rows) for number, rows in enumerate(FEATURE_ROWS)}
        rule = getattr(st.optim, optimizer)(0.01)
        tables = [st.EmbeddingTable(width, optimizer=rule) for width in MIXED_WIDTHS]
        self.tables = st.TableCollection(dict(zip(keys, tables, strict=True)))
        for name, own in keys.items():
            self.tables[name].insert(own)

        def draw(own):
            return np.reshape(own[draw_rows("zipf", len(own), samples * bag)], (samples, bag))

        self.batches = cycle([{name: draw(own) for name, own in keys.items()} for _ in range(16)])
        self.grad = random_rows(samples, self.tables.dim)

    def time_pool(self, *_):
        self.tables.pool(next(self.batches))

    def time_update_pooled(self, *_):
        self.tables.update_pooled(next(self.batches), self.grad)


class Layer:
    params, param_names = Collection.params, Collection.param_names

    def setup(self, *params):
        self.torch, adapter = extra("torch"), extra("sparsetable.torch")
        Collection.setup(self, *params)
        self.layer = adapter.EmbeddingBagCollection(self.tables)
        self.optimizer = adapter.SparseOptimizer(self.layer)
        self.grad = self.torch.from_numpy(self.grad)

    def time_forward(self, *_):
        with self.torch.no_grad():
            self.layer(next(self.batches))

    def time_step(self, *_):
        self.layer(next(self.batches)).backward(self.grad)
        self.optimizer.step()
