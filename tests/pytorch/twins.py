"""Two equal models: one on a table, and one on torch's own layer, which is given row numbers."""

import copy

import numpy as np
import torch
from torch import nn

import sparsetable as st
from sparsetable.torch import Embedding, EmbeddingBag, SparseOptimizer
from tests.helpers import EDGE_KEYS

KEYS = torch.tensor([*EDGE_KEYS, *range(10**15, 10**15 + 22)])  # row i of torch's layer is KEYS[i]
WIDTH, LR = 6, 0.1


class Net(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(WIDTH, 1, dtype=next(layer.parameters()).dtype)

    def forward(self, ids, *more):
        return self.head(self.layer(ids, *more).tanh()).squeeze(-1)


def new_net(optimizer=None, kind=Embedding, **settings):
    optimizer = optimizer or st.optim.SGD(LR)
    return Net(kind(WIDTH, optimizer=optimizer, init=st.init.Normal(std=1), **settings))


def with_optimizer(model, dense=torch.optim.SGD):
    return model, SparseOptimizer(model, dense=dense(model.parameters(), lr=LR))


def draw(step, shape=(5, 3)):
    return torch.from_numpy(np.random.default_rng(step).integers(0, len(KEYS), shape))


def loss_of(model, *inputs):
    return (model(*inputs) - 1).square().mean()


def fit(model, optimizer, steps):
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        loss_of(model, KEYS[draw(step)]).backward()
        optimizer.step()
    return model


class Twins:
    """Ours trains by `optimizer` and the reference by `rule`; both heads by SGD."""

    def __init__(self, optimizer=None, mode=None, padding=None, **settings):
        torch.manual_seed(0)
        key = None if padding is None else int(KEYS[padding])
        bag = {} if mode is None else {"mode": mode, **settings}
        self.ours = new_net(optimizer, EmbeddingBag if bag else Embedding, padding_idx=key, **bag)
        self.table = self.ours.layer.table
        layer = (nn.EmbeddingBag if bag else nn.Embedding).from_pretrained(
            torch.from_numpy(self.table[KEYS]), freeze=False, padding_idx=padding, **bag
        )
        self.theirs = Net(layer)
        self.theirs.head = copy.deepcopy(self.ours.head)
        _, self.our_optimizer = with_optimizer(self.ours)
        self.their_optimizer = torch.optim.SGD(self.theirs.parameters(), lr=LR)

    def run(self, loop, **tolerance):
        """Both get `loop(model, optimizer, ids)`, where ids(rows) names rows as that side does."""
        first = self.table[KEYS]
        ours = loop(self.ours, self.our_optimizer, lambda rows: KEYS[rows])
        theirs = loop(self.theirs, self.their_optimizer, lambda rows: rows)
        if ours is not None:
            torch.testing.assert_close(ours, theirs, **tolerance)
        rows = torch.from_numpy(self.table[KEYS])
        torch.testing.assert_close(rows, self.theirs.layer.weight.detach(), **tolerance)
        torch.testing.assert_close(self.ours.head.weight, self.theirs.head.weight, **tolerance)
        assert (self.table[KEYS] != first).any()
