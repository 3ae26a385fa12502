"""The forms that version 0.2 added: bundles, quantized rows and a collection's pickle.

That version wrote stored_0.2/ by `python -m tests.released.second`, and no later one may.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import torch

import sparsetable as st
import sparsetable.torch
from tests.released import cases

STORED = Path(__file__).parent / "stored_0.2"
FEATURES = {"item": "item", "history": st.Feature("item", mode="mean"), "city": "city"}


def new_collection(seed):
    item = st.EmbeddingTable(cases.WIDTH, optimizer=st.optim.Adagrad(0.1), seed=seed)
    city = st.EmbeddingTable(2, optimizer=st.optim.SGD(0.1), seed=seed, dtype="bfloat16")
    return st.TableCollection({"item": item, "city": city}, features=FEATURES)


def batch(step):
    keys = (np.arange(24) * (step + 3) % 17).reshape(6, 4) * 1_000_003
    return {"item": keys[:, 0], "history": keys[:, 1:], "city": keys[:, 1] % 5}


def train(tables, steps):
    for step in steps:
        tables.update_pooled(batch(step), tables.pool(batch(step)) - 1)
    return tables


def new_model(seed):
    model = sparsetable.torch.EmbeddingBagCollection(new_collection(seed))
    model.bias = torch.nn.Parameter(torch.zeros(1))
    dense = torch.optim.SGD([model.bias], 2**-4, momentum=0.5)
    return model, sparsetable.torch.SparseOptimizer(model, dense=dense)


def train_model(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        (model(batch(step)).square().sum() + (model.bias - 1).square().sum()).backward()
        optimizer.step()
    return model


def resume(name):
    """A digest of what it gives after two more steps; or at once, if it is quantized."""
    path = STORED / name
    if name == "model":
        sparsetable.torch.load(path, *(loaded := new_model(seed=2)))
        model = train_model(*loaded, range(4, 6))
        return cases.digest((model(batch(6)) + model.bias).detach().numpy())
    loaded = pickle.loads(path.read_bytes()) if path.suffix else st.load(path)
    if name.startswith("qint"):
        return cases.digest(loaded.lookup(batch(1)["history"]))
    return cases.digest(train(loaded, range(4, 6)).pool(batch(6)))


if __name__ == "__main__":
    STORED.mkdir()
    tables, (model, optimizer) = new_collection(seed=1), new_model(seed=1)
    for steps in range(3), range(3, 4):  # a full save and a delta
        train(tables, steps).save(STORED / "collection", incremental=True)
        train_model(model, optimizer, steps)
        sparsetable.torch.save(STORED / "model", model, optimizer, incremental=True)
    (STORED / "collection.pickle").write_bytes(pickle.dumps(tables, protocol=4))
    expected = dict.fromkeys(
        ["collection", "collection.pickle"], cases.digest(train(tables, range(4, 6)).pool(batch(6)))
    )
    train_model(model, optimizer, range(4, 6))
    expected["model"] = cases.digest((model(batch(6)) + model.bias).detach().numpy())
    for dtype in "qint8", "qint4":
        (small := tables["item"].astype(dtype)).save(STORED / dtype)
        (STORED / f"{dtype}.pickle").write_bytes(pickle.dumps(small, protocol=4))
        rows = cases.digest(small.lookup(batch(1)["history"]))
        expected |= {dtype: rows, f"{dtype}.pickle": rows}
    (STORED / "expected.json").write_text(json.dumps(expected, indent=0) + "\n")
