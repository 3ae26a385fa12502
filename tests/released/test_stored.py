"""What earlier releases stored still loads, and trains on to the bits that they gave."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import sparsetable as st
from tests.released import cases, second

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "expected.json").read_text())
CHECKPOINTS = [name for name in EXPECTED if (STORED / name).is_dir()]
PICKLES = [name for name in EXPECTED if name.endswith(".pickle")]
TABLE_PICKLES = [name for name in PICKLES if name not in ("selected-rows.pickle", "sharded.pickle")]
SECOND = json.loads((second.STORED / "expected.json").read_text())


def unpickled(name):
    return pickle.loads((STORED / name).read_bytes())


def test_every_stored_thing_is_there_and_bounded_ones_evict():
    assert {path.name for path in STORED.iterdir()} ^ set(EXPECTED) == {
        "expected.json",
        "sharded on 2",
        "sharded on 3",
    }
    for name in *CHECKPOINTS, *TABLE_PICKLES:
        is_bounded = EXPECTED[name]["loaded"].get("max_rows") is not None
        assert (EXPECTED[name]["evicted"][0] > 0) == is_bounded


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_trains_on(name):
    assert cases.resume(st.load(STORED / name)) == EXPECTED[name]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_takes_a_new_incremental_save(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    table = st.load(folder)
    cases.resume(table)
    table.save(folder, incremental=True, metadata=table.metadata)
    # Where a delta's rows land is not promised.
    unordered = {"keys in order": None}
    assert cases.observe(st.load(folder)) | unordered == EXPECTED[name]["trained"] | unordered


@pytest.mark.parametrize("name", ["plain", "no-state", "lfu", "float16-adam"])
def test_a_checkpoint_is_mapped(name):
    table = st.load(STORED / name, mmap=True)
    assert cases.digest(table[sorted(table.keys())]) == EXPECTED[name]["loaded"]["values"]


@pytest.mark.parametrize("shards", [2, 3])
def test_a_sharded_checkpoint_trains_on_with_shards(new_sharded, shards):
    with new_sharded.load(STORED / "sharded", shards=shards) as table:
        seen, expected = cases.resume(table), EXPECTED[f"sharded on {shards}"]
    # The order of the keys after an eviction is not promised.
    seen["trained"]["keys in order"] = expected["trained"]["keys in order"]
    assert seen == expected


@pytest.mark.parametrize("name", TABLE_PICKLES)
def test_a_pickled_table_trains_on(name):
    assert cases.resume(unpickled(name)) == EXPECTED[name]


def test_a_pickled_sharded_table_trains_on(new_sharded):
    with unpickled("sharded.pickle") as table:
        assert (table.shards, cases.resume(table)) == (2, EXPECTED["sharded.pickle"])


def test_pickled_selected_rows_load():
    name = "selected-rows.pickle"
    assert cases.observe_rows(unpickled(name)) == EXPECTED[name]


def test_a_pickled_model_and_its_optimizer_train_on():
    model, optimizer = torch.load(STORED / "model.pt", weights_only=False)
    assert model["history"].table is model["item"].table
    assert cases.resume_model(model, optimizer) == EXPECTED["model.pt"]


def test_state_dicts_train_on_in_a_new_model():
    model, optimizer = cases.from_state_dicts(STORED / "state-dicts.pt")
    assert cases.resume_model(model, optimizer) == EXPECTED["state-dicts.pt"]


@pytest.mark.parametrize("name", SECOND)
def test_the_forms_that_the_second_release_added(name):
    assert second.resume(name) == SECOND[name]


@pytest.mark.parametrize("name", ["qint8", "qint4"])
def test_a_quantized_checkpoint_is_mapped(name):
    table = st.load(second.STORED / name, mmap=True)
    assert cases.digest(table.lookup(second.batch(1)["history"])) == SECOND[name]
