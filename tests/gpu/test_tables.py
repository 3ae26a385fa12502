"""A GPU's table beside the CPU's. tests/contract has what both promise alone."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparsetable as st
from tests.gpu.devices import SeenFromTheHost, pair
from tests.helpers import EDGE_KEYS, FLOAT_DTYPES, contents, each_optimizer, train


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("width", [3, 260])
@pytest.mark.parametrize(
    "init", [st.init.Normal(0.5, 0.01), st.init.Uniform(-3, 1e-3), st.init.Constant(0.1)], ids=repr
)
def test_first_values_are_the_cpus_bits(gpu, dtype, width, init):
    keys = [*EDGE_KEYS, *range(2, 200)]
    tables = pair(gpu, width, dtype=dtype, init=init)
    assert tables[0][keys].tobytes() == tables[1][keys].tobytes()
    for table in tables:
        table.insert(keys)
    assert contents(tables[0]) == contents(tables[1])


@each_optimizer
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("width", [5, 24, 132])
def test_training_agrees_with_the_cpu(gpu, small_pages, optimizer, dtype, width):
    small_pages(4096)
    settings = {"optimizer": optimizer, "dtype": dtype, "admit_after": 2, "max_rows": 60}
    here, there = (train(table, 8) for table in pair(gpu, width, **settings))
    assert there.keys().tolist() == here.keys().tolist()
    if not isinstance(optimizer, st.optim.RowwiseAdagrad):  # whose squares add in another order
        assert contents(there) == contents(here)
    error = 2e-2 if dtype.endswith("16") else 1e-5
    assert_allclose(there[here.keys()], here[here.keys()], error, 1e-5)


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("repeats", [127, 128, 129, 256, 257, 20_000])
def test_hot_keys_are_summed_whole_and_to_the_same_bits(gpu, width, repeats):
    rng = np.random.default_rng(repeats)
    keys = rng.permutation([*[5] * repeats, *[6] * (repeats + 77), *range(100, 200)])
    grad = rng.standard_normal((len(keys), width), np.float32)
    expected = np.zeros((200, width))
    np.add.at(expected, keys, grad)

    def stepped(kept):
        _, table = pair(gpu, width, optimizer=st.optim.SGD(1), init=st.init.Constant(0))
        table.update(keys[kept], grad[kept])
        return table[np.arange(200)]

    rows = stepped(...)
    assert_allclose(-rows, expected, 1e-4, 1e-4)
    assert stepped(...).tobytes() == rows.tobytes()
    assert stepped(keys == 6)[6].tobytes() == rows[6].tobytes()


def test_results_are_on_the_gpu_and_inputs_may_be_anywhere(gpu):
    table = st.EmbeddingTable(4, optimizer=st.optim.SGD(1), device=gpu.name)
    assert table.device == gpu.name
    keys = np.array([[1, 0, 2], [3, 0, 4]], np.uint64)
    for given in gpu.put(keys), gpu.put(keys.astype(np.int8)), gpu.put(keys.T.copy()).T:
        assert isinstance(table[given], gpu.xp.ndarray)
        assert_array_equal(table[given].get(), table[keys].get())
    wide = gpu.put(np.arange(60, dtype=np.float32).reshape(6, 10))
    for grad in wide[:, :4], wide[:, 1:5], wide[::-1, ::3], gpu.xp.broadcast_to(wide[0, 2], (6, 4)):
        table[np.arange(6)] = grad
        assert_array_equal(table[np.arange(6)].get(), grad.get())
        table.update(np.arange(6), grad)
        assert not table[np.arange(6)].get().any()
    here = st.SparseTable(4)
    here[gpu.put(keys)] = wide[0, :4]
    assert here[3].tolist() == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="keys must be integers, got float"):
        table[wide]
    with pytest.raises(TypeError, match=f"on {gpu.name}, got ndarray on cpu"):
        table.lookup([1], out=np.empty((1, 4), np.float32))
    with pytest.raises(ValueError, match="no device cuda:99"):
        st.SparseTable(1, device="cuda:99")


def test_out_may_be_misaligned_or_lie_over_the_keys(gpu):
    table, memory = st.EmbeddingTable(4, device=gpu.name), gpu.put(np.zeros(4001, np.float32))
    keys = np.arange(1000)
    table.lookup(keys, out=memory[1:].reshape(1000, 4))
    assert_array_equal(memory[1:].get(), table[keys].get().ravel())
    memory = gpu.put(np.arange(2000))
    table.lookup(memory[:1000], out=memory.view(np.float32).reshape(1000, 4))
    assert_array_equal(memory.view(np.float32).get(), table[keys].get().ravel())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_table_moves_and_trains_on(gpu, small_pages, dtype):
    small_pages(1024)
    settings = {"optimizer": st.optim.Adam(0.1), "dtype": dtype, "admit_after": 2, "max_rows": 50}
    whole, there = pair(gpu, 8, **settings)
    back = train(there, 3).table.to("cpu")
    again = SeenFromTheHost(train(back, range(3, 6)).to(gpu.name))
    assert contents(train(pickle.loads(pickle.dumps(again)), range(6, 9))) == contents(
        train(whole, 9)
    )


@pytest.mark.parametrize("direction", ["to the GPU", "from the GPU"])
def test_checkpoints_cross_between_devices(gpu, small_pages, tmp_path, direction):
    small_pages(1024)
    here, there = pair(gpu, 8, optimizer=st.optim.Adagrad(0.1), admit_after=2, max_rows=700)
    source, device = (here, gpu.name) if direction == "to the GPU" else (there, "cpu")
    train(source, 20, keys=5000, batch=1000).save(tmp_path)
    replica = SeenFromTheHost(st.load(tmp_path, device=device))
    assert contents(replica) == contents(source) == contents(st.load(tmp_path, mmap=True))
    for step in range(20, 23):
        train(source, [step], keys=5000).erase(source.keys()[5:9])
        source[step] = 1
        source.save(tmp_path, incremental=True)
        assert replica.refresh()
        assert contents(replica) == contents(source)
    assert st.io.info(tmp_path)["deltas"] == 3
    train(source, [25]).save(tmp_path)
    assert replica.refresh()
    resumed = SeenFromTheHost(st.load(tmp_path, device=device))
    tables = [contents(train(table, [30])) for table in (source, replica, resumed)]
    assert tables[0] == tables[1] == tables[2]
    with pytest.raises(ValueError, match="mmap=True needs device='cpu'"):
        st.load(tmp_path, device=gpu.name, mmap=True)


def test_a_full_table_takes_new_keys_for_ever(gpu):
    table = st.SparseTable((), dtype="int64", device=gpu.name, capacity=64)
    for start in range(0, 6400, 64):
        keys = np.arange(start, start + 64)
        table[keys] = keys
        assert table.get(keys - 1).tolist() == [0, *keys[:-1]]
        assert table.erase(keys) == 64
    assert table.capacity == 64
