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
    """Our rows train by `optimizer`, and all else by SGD; or all by `follow(parameters)`."""

    def __init__(self, optimizer=None, mode=None, padding=None, follow=None, **settings):
        torch.manual_seed(0)
        key = None if padding is None else int(KEYS[padding])
        bag = {} if mode is None else {"mode": mode, **settings}
        self.ours = new_net(optimizer, EmbeddingBag if bag else Embedding, padding_idx=key, **bag)
        self.table = self.ours.layer.table
        if follow is not None:
            self.table.optimizer = None
            self.ours.layer = type(self.ours.layer)(table=self.table, **bag)
        layer = (nn.EmbeddingBag if bag else nn.Embedding).from_pretrained(
            torch.from_numpy(self.table[KEYS]), freeze=False, padding_idx=padding, **bag
        )
        self.theirs = Net(layer)
        self.theirs.head = copy.deepcopy(self.ours.head)
        if follow is None:
            _, self.our_optimizer = with_optimizer(self.ours)
            self.their_optimizer = torch.optim.SGD(self.theirs.parameters(), lr=LR)
        else:
            self.our_optimizer = follow(self.ours.parameters())
            self.their_optimizer = follow(self.theirs.parameters())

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


def every_row(step):
    """Each row once, shuffled: a lazy optimizer then does what a dense one does."""
    return torch.from_numpy(np.random.default_rng(step).permutation(len(KEYS))).view(-1, 3)
