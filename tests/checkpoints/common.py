"""What the checkpoint tests share."""

import json

import numpy as np
import xxhash

import sparsetable as st
from tests.helpers import contents, train


def trained(steps=3, **settings):
    return train(st.EmbeddingTable(4, **{"optimizer": st.optim.Adam(0.01), **settings}), steps)


def chain(folder, **settings):
    """A table that saved in full and then a delta, with erasures and waiting keys."""
    table = trained(**{"admit_after": 2, **settings})
    table.save(folder)
    table.erase(table.keys()[:3])
    train(table, [3], batch=8).save(folder, incremental=True)
    assert st.io.info(folder)["deltas"] == 1
    return table


def everything(table):
    """`contents`, with the settings and the admission counts."""
    state = table.__getstate__()
    waiting = state["stores"].get("waiting", {"keys": np.array([]), "usage": np.array([])})
    counts = dict(zip(waiting["keys"].tolist(), waiting["usage"].tolist(), strict=True))
    return contents(table), state["settings"], counts


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def rewrite(folder, document):
    """Write a manifest with a valid checksum."""
    document = {name: value for name, value in document.items() if name != "xxh3"}
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(document).encode())
    (folder / "manifest.json").write_text(json.dumps({**document, "xxh3": checksum}))


def listed(folder):
    """The names that the manifest accounts for."""
    pieces = [
        piece
        for save in manifest_of(folder)["saves"]
        for part in save["parts"]
        for piece in part["stores"].values()
    ]
    files = [f for p in pieces for f in (*p["columns"].values(), p["erased"], p["index"]) if f]
    return sorted(["manifest.json", *(file["name"] for file in files)])
