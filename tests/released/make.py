"""Wrote stored/ and manual/, which must never be written by a later version. To run it again:

PYTHONPATH=<a built checkout of 0f99251> python tests/released/make.py
"""

import json
import pickle
import re
import shutil
import subprocess
from pathlib import Path

import cases
import numpy as np
import torch
from cases import BEFORE, WIDTH, train

import sparsetable as st
from sparsetable.distributed import ShardedTable
from sparsetable.optim import FTRL, SGD, Adagrad, Adam, AdamW, RowwiseAdagrad

RELEASE = Path(st.__file__).parent.parent
STORED, MANUAL = Path(__file__).parent / "stored", Path(__file__).parent / "manual"


def table(optimizer, kind=st.EmbeddingTable, steps=BEFORE, **settings):
    return train(kind(WIDTH, optimizer=optimizer, seed=7, **settings), steps)


def with_a_later_optimizer():
    """Adam counts its steps from when it was assigned."""
    result = table(SGD(0.1), steps=BEFORE[:3], max_rows=16)
    result.optimizer = AdamW(0.05)
    return train(result, BEFORE[3:])


def save_with_deltas(result, folder):
    for steps in BEFORE[:2], BEFORE[2:4], BEFORE[4:]:
        train(result, steps).save(folder, incremental=True, metadata={"offset": steps.stop})


def write_checkpoints():
    extreme = Adam(0.01, betas=(0.999, 0.001), eps=0.01)
    tables = {
        "plain": train(st.SparseTable(WIDTH, dtype="float64"), BEFORE),
        "admission": table(Adagrad(0.1), admit_after=3, max_rows=8, missing="zeros"),
        "lfu": table(RowwiseAdagrad(0.1), max_rows=16, evict="lfu", padding_key=0),
        "float16-adam": table(extreme, dtype="float16", max_rows=16),
        "later-optimizer": with_a_later_optimizer(),
    }
    for name, each in tables.items():
        each.save(STORED / name)
    table(Adam(0.05), max_rows=16).save(STORED / "no-state", state=False)
    save_with_deltas(table(SGD(0.1, momentum=0.9), steps=(), max_rows=16), STORED / "deltas")
    with table(Adagrad(0.1), ShardedTable, shards=2, max_rows=16, admit_after=2) as sharded:
        sharded.save(STORED / "sharded")


def write_pickles():
    keys, rows = cases.batch(0)
    uniform = st.init.Uniform(-1, 1)
    objects = {
        "sparse-int16": train(st.SparseTable(WIDTH, dtype="int16"), BEFORE),
        "no-optimizer": table(None, steps=(), init=st.init.Constant(0.5)),
        "sgd-float64": table(SGD(0.1, momentum=0.9, nesterov=True), dtype="float64", max_rows=16),
        "adagrad-bfloat16": table(Adagrad(0.1), dtype="bfloat16", max_rows=12, admit_after=2),
        "rowwise": table(RowwiseAdagrad(0.1), max_rows=16, evict="lfu", padding_key=0),
        "adam-float16": table(Adam(0.01, betas=(0.999, 0.001), eps=0.01), dtype="float16"),
        "adamw": with_a_later_optimizer(),
        "ftrl": table(FTRL(0.1, l1=0.05, l2=0.1), init=uniform, max_rows=16),
        "selected-rows": st.SelectedRows(np.abs(keys) % 10, rows, 10),
    }
    objects["no-optimizer"].insert(keys)
    with table(Adam(0.05), ShardedTable, shards=2, max_rows=16) as sharded:
        for name, each in {**objects, "sharded": sharded}.items():
            (STORED / f"{name}.pickle").write_bytes(pickle.dumps(each, protocol=4))


def write_models():
    model, optimizer = cases.train_model(*cases.new_model(seed=1), BEFORE)
    torch.save((model, optimizer), STORED / "model.pt")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, STORED / "state-dicts.pt")


def write_expected():
    expected = {path.name: cases.resume(st.load(path)) for path in sorted(STORED.glob("*/"))}
    for path in sorted(STORED.glob("*.pickle")):
        loaded = pickle.loads(path.read_bytes())
        is_table = not isinstance(loaded, st.SelectedRows)
        expected[path.name] = cases.resume(loaded) if is_table else cases.observe_rows(loaded)
    for shards in 2, 3:
        with ShardedTable.load(STORED / "sharded", shards=shards) as sharded:
            expected[f"sharded on {shards}"] = cases.resume(sharded)
    expected["model.pt"] = cases.resume_model(*torch.load(STORED / "model.pt", weights_only=False))
    expected["state-dicts.pt"] = cases.resume_model(
        *cases.from_state_dicts(STORED / "state-dicts.pt")
    )
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items()]
    (STORED / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_manual():
    """Each page's code as one program. The suffix keeps formatters away from it."""
    for page in RELEASE / "README.md", *RELEASE.glob("docs/*.md"):
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
            (MANUAL / f"{page.stem}.py.txt").write_text("\n".join(blocks), "utf-8")


if __name__ == "__main__":
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=RELEASE, text=True)
    if not commit.startswith("0f99251"):
        raise SystemExit(f"sparsetable was imported from {RELEASE}, which is not at 0f99251")
    for folder in STORED, MANUAL:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    write_checkpoints()
    write_pickles()
    write_models()
    write_expected()
    write_manual()
