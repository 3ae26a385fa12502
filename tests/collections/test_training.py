"""A collection gives the bits of its tables used one by one, and steps all of them or none."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsetable as st
from tests.checkpoints.common import everything
from tests.collections.common import (
    FEATURES,
    draw,
    gradient,
    new_collection,
    new_tables,
    pool_apart,
    train,
    update_apart,
)
from tests.contract.halves import in_halves
from tests.gpu.devices import GPUS, SeenFromTheHost, open_gpu, to_host
from tests.helpers import FLOAT_DTYPES, contents, each_optimizer
from tests.test_concurrency import in_background


def assert_trains_as_apart(ours, apart, steps=3, samples=40, keys=60):
    tables = st.TableCollection(ours, FEATURES)
    for step in range(steps):
        batch, grad = draw(step, samples, keys), gradient(step, samples)
        assert_array_equal(to_host(tables.pool(batch)), pool_apart(apart, batch), strict=True)
        tables.update_pooled(batch, grad)
        update_apart(apart, batch, grad)
    for name, table in ours.items():
        assert contents(SeenFromTheHost(table)) == contents(SeenFromTheHost(apart[name]))


@each_optimizer
def test_every_optimizer(optimizer):
    assert_trains_as_apart(new_tables(optimizer=optimizer), new_tables(optimizer=optimizer))


@pytest.mark.parametrize(
    "settings",
    [
        *({"dtype": dtype} for dtype in FLOAT_DTYPES),
        {"padding_key": 0},
        {"missing": "zeros"},
        {"admit_after": 3, "max_rows": 12, "evict": "lfu"},
    ],
    ids=str,
)
def test_every_setting(settings):
    assert_trains_as_apart(new_tables(**settings), new_tables(**settings))


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("samples", [0, 1, 700, 11_000])
def test_any_size_on_any_number_of_threads(threads, count, samples):
    threads(count)
    assert_trains_as_apart(new_tables(), new_tables(), 2, samples, keys=10**5)


@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize(("dtype", "width"), [("float32", 8), ("float32", 32), ("float64", 5)])
def test_many_keys_are_summed_however_they_repeat(threads, count, dtype, width):
    """On 8 threads, the table with the longest bags is too large for one of them."""
    threads(count)
    rng, samples = np.random.default_rng(0), 17_000
    numbers = np.arange(4 * samples).reshape(samples, 4)
    batch = {
        "distinct": numbers << 40,
        "few": numbers % 3,
        "new at the end": np.where(numbers < 50_000, -1, numbers),
        "longest": rng.zipf(1.3, (samples, 12)),
        "none": numbers[:, :0],
    }
    settings = {"dtype": dtype, "init": st.init.Constant(0), "optimizer": st.optim.SGD(1)}
    members = {name: st.EmbeddingTable(width, **settings) for name in batch}
    tables = st.TableCollection(members)
    grad = rng.integers(-9, 10, (samples, tables.dim)).astype(dtype)  # so that sums are exact
    tables.update_pooled(batch, grad)
    for name, own in tables.split(grad).items():
        keys, places = np.unique(batch[name], return_inverse=True)
        rows = np.zeros((len(keys), width))
        np.subtract.at(rows, places.reshape(batch[name].shape), own[:, None])
        assert_array_equal(np.sort(tables[name].keys()), keys)
        assert_array_equal(tables[name][keys], rows)


@pytest.mark.parametrize("kind", ["float64", "bounded", "halves", "sharded"])
def test_tables_of_different_kinds_mix(request, kind):
    def tables(new):
        settings = {"float64": {"dtype": "float64"}, "bounded": {"max_rows": 9}}.get(kind, {})
        return new_tables() | {"item": new(16, seed=0, optimizer=st.optim.Adam(), **settings)}

    new = in_halves(st.EmbeddingTable) if kind == "halves" else st.EmbeddingTable
    new = request.getfixturevalue("new_sharded") if kind == "sharded" else new
    assert_trains_as_apart(tables(new), tables(st.EmbeddingTable))


@pytest.mark.parametrize("where", GPUS)
def test_tables_on_a_gpu(where):
    settings = {"device": open_gpu(where)[0], "padding_key": 0}
    assert_trains_as_apart(new_tables(**settings), new_tables(**settings), steps=2)
    with pytest.raises(ValueError, match="must be on one device"):
        st.TableCollection({"a": st.EmbeddingTable(2), "b": st.EmbeddingTable(2, **settings)})


def test_a_feature_alone_steps_as_update_pooled_does():
    (keys, offsets, weights), grad = draw(0)["history"], gradient(0, width=16)
    ours, theirs = (new_tables()["item"] for _ in "ab")
    st.TableCollection({"t": ours}, {"f": st.Feature("t", "mean")}).update_pooled(
        {"f": (keys, offsets, weights)}, grad
    )
    theirs.update_pooled(keys, grad, offsets, mode="mean", weights=weights)
    assert contents(ours) == contents(theirs)


def test_split_gives_views_and_stats_go_by_table():
    tables = train(new_collection(), 1)
    pooled = tables.pool(draw(1))
    parts = tables.split(pooled)
    assert [(name, part.shape[1]) for name, part in parts.items()] == list(
        zip(FEATURES, [16, 3, 16, 5, 1, 1], strict=True)
    )
    assert all(np.shares_memory(part, pooled) for part in parts.values())
    assert_array_equal(parts["city"], tables["city"][draw(1)["city"][0]])
    assert tables.stats() == {name: table.stats() for name, table in tables.items()}


def test_a_table_without_a_feature_does_not_step_and_a_sparse_table_is_pooled():
    fixed, idle = st.SparseTable(2), st.EmbeddingTable(2)
    fixed[[1, 2]] = [[1, 2], [3, 4]]
    tables = st.TableCollection({"fixed": fixed, "idle": idle}, {"f": "fixed"})
    assert tables.pool({"f": [[1, 2]]}).tolist() == [[4, 6]]
    assert tables.stats()["fixed"]["rows"] == 2
    with pytest.raises(RuntimeError, match=r"table 'fixed'.*no optimizer"):
        tables.update_pooled({"f": [1]}, [[1, 1]])


@pytest.mark.parametrize("bounds", [{}, {"max_rows": 10}], ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize(("column", "table"), [(17, "city"), (20, "item"), (41, "word")])
def test_a_refused_gradient_names_its_table_and_moves_none(bounds, bad, column, table):
    tables = st.TableCollection(new_tables() | {"tag": new_tables(**bounds)["tag"]}, FEATURES)
    before, grad = [everything(each) for each in train(tables, 2).values()], gradient(5)
    grad[:, column] = bad
    with pytest.raises(FloatingPointError, match=f"table '{table}', which has the feature '"):
        tables.update_pooled(draw(5), grad)
    assert [everything(each) for each in tables.values()] == before


def test_an_absent_key_names_its_feature_and_table():
    tables = train(new_collection(), 1)
    with pytest.raises(KeyError, match=r"feature 'city' of the table 'city'.*777"):
        tables.pool({**draw(0), "city": np.full(40, 777)}, missing="error")
    assert not tables.split(tables.pool(draw(0) | {"city": [777] * 40}, missing="zeros"))[
        "city"
    ].any()


def test_every_callback_gets_its_rows_although_one_raises():
    gone, tables = {"city": [], "word": []}, new_collection(max_rows=3)
    tables["item"].on_evict = lambda *_: 1 / 0
    for name, keys in gone.items():
        tables[name].on_evict = lambda own, _, keys=keys: keys.extend(own)
    with pytest.raises(ZeroDivisionError):
        train(tables, 1)
    assert {name: len(keys) for name, keys in gone.items()} == {
        name: tables[name].stats()["evicted"] for name in gone
    }
    assert min(map(len, gone.values())) > 0


def test_it_follows_tables_that_are_changed_by_themselves():
    ours, apart = new_tables(), new_tables()
    tables = st.TableCollection(ours, FEATURES)
    changes = [
        lambda t: setattr(t["item"], "optimizer", st.optim.Adam()),
        lambda t: setattr(t["item"].optimizer, "lr", 0.5),
        lambda t: setattr(t["city"], "missing", "zeros"),
        lambda t: setattr(t["word"], "max_rows", 5),
        lambda t: t["tag"].clear(),
    ]
    for step, change in enumerate(changes):
        change(ours), change(apart)
        assert_array_equal(tables.pool(draw(step)), pool_apart(apart, draw(step)))
        train(tables, [step])
        update_apart(apart, draw(step), gradient(step))
    assert list(map(contents, ours.values())) == list(map(contents, apart.values()))


def counters(names="abc"):
    """Between steps, all the rows of all its tables are equal."""
    settings = {"optimizer": st.optim.SGD(1), "init": st.init.Constant(0)}
    return st.TableCollection({name: st.EmbeddingTable(8, **settings) for name in names})


KEYS = np.arange(3000)[:, None].repeat(3, 1)
ONES = np.ones((3000, 24), np.float32)


def test_threads_see_whole_steps_and_lose_none(tmp_path):
    tables = counters()
    backwards = st.TableCollection(dict(reversed(list(tables.items()))))

    def read():
        assert np.ptp(tables.pool(KEYS)) == 0

    def save():
        tables.save(tmp_path)
        assert np.ptp(st.load(tmp_path).pool(KEYS)) == 0

    def churn():
        tables["b"].insert(KEYS + 10**6)
        tables["b"].erase(KEYS + 10**6)

    with in_background(read, save, churn), ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: (tables, backwards)[n % 2].update_pooled(KEYS, -ONES), range(80)))
    assert (tables.pool(KEYS) == 80).all()


def test_ctrl_c_leaves_a_step_of_all_tables_or_of_none():
    tables = counters()
    tables["c"].max_rows = 10**6
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    for number in range(30):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4 * (number + 1))
            while True:
                tables.update_pooled(KEYS[:9], -ONES[:9])
        assert len({table.step for table in tables.values()}) == 1
    signal.signal(signal.SIGVTALRM, before)
    assert (tables.pool(KEYS[:9]) == tables["a"].step).all()
