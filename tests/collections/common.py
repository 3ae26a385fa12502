"""A collection with every kind of feature, and the same work done table by table."""

from itertools import pairwise

import numpy as np

import sparsetable as st
from tests.gpu.devices import to_host

FEATURES = {
    "item": "item",
    "city": "city",
    "history": st.Feature("item", mode="mean"),
    "tags": st.Feature("tag", mode="max"),
    "words": st.Feature("word", mode="mean"),
    "query": "word",
}
WIDTHS = {"item": 16, "city": 3, "tag": 5, "word": 1}


def new_tables(new=st.EmbeddingTable, **settings):
    settings = {"optimizer": st.optim.Adagrad(0.1), **settings}
    return {name: new(w, seed=w, **settings) for name, w in WIDTHS.items()}


def new_collection(**settings):
    return st.TableCollection(new_tables(**settings), FEATURES)


def draw(seed, samples=40, keys=60):
    """Each feature's (keys, offsets, weights)."""
    rng, batch = np.random.default_rng(seed), {}
    for name in FEATURES:
        lengths = np.ones(samples, int) if name in ("item", "city") else rng.integers(0, 5, samples)
        own = rng.zipf(1.3, lengths.sum()) % keys - 1
        weights = rng.random(len(own), np.float32) if name in ("history", "query") else None
        batch[name] = own, np.append(0, lengths.cumsum()), weights
    return batch


def gradient(seed, samples=40, width=42):
    return np.random.default_rng([seed, 1]).standard_normal((samples, width), np.float32)


def modes(features):
    return {n: st.Feature(f) if isinstance(f, str) else f for n, f in features.items()}


def pool_apart(tables, batch, features=FEATURES):
    parts = []
    for name, feature in modes(features).items():
        keys, offsets, weights = batch[name]
        parts.append(tables[feature.table].pool(keys, offsets, mode=feature.mode, weights=weights))
    return np.concatenate(to_host(parts), axis=1)


def key_gradients(table, keys, offsets, weights, mode, grad):
    """Each key's share of its bag's gradient, in plain NumPy."""
    rows, is_key = np.zeros((len(keys), grad.shape[1]), grad.dtype), keys != table.padding_key
    weights = (np.ones(len(keys)) if weights is None else weights).astype(grad.dtype) * is_key
    for bag, (start, stop) in enumerate(pairwise(offsets)):
        at = start + np.flatnonzero(is_key[start:stop])
        if mode == "max" and len(at):
            rows[at[to_host(table[keys[at]]).argmax(0)], np.arange(grad.shape[1])] = grad[bag]
        elif len(at):
            total = weights[at].astype(float).cumsum()[-1] if mode == "mean" else 1
            rows[at] = weights[at, None] * (grad[bag] / grad.dtype.type(total))
    return rows


def update_apart(tables, batch, grad, features=FEATURES):
    """One `update` of each table, with the keys of its features in their order."""
    terms, start = {}, 0
    for name, feature in modes(features).items():
        table = tables[feature.table]
        own = grad[:, start : (start := start + table.dim)]
        own = own.astype("float64" if table.dtype == "float64" else "float32")
        rows = key_gradients(table, *batch[name], feature.mode, own)
        terms.setdefault(feature.table, []).append((batch[name][0], rows))
    for name, parts in terms.items():
        tables[name].update(*map(np.concatenate, zip(*parts, strict=True)))


def train(tables, steps, samples=40):
    for step in range(steps) if isinstance(steps, int) else steps:
        tables.update_pooled(draw(step, samples), gradient(step, samples))
    return tables
