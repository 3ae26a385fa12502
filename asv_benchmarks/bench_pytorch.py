"""Forward, backward and step through sparsetable.torch."""

from importlib.util import find_spec

import sparsetable as st

from .workload import BAG, BATCH, ROWS, filled, key_batches, random_keys, random_rows

WIDTH = 64


class Training:
    params = (["Embedding", "EmbeddingBag"], ["SGD", "Adam"], [256, BATCH])
    param_names = ("layer", "optimizer", "batch")

    def setup(self, layer, optimizer, batch):
        if find_spec("torch") is None:
            raise NotImplementedError("needs torch")
        import torch

        import sparsetable.torch

        self.layer = getattr(sparsetable.torch, layer)(
            WIDTH, optimizer=getattr(st.optim, optimizer)(0.01)
        )
        self.optimizer = sparsetable.torch.SparseOptimizer(self.layer)
        keys, shape = random_keys(ROWS), (batch,) if layer == "Embedding" else (batch // BAG, BAG)
        filled(self.layer.table, keys)
        self.batches = (torch.from_numpy(b).view(shape) for b in key_batches(keys, "zipf", batch))
        self.grad = torch.from_numpy(random_rows(shape[0], WIDTH))

    def backward(self):
        self.layer(next(self.batches)).backward(self.grad)

    def time_forward(self, *_):
        self.layer(next(self.batches))

    def time_step(self, *_):
        self.backward()
        self.optimizer.step()

    def time_clipped_step(self, *_):
        self.backward()
        self.optimizer.clip_grad_norm_(1.0)
        self.optimizer.step()

    def time_step_after_8_backwards(self, *_):
        for _ in range(8):
            self.backward()
        self.optimizer.step()
