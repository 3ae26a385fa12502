"""A spilled table beside a twin in memory."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsetable as st
from tests.checkpoints.common import everything
from tests.gpu.devices import GPUS, maker
from tests.helpers import FLOAT_DTYPES, OPTIMIZERS, contents, train

BOUNDS = [
    {},
    {"admit_after": 2},
    {"max_rows": 150},
    {"max_rows": 100, "evict": "lfu", "admit_after": 2, "padding_key": 0},
]


def twins(spill, cache_rows=20, dim=4, **settings):
    settings = {"optimizer": st.optim.Adam(0.01), "seed": 0, **settings}
    tiers = {"cache_rows": cache_rows, "spill": spill}
    return st.EmbeddingTable(dim, **settings, **tiers), st.EmbeddingTable(dim, **settings)


def act(table, seed):
    """One call that the seed chooses. Returns its result."""
    rng = np.random.default_rng(seed)
    keys = rng.zipf(1.1, rng.choice([1, 9, 60])) % 400
    rows = rng.standard_normal((len(keys), 4)).astype(np.float32)
    calls = {
        lambda: table.update(keys, rows): 30,
        lambda: table.lookup(keys): 10,
        lambda: table.pool(keys[None], mode="max"): 3,
        lambda: table.prefetch(keys).result(): 3,
        lambda: table.usage(keys): 3,
        lambda: table.set(keys, rows): 4,
        lambda: table.add(keys, rows): 4,
        lambda: table.insert(keys): 3,
        lambda: table.touch(keys): 3,
        lambda: table.erase(keys): 2,
        lambda: table.expire(60): 1,
        table.shrink: 0.5,
        lambda: setattr(table, "optimizer", OPTIMIZERS[seed % len(OPTIMIZERS)]): 1,
    }
    weights = np.array(list(calls.values()))
    return list(calls)[rng.choice(len(calls), p=weights / weights.sum())]()


@pytest.mark.parametrize("bounds", BOUNDS, ids=str)
@pytest.mark.parametrize("cache_rows", [1, 70])
def test_any_calls_give_the_same_bits_and_deltas(spill, tmp_path, bounds, cache_rows):
    gone = [], []
    tables = twins(spill, cache_rows, **bounds)
    for table, own in zip(tables, gone, strict=True):
        table.on_evict = lambda keys, rows, own=own: own.append((keys.tolist(), rows.tobytes()))
    for seed in range(500):
        np.testing.assert_equal(*(act(table, seed) for table in tables))
        assert tables[0].stats()["cached"] <= max(cache_rows, 60)
        if seed % 25 == 0:
            tables[0].save(tmp_path, incremental=True)
            assert everything(st.load(tmp_path)) == everything(tables[1])
    assert everything(tables[0]) == everything(tables[1])
    assert gone[0] == gone[1]
    assert tables[0].stats()["cache_misses"] > 100


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("dim", [1, 3, (2, 70), 5000])
def test_rows_of_any_size(spill, dtype, dim):
    table, twin = (train(each, 6) for each in twins(spill, dim=dim, dtype=dtype))
    assert contents(table) == contents(twin)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_gpu_caches_rows_of_the_host_or_the_disk(spill, gpu, on_disk):
    new, settings = maker(st.EmbeddingTable, gpu), {"optimizer": st.optim.Adam(), "seed": 0}
    table = train(new(4, cache_rows=10, spill=spill if on_disk else None, **settings), 15)
    twin = train(new(4, **settings), 15)
    assert table.stats()["cached"] < len(table) / 2
    assert everything(table) == everything(twin)
    on_host = table.to("cpu")
    assert on_host.cache_rows == (10 if on_disk else None)
    assert everything(on_host) == everything(twin)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_spills_by_itself(spill, clone):
    table, twin = (train(each, 10) for each in twins(spill))
    other = clone(table)
    assert (other.cache_rows, other.spill) == (20, spill)
    train(table, 10, seed=1)
    del table
    assert everything(train(other, 10, seed=2)) == everything(train(twin, 10, seed=2))


def test_stats_count_the_cache(spill):
    table = st.SparseTable(4, cache_rows=10, spill=spill)
    for key in range(30):
        table[key] = key
    before = table.stats()
    assert (before["rows"], before["cached"], before["spill_bytes"]) == (30, 10, 20 * 28)
    table[[29, 29, 28, 0, 0, 1]]
    after = table.stats()
    assert [after[name] - before[name] for name in ("cache_hits", "cache_misses")] == [3, 2]
    assert "cached" not in st.SparseTable(4).stats()


def test_rows_that_are_often_read_stay(spill):
    table, hot = st.SparseTable(4, cache_rows=5000, spill=spill), np.arange(1000)
    table[np.arange(60_000)] = 1
    table[hot]
    before = table.stats()["cache_misses"]
    for cold in np.arange(10_000, 60_000).reshape(-1, 500):
        table[cold], table[hot]
    assert table.stats()["cache_misses"] - before == 50_000


def test_the_files_stay_within_twice_the_rows(spill):
    table = st.EmbeddingTable(16, optimizer=st.optim.SGD(0.1), cache_rows=100, spill=spill)
    for keys in np.arange(20_000).reshape(-1, 200):
        table.insert(keys)
    rng, most = np.random.default_rng(0), 0
    for _ in range(400):  # half the rows never change, so compaction has to pass them
        table.update(rng.integers(10_000, size=250), np.ones((250, 16)))
        most = max(most, sum(path.stat().st_size for path in spill.iterdir()))
    assert 1.5 < most / (20_000 * 76) < 2.1  # each small file here is rounded up to a block
    table.erase(np.arange(19_000))
    assert table.stats()["spill_bytes"] < 2 * 1000 * 76 + 100_000
    table.clear()
    assert not list(spill.iterdir())


def test_shrink_leaves_no_stale_record(tmp_path):
    table, twin = (train(each, 20) for each in twins(tmp_path))
    table.shrink()
    assert table.stats()["spill_bytes"] <= len(table) * (3 * 16 + 12)
    assert everything(table) == everything(twin)


def test_addresses_may_pass_32_bits(spill):
    table, twin = twins(spill)
    log = table._backend.store.tiers.backing.log
    log.head = log.tail = 2**32 - 300
    assert everything(train(table, 40)) == everything(train(twin, 40))
    assert log.tail > 2**32


# ---- prefetch


def test_prefetch_caches_the_rows_and_gives_them_as_they_were(spill):
    table, twin = (train(each, 20) for each in twins(spill, 100))
    keys = np.append(twin.keys()[:80], 7).reshape(9, 9)
    table.lookup(twin.keys()[60:160])
    future = table.prefetch(keys)
    table.set(keys[0], 5)
    assert np.array_equal(future.result(), twin.prefetch(keys).result())
    table.lookup(twin.keys()[60:160])
    table.prefetch(keys).result()
    before = table.stats()["cache_misses"]
    table.update(keys, table.lookup(keys))
    assert table.stats()["cache_misses"] == before > 0


def test_a_lookup_shares_the_reads_of_a_prefetch(spill, monkeypatch):
    table, twin = (train(each, 20) for each in twins(spill, 100))
    keys, medium, reads = twin.keys()[:50], table._backend.store.tiers.backing.log.medium, []
    table.lookup(twin.keys()[50:150])
    monkeypatch.setattr(table._backend.store.tiers.backing, "compact", lambda stale: None)
    real, started, go = medium.read, threading.Event(), threading.Event()

    def slow(blobs, numbers, *rest):
        reads.append(len(numbers))
        started.set()
        assert go.wait(30)
        return real(blobs, numbers, *rest)

    monkeypatch.setattr(medium, "read", slow)
    future = table.prefetch(keys)
    assert started.wait(30)
    table.touch(keys)  # the table is not locked meanwhile
    threading.Timer(0.05, go.set).start()
    assert np.array_equal(table.lookup(keys[:30]), twin.lookup(keys[:30]))
    future.result()
    assert reads == [50]


def test_describe_reads_the_files_from_end_to_end(spill, monkeypatch):
    monkeypatch.setattr("sparsetable._backend.snapshot.CHUNK_BYTES", 4000)
    table, twin = (train(each, 30, keys=1000) for each in twins(spill))
    medium, spans = table._backend.store.tiers.backing.log.medium, []

    def read(blobs, numbers, offsets, size, real=medium.read):
        spans.append(list(zip(numbers.tolist(), offsets.tolist(), strict=True)))
        return real(blobs, numbers, offsets, size)

    monkeypatch.setattr(medium, "read", read)
    assert table.describe() == twin.describe()
    places = [place for span in sorted(spans) for place in span]  # two are read at once
    assert len(places) == len(table) - table.stats()["cached"] and places == sorted(places)


def test_prefetch_does_not_wait_for_a_save(spill):
    table, twin = (train(each, 20) for each in twins(spill))
    keys, others = twin.keys()[:10], set(threading.enumerate())
    table.lookup(twin.keys()[10:40])
    with table._backend.frozen:
        for _ in range(50):
            assert np.array_equal(table.prefetch(keys).result(10), twin[keys])
        threads = set(threading.enumerate()) - others
    assert len(threads) < 25
    for thread in threads:
        thread.join()
    before = table.stats()["cache_misses"]
    table.lookup(keys)
    assert table.stats()["cache_misses"] == before > 0


@pytest.mark.parametrize("cache_rows", [None, 1])
def test_prefetch_names_absent_keys(spill, cache_rows):
    table = st.SparseTable(2, cache_rows=cache_rows, spill=cache_rows and spill)
    for key in range(5):
        table[key] = key
    assert table.prefetch(1).result().tolist() == [1, 1]
    assert table.prefetch([9, 2], missing="zeros").result().tolist() == [[0, 0], [2, 2]]
    with pytest.raises(KeyError, match="9"):
        table.prefetch([9, 0]).result()


def test_threads_read_train_and_save_at_once(spill, tmp_path):
    table = st.EmbeddingTable(
        8, optimizer=st.optim.SGD(1), init=st.init.Constant(0), cache_rows=50, spill=spill
    )
    keys, errors, done = np.arange(600), [], threading.Event()
    table.set(keys, 1000.0 * keys[:, None])

    def check(own, rows):
        assert (rows == rows[:, :1]).all() and np.array_equal(rows[:, 0] // 1000, own)

    def repeat(work):
        rng = np.random.default_rng(0)
        try:
            while not done.is_set():
                work(rng.choice(keys, 30))
        except Exception as error:
            errors.append(error)

    def save(_):
        table.save(tmp_path, incremental=True)
        check(keys, st.load(tmp_path)[keys])

    jobs = lambda k: check(k, table[k]), lambda k: check(k, table.prefetch(k).result()), save
    threads = [threading.Thread(target=repeat, args=(job,)) for job in jobs]
    for thread in threads:
        thread.start()
    batches = np.random.default_rng(1).choice(keys, (150, 30))
    for batch in batches:
        table.update(batch, -np.ones((30, 8)))
    done.set()
    for thread in threads:
        thread.join()
    assert not errors
    assert np.array_equal(table[keys][:, 0], 1000 * keys + np.bincount(batches.flat, None, 600))


def test_many_threads_miss_at_once(spill):
    table, twin = (train(each, 20) for each in twins(spill))
    batches, interval = (
        np.random.default_rng(0).choice(twin.keys(), (2000, 5)),
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            rows = list(pool.map(table.lookup, batches))
    finally:
        sys.setswitchinterval(interval)
    assert np.array_equal(rows, twin.lookup(batches))


def test_readers_go_on_while_a_table_is_frozen(spill):
    table, twin = (train(each, 20) for each in twins(spill))
    keys, results = np.append(twin.keys(), 7), []
    with table._backend.frozen:
        reader = threading.Thread(target=lambda: results.append(table.pool(keys[None])))
        reader.start()
        reader.join(30)
        assert np.array_equal(results[0], twin.pool(keys[None]))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"cache_rows": 5}, ValueError, "needs spill="),
        ({"spill": "here"}, ValueError, "needs cache_rows="),
        ({"cache_rows": 0, "spill": "here"}, ValueError, "cache_rows"),
        ({"cache_rows": 0.5, "spill": "here"}, TypeError, "cache_rows"),
        ({"cache_rows": 5, "spill": True}, TypeError, "path of a folder"),
        ({"cache_rows": 5, "spill": "s3://bucket/x"}, ValueError, "local disk"),
        ({"cache_rows": 5, "spill": "simplecache::s3://bucket"}, ValueError, "local disk"),
        ({"cache_rows": 5, "spill": "ftp://me:secret@host"}, ValueError, r"me:\*\*\*@"),
        ({"cache_rows": 5, "spill": __file__}, OSError, "spill folder"),
        ({"cache_rows": 5, "spill": "here", "capacity": 3 * 10**9}, ValueError, "shard it"),
    ],
)
def test_bad_settings_are_refused(tmp_path, monkeypatch, settings, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        st.EmbeddingTable(4, **settings)


def test_a_file_url_names_a_folder_as_it_does_for_a_checkpoint(spill):
    assert st.SparseTable(1, cache_rows=5, spill=f"file://{spill}").spill == spill
