"""What release 0f99251 stored, and how each thing is trained on and compared.

`make.py` ran this under that release, and the tests run it now. So it uses public names only, and
a change to how it trains or observes needs new files from that release.
"""

import numpy as np
import xxhash

import sparsetable as st

WIDTH, BATCH = 3, 16
BEFORE, AFTER = range(6), range(6, 14)  # the steps up to the save, and after it
PROBES = np.arange(-40, 40) * 1_000_003  # more keys than any step has
SETTINGS = ("seed", "step", "missing", "padding_key", "admit_after", "max_rows", "evict")


def batch(step):
    """Keys and gradients, by integer arithmetic: NumPy's random streams may change."""
    numbers = (np.arange(BATCH * (1 + WIDTH)) + 100 * step + 7) ** 3 % 10_007
    keys = (numbers[:BATCH] % 48) ** 2 // 48 + step - 12  # some are common, and they drift
    return keys * 1_000_003, (numbers[BATCH:].reshape(BATCH, WIDTH) - 5000).astype("f4") / 4999


def train(table, steps):
    for step in steps:
        keys, rows = batch(step)
        if not isinstance(table, st.EmbeddingTable):
            table.add(keys, (100 * rows).astype(table.dtype))
            table.erase(keys[:2])
        elif step % 3:
            table.update(keys, rows)
        else:
            table.update_pooled(keys.reshape(-1, 2), rows[::2], mode="mean")
    return table


def digest(*arrays):
    parts = [f"{a.dtype.name}{a.shape}".encode() + a.tobytes() for a in map(np.asarray, arrays)]
    return xxhash.xxh3_64_hexdigest(b"".join(parts))


def observe(table):
    """All that can be seen of a table: its settings, and a digest of each column."""
    keys = np.sort(table.keys())
    seen = {"type": type(table).__name__, "rows": len(table), "metadata": table.metadata}
    seen |= {"keys in order": digest(table.keys()), "values": digest(table[keys])}
    if isinstance(table, st.EmbeddingTable):
        seen |= {name: getattr(table, name) for name in SETTINGS}
        seen |= {"dtype": table.dtype.name, "optimizer": type(table.optimizer).__name__}
        seen |= {"usage": digest(*table.usage(keys)), "probes": digest(table[PROBES])}
        seen |= {name: digest(column) for name, column in table.state(keys).items()}
    return seen


def record_evictions(table, evicted):
    table.on_evict = lambda keys, rows: evicted.extend(
        zip(keys.tolist(), map(digest, rows), strict=True)
    )


def resume(table):
    """What a table is as loaded, what it evicts as it trains on, and what it is then."""
    loaded, evicted = observe(table), []
    if isinstance(table, st.EmbeddingTable):
        record_evictions(table, evicted)
        if table.optimizer is None:
            table.optimizer = st.optim.Adagrad(0.1)
    trained = observe(train(table, AFTER))
    return {
        "loaded": loaded,
        "trained": trained,
        "evicted": [len(evicted), digest(sorted(evicted))],
    }


def observe_rows(x):
    merged = x.merge()
    return [x.height, digest(x.rows, x.value), digest(merged.rows, merged.value)]


# ---- PyTorch. The dense part has no sums or inexact products, so its bits are the same anywhere.


def new_model(seed):
    import torch

    from sparsetable.torch import Embedding, EmbeddingBag, SparseOptimizer

    items = Embedding(WIDTH, optimizer=st.optim.Adam(0.05), seed=seed, max_rows=14, admit_after=2)
    tags = {"optimizer": st.optim.RowwiseAdagrad(0.1), "dtype": "bfloat16", "padding_idx": 0}
    layers = {
        "item": items,
        "history": EmbeddingBag(table=items.table, mode="mean"),
        "tags": EmbeddingBag(WIDTH, mode="sum", seed=seed + 1, **tags),
        "frozen": Embedding.from_pretrained(PROBES[32:48], batch(seed)[1], seed=seed + 2),
        "dense": torch.nn.ParameterList([torch.ones(BATCH, WIDTH)]),
    }
    model = torch.nn.ModuleDict(layers)
    dense = torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)
    return model, SparseOptimizer(model, dense=dense)


def train_model(model, optimizer, steps):
    import torch

    for step in steps:
        keys, weights = map(torch.from_numpy, batch(step))
        bags = torch.stack([keys, keys.roll(1)], dim=1)
        rows = model["item"](keys) + model["history"](bags) + model["tags"](bags)
        optimizer.zero_grad()
        ((rows + model["frozen"](keys)) * model["dense"][0] * weights).sum().backward()
        optimizer.step()
    return model, optimizer


def observe_model(model):
    tables = {name: observe(model[name].table) for name in ("item", "history", "tags", "frozen")}
    return {**tables, "dense": digest(model["dense"][0].detach())}


def resume_model(model, optimizer):
    loaded, evicted = observe_model(model), []
    record_evictions(model["item"].table, evicted)
    trained = observe_model(train_model(model, optimizer, AFTER)[0])
    return {
        "loaded": loaded,
        "trained": trained,
        "evicted": [len(evicted), digest(sorted(evicted))],
    }


def from_state_dicts(path):
    import torch

    (model, optimizer), state = new_model(seed=100), torch.load(path, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return model, optimizer
