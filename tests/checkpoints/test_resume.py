"""A loaded table is the saved one, after a full save or any chain of deltas."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import sparsetable as st
from sparsetable._checkpoint import saving
from tests.checkpoints.common import everything, listed, names, trained
from tests.helpers import DTYPES, EDGE_KEYS, FLOAT_DTYPES, contents, each_optimizer, train


def deltas(folder):
    return st.io.info(folder)["deltas"]


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [3, (2, 3), ()])
def test_every_dtype_shape_and_key_comes_back_in_order(tmp_path, dim, dtype, mmap):
    table = st.SparseTable(dim, dtype=dtype)
    rows = np.random.default_rng(0).integers(0, 100, (len(EDGE_KEYS), *table.row_shape))
    table.set(EDGE_KEYS, rows.astype(table.dtype))
    table.save(tmp_path)
    loaded = st.load(tmp_path, mmap=mmap)
    assert (type(loaded), loaded.dim, loaded.dtype) == (st.SparseTable, dim, table.dtype)
    assert loaded.keys().tolist() == EDGE_KEYS
    assert contents(loaded) == contents(table)


@pytest.mark.parametrize("mmap", [False, True])
def test_an_empty_table_keeps_its_first_values(tmp_path, mmap):
    table = st.EmbeddingTable(4, init=st.init.Uniform(-1, 1), padding_key=0)
    table.save(tmp_path / "new" / "folder")
    loaded = st.load(str(tmp_path / "new" / "folder"), mmap=mmap)
    assert len(loaded) == 0
    np.testing.assert_array_equal(loaded.lookup([0, 7]), table.lookup([0, 7]))


def test_a_table_of_many_chunks_comes_back(tmp_path):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, 1_200_000)
    table = st.EmbeddingTable(2, optimizer=st.optim.Adagrad())
    table.update(keys, np.ones((len(keys), 2), np.float32))
    table.save(tmp_path)
    np.testing.assert_array_equal(st.load(tmp_path, mmap=True)[keys], table[keys])
    table.erase(keys[::7])
    table.add(keys[::3], 1)
    table.save(tmp_path, incremental=True)
    assert deltas(tmp_path) == 1
    assert contents(st.load(tmp_path)) == contents(table)


@pytest.mark.parametrize("count", [1, 3, 8])
def test_the_index_that_any_number_of_threads_build_finds_and_erases(tmp_path, threads, count):
    table, keys = st.SparseTable(1), np.arange(900_000) << 20
    table.set(keys, 1)
    table.save(tmp_path)
    threads(count)
    for _ in range(4):  # each load has a seed of its own
        loaded = st.load(tmp_path)
        np.testing.assert_array_equal(loaded.index(keys), np.arange(len(keys)))
    loaded.erase(keys[::2])
    np.testing.assert_array_equal(loaded.has_key(keys), np.arange(len(keys)) % 2)


def test_saving_and_verifying_hold_only_a_few_chunks(tmp_path):
    table = st.SparseTable(256)
    table.set(np.arange(100_000), 1)
    tracemalloc.start()
    try:
        for _ in range(2):
            table.set(np.arange(100_000), 2)
            table.save(tmp_path, incremental=True)
        assert st.io.verify(tmp_path)["deltas"] == 1
        assert tracemalloc.get_traced_memory()[1] < 64 << 20 < table.nbytes
    finally:
        tracemalloc.stop()


@each_optimizer
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("incremental", [False, True])
def test_resumed_training_has_the_bits_of_training_never_stopped(
    tmp_path, optimizer, dtype, incremental
):
    table, unstopped = (trained(20, optimizer=optimizer, dtype=dtype, seed=1) for _ in range(2))
    table.save(tmp_path)
    for step in range(20, 23):
        train(table, [step], batch=16).save(tmp_path, incremental=incremental)
        table = st.load(tmp_path)
    assert deltas(tmp_path) == 3 * incremental
    train(unstopped, range(20, 23), batch=16)
    assert everything(train(table, [23])) == everything(train(unstopped, [23]))


@pytest.mark.parametrize("evict", ["lru", "lfu"])
@pytest.mark.parametrize("admit_after", [1, 3])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bounded_training_resumes_and_replicates_exactly(tmp_path, evict, admit_after, dtype):
    settings = {"evict": evict, "admit_after": admit_after, "dtype": dtype, "max_rows": 24}
    table, unstopped = (trained(8, seed=1, **settings) for _ in range(2))
    table.save(tmp_path)
    replica, longest = st.load(tmp_path), 0
    for step in range(8, 70):
        for each in table, unstopped:
            train(each, [step], batch=12, keys=2000)
            if step % 25 == 0:
                each.expire(6)
        table.save(tmp_path, incremental=True)
        table, longest = st.load(tmp_path), max(longest, deltas(tmp_path))
        assert replica.refresh()
        assert everything(table) == everything(replica) == everything(unstopped)
    assert longest > 1
    assert table.stats()["evicted"] > 0


def test_halved_counts_reach_a_delta(tmp_path):
    table = st.EmbeddingTable(4, max_rows=10, evict="lfu")
    table.insert([1] * 8 + [2, 3])
    table.save(tmp_path)
    table.touch([2] * 100)
    table.save(tmp_path, incremental=True)
    assert deltas(tmp_path) == 1
    assert st.load(tmp_path).usage(1) == (0, 4)


def test_a_delta_holds_erasures_updates_and_new_rows(tmp_path):
    table = st.SparseTable(1)
    table.set([1, 2], [[1], [2]])
    table.save(tmp_path)
    table.erase(1)
    table.add([2, 3], 5)
    table.save(tmp_path, incremental=True)
    loaded = st.load(tmp_path)
    assert deltas(tmp_path) == 1
    assert {key: loaded[key].item() for key in loaded} == {2: 7, 3: 5}


def test_new_rows_after_a_load_leave_the_old_ones_alone(tmp_path):
    table = st.SparseTable(1)
    table.set([1, 2, 3], [[1], [2], [3]])
    table.erase(2)
    table.save(tmp_path)
    loaded = st.load(tmp_path)
    loaded.set([4, 5], [[4], [5]])
    assert loaded[[1, 3, 4, 5]].ravel().tolist() == [1, 3, 4, 5]


def test_a_loaded_table_still_refuses_a_step_that_would_overflow(tmp_path):
    table = st.EmbeddingTable(1, optimizer=st.optim.SGD(1.0), dtype="float16")
    table.set(1, 65_000)
    table.save(tmp_path)
    with pytest.raises(FloatingPointError):
        st.load(tmp_path).update([1], [[-1000.0]])


KEYS = some.lists(some.integers(0, 40), max_size=6)
ACTIONS = some.one_of(
    some.tuples(some.sampled_from(["set", "add", "erase", "update", "touch", "insert"]), KEYS),
    some.tuples(some.sampled_from(["save", "save", "load", "compact"]), some.integers(0, 1)),
    some.tuples(
        some.sampled_from(["clear", "shrink", "expire", "optimizer", "admit_after", "max_rows"]),
        some.integers(1, 3),
    ),
)


@given(actions=some.lists(ACTIONS, min_size=8, max_size=30))
def test_any_writes_reach_the_next_delta_in_each_of_two_folders(tmp_path_factory, actions):
    paths = [tmp_path_factory.mktemp("fed") for _ in range(2)]
    table = trained(0, evict="lfu")
    table.insert(np.arange(20, 60))
    for path in paths:
        table.save(path)
    for action, value in [*actions, ("save", 0), ("save", 1)]:
        if action in ("save", "load"):
            table.save(paths[value], incremental=True, overwrite=True)
            loaded = st.load(paths[value])
            assert everything(loaded) == everything(table)
            table = loaded if action == "load" else table
        elif action == "compact":
            st.io.compact(paths[value])
        elif action in ("set", "add", "update"):
            getattr(table, action)(value, np.ones((len(value), 4), np.float32))
        elif action in ("clear", "shrink"):
            getattr(table, action)()
        elif action == "optimizer":
            table.optimizer = [st.optim.Adam, st.optim.AdamW, st.optim.SGD][value - 1](0.1)
        elif action in ("admit_after", "max_rows"):
            setattr(table, action, value if action == "admit_after" else 15 * value)
        else:
            getattr(table, action)(value)


@pytest.mark.parametrize("count", [8, 11])
def test_eight_folders_get_deltas_and_more_get_right_saves(tmp_path, count):
    table = trained(20)
    for turn in range(2 * count):
        folder = tmp_path / str(turn % count)
        table.erase(table.keys()[0])
        train(table, [20 + turn], batch=2).save(folder, incremental=True)
        assert everything(st.load(folder)) == everything(table)
    assert deltas(folder) == (count == 8)


def test_a_delta_is_as_large_as_what_changed(tmp_path):
    table = st.SparseTable(16)
    table.set(np.arange(50_000), 1)
    table.save(tmp_path)
    for start in 0, 1000:
        before = st.io.info(tmp_path)["bytes"]
        table.set(np.arange(start, start + 100), 2)
        table.erase(np.arange(start + 500, start + 510))
        table.save(tmp_path, incremental=True)
        assert st.io.info(tmp_path)["bytes"] - before == 100 * (8 + 64) + 10 * 8 + 3 * 128


def test_a_delta_holds_only_the_steps_since_the_last_save(tmp_path):
    table = trained(0)
    for keys in range(1000), range(10), range(5, 8), []:
        table.update(keys, np.ones((len(keys), 4), np.float32))
        before = set(tmp_path.iterdir())
        table.save(tmp_path, incremental=True)
        files = set(tmp_path.glob("*keys.npy")) - before
        assert [key for file in files for key in np.load(file)] == list(keys)


def test_deltas_that_outgrow_their_base_are_compacted(tmp_path):
    table, seen = st.SparseTable(16), []
    table.set(np.arange(1000), 0)
    for value in range(6):
        table.set(np.arange(400), value)
        table.save(tmp_path, incremental=True)
        seen.append(deltas(tmp_path))
    assert seen == [0, 1, 2, 3, 0, 1]
    assert names(tmp_path) == listed(tmp_path)


def test_a_chain_of_tiny_deltas_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_DELTAS", 40)
    table, seen = trained(0), []
    table.insert(np.arange(5000))
    for step in range(42):
        train(table, [step], batch=1).save(tmp_path, incremental=True)
        seen.append(deltas(tmp_path))
        if step == 40:  # more files than a reader opens ahead
            assert contents(st.load(tmp_path)) == contents(table)
    assert seen == [*range(41), 0]


def test_the_record_of_erasures_is_bounded(tmp_path):
    table = st.SparseTable(1)
    table.set(np.arange(100), 1)
    table.save(tmp_path)
    sizes = []
    for start in range(0, 500_000, 100):
        table.set(np.arange(start + 100, start + 200), 1)
        table.erase(np.arange(start, start + 100))
        sizes.append(table.nbytes)
    assert max(sizes) < 100_000
    table.save(tmp_path, incremental=True)
    assert contents(st.load(tmp_path)) == contents(table)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_serving_save_reads_the_same_and_has_no_optimizer(tmp_path, mmap):
    table = trained(admit_after=2)
    table.save(tmp_path, state=False)
    loaded, keys = st.load(tmp_path, mmap=mmap), [*table.keys(), 12345]
    assert {name.split("-", 3)[-1] for name in names(tmp_path)} == {
        "manifest.json",
        *(f"rows-{name}.npy" for name in ("keys", "values", "index")),
    }
    np.testing.assert_array_equal(loaded[keys], table[keys])
    assert loaded.usage(keys[0]) == loaded.copy().usage(keys[0]) == (3, 1)
    with pytest.raises(RuntimeError, match="no optimizer"):
        train(loaded.copy(), 1)


def test_a_delta_never_mixes_saves_with_and_without_state(tmp_path):
    table = trained()
    for state in False, True:
        table.save(tmp_path, incremental=True, state=state)
    assert everything(st.load(tmp_path)) == everything(table)


def test_metadata_survives_saves_copies_and_pickles(tmp_path):
    table = trained()
    assert table.metadata is None
    table.save(tmp_path, metadata={"offset": np.int64(2**62), "topic": ("é", 0.1)})
    table.save(tmp_path, incremental=True)
    loaded = st.load(tmp_path)
    for each in table, loaded, copy.copy(loaded), pickle.loads(pickle.dumps(loaded)):
        assert each.metadata == {"offset": 2**62, "topic": ["é", 0.1]}
    loaded.copy().metadata["offset"] = 0
    assert loaded.metadata["offset"] == 2**62


@pytest.mark.parametrize("metadata", [{"a": {1}}, float("nan"), {(1, 2): 3}])
def test_metadata_that_is_not_json_is_refused_before_anything_is_written(tmp_path, metadata):
    with pytest.raises((TypeError, ValueError), match="metadata must be JSON"):
        trained().save(tmp_path / "new", metadata=metadata)
    assert names(tmp_path) == []


def test_a_copy_does_not_take_over_the_record_of_changes(tmp_path):
    table = trained()
    table.save(tmp_path)
    table.erase(table.keys()[0])
    twin = train(table.copy(), [3])
    twin.save(tmp_path, incremental=True)
    assert everything(st.load(tmp_path)) == everything(twin)
    with pytest.raises(st.CheckpointError, match="overwrite=True"):
        table.save(tmp_path, incremental=True)
    table.save(tmp_path, incremental=True, overwrite=True)
    assert everything(st.load(tmp_path)) == everything(table)
