import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsetable as st
from sparsetable.distributed import _parcel
from tests.distributed.common import ADAM, COUNTING, KEYS, count, keys_of, on_shard, record_calls
from tests.helpers import EDGE_KEYS, contents, each_optimizer, train


@pytest.mark.parametrize("shards", [1, 2, 3])
@pytest.mark.parametrize(
    "settings", [{}, {"admit_after": 3}, {"dtype": "bfloat16"}, {"padding_key": 0}], ids=str
)
def test_training_has_the_bits_of_a_local_table(new_sharded, shards, settings):
    tables = (
        st.EmbeddingTable(5, **ADAM, **settings),
        new_sharded(5, shards=shards, **ADAM, **settings),
    )
    for table in tables:
        train(table, 5)
        for keys in [7], [], [7, 7], EDGE_KEYS:  # most of which miss a shard
            count(table, keys)
        table.optimizer.lr = 0.5
        table.touch([7, 7, 8])
        table.add([3, 3], 0.1)
        train(table, range(5, 9))
    assert contents(tables[1]) == contents(tables[0])
    assert tables[1].stats() | {"nbytes": 0} == tables[0].stats() | {"nbytes": 0}


@each_optimizer
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_pooling_has_the_bits_of_a_local_table(new_sharded, optimizer, mode):
    settings = {"optimizer": optimizer, "seed": 1, "padding_key": 4, "dtype": "float16"}
    local, table = st.EmbeddingTable(19, **settings), new_sharded(19, shards=3, **settings)
    rng = np.random.default_rng(0)
    for missing in "init", "zeros", "init":
        offsets = np.cumsum([0, *rng.integers(0, 30, 50)])
        keys, grad = rng.integers(0, 400, offsets[-1]), rng.standard_normal((50, 19))
        bags = {"mode": mode, "weights": None if mode == "max" else rng.random(len(keys))}
        ours, theirs = (t.pool(keys, offsets, missing=missing, **bags) for t in (table, local))
        assert ours.tobytes() == theirs.tobytes()
        for each in table, local:
            each.update_pooled(keys, grad, offsets, **bags)
    assert contents(table) == contents(local)


def test_pooling_names_absent_keys_and_sees_no_rows_of_an_earlier_batch(new_sharded):
    table = new_sharded(1, padding_key=0, missing="error")
    table.set([-1, 1, 2], [[1], [2], [4]])
    for keys, total in ([-1, 1, 2, 0], 7), ([0], 0), ([], 0), ([2, 2], 8):
        assert table.pool(keys, [0, len(keys)]) == total
    with pytest.raises(KeyError, match=r"table: 9, 8\."):
        table.pool([[0, 9, 1, 8]])


def test_large_batches_have_the_same_bits_too(new_sharded):
    local, table = st.EmbeddingTable(33, **ADAM), new_sharded(33, **ADAM)
    for each in local, table:
        train(each, 2, keys=10**6, batch=150_000)
    assert contents(table) == contents(local)


@pytest.mark.parametrize("rows", [0, 1, 5000, 100_000])
@pytest.mark.parametrize("most", [1, 3])
def test_a_message_arrives_equal_even_if_its_pieces_lie_apart(rows, most):
    array = np.arange(8 * rows, dtype=np.float32).reshape(-1, 8)
    message = [array, array[:, ::2], array[:0], array[:9].astype("bfloat16")]
    parcels = _parcel.pack(message, most)
    assert len(parcels) <= most
    for got, sent in zip(_parcel.unpack(pickle.loads(pickle.dumps(parcels))), message, strict=True):
        assert_array_equal(got, sent, strict=True)


def test_keys_that_change_between_calls_are_divided_anew(new_sharded):
    table, keys = new_sharded((), **COUNTING), KEYS.copy()
    table.lookup(keys)
    keys[-1] = 99
    count(table, keys)
    assert table[[19, 99]].tolist() == [0, 1]


def test_a_step_is_one_round_of_calls_and_each_key_travels_once(new_sharded, monkeypatch):
    table, calls = train(new_sharded(3, shards=3, **ADAM), 2), record_calls(monkeypatch)
    table.lookup(np.tile(KEYS, 5))
    count(table, np.tile(KEYS, 5))
    assert [method for method, _ in calls] == ["read"] * 3 + ["step"] * 3
    asked = [arguments[1] for _, arguments in calls[:3]]
    sent = [arguments[-1].gradient for _, arguments in calls[3:]]
    assert sorted(np.concatenate(asked)) == KEYS.tolist()
    assert sorted(np.concatenate([gradient.keys for gradient in sent])) == KEYS.tolist()
    assert all((gradient.counts == 5).all() for gradient in sent)


def test_bad_input_is_refused_before_anything_is_sent(new_sharded, monkeypatch):
    table, calls = new_sharded(2, height_sections=[5, 5], **ADAM), record_calls(monkeypatch)
    for error, call in [
        (TypeError, lambda: table.lookup([1.5])),
        (ValueError, lambda: table.update([1, 7], np.ones((2, 3)))),
        (FloatingPointError, lambda: table.update([1, 7], [[1, 1], [1, np.nan]])),
        (FloatingPointError, lambda: table.update([1, 1], [[1, 3e38], [1, 3e38]])),
        (ValueError, lambda: table.pool([1, 7], [0, 3])),
        (IndexError, lambda: table.set([1, 10], 1)),
        (IndexError, lambda: table.lookup([-1])),
        (IndexError, lambda: table.update([1, 10], np.ones((2, 2)))),
        (TypeError, lambda: table.index([1])),
        (ValueError, lambda: setattr(table, "max_rows", 1)),
    ]:
        with pytest.raises(error):
            call()
    assert calls == []


@pytest.mark.parametrize("shard", [0, 1, 2])
def test_an_overflow_on_one_shard_changes_none(new_sharded, shard):
    table = new_sharded((), shards=3, **COUNTING)
    key = keys_of(table, shard)[0]
    table[key] = 3e38
    before = contents(table)
    with pytest.raises(FloatingPointError, match=f"key {key} "):
        table.update(KEYS, np.full(len(KEYS), -1e38))
    assert contents(table) == before
    count(table)
    assert (len(table), table.step) == (len(KEYS), 1)


def test_height_sections_route_by_ranges(new_sharded):
    table = new_sharded((), height_sections=[4, 0, 6], padding_key=-1, **COUNTING)
    count(table, [9, 3, -1, 4, 0])
    held = [
        on_shard(table, i, lambda shard: shard.rows.backend.export(["keys"])["keys"].tolist())
        for i in range(3)
    ]
    assert held == [[3, 0], [], [9, 4]]
    assert table[[-1, 4, 5]].tolist() == [0, 1, 0]
    assert (10 in table, table.erase([-5, 10])) == (False, 0)


def test_max_rows_is_divided_and_each_shard_evicts_its_oldest(new_sharded):
    evicted = {}

    def on_evict(keys, rows):
        assert not table.has_key(keys).any()
        evicted.update(zip(keys.tolist(), rows.tolist(), strict=True))

    table = new_sharded((), shards=3, max_rows=7, on_evict=on_evict, **COUNTING)
    for key in KEYS:
        count(table, [key])
        assert len(table) <= 7
    newest = [keys_of(table, shard)[-rows:] for shard, rows in enumerate([3, 2, 2])]
    assert sorted(table) == sorted(np.concatenate(newest))
    assert evicted == dict.fromkeys(set(KEYS.tolist()) - set(table), 1)
    table.max_rows = 3
    assert (len(table), table.max_rows, table.stats()["evicted"], len(evicted)) == (3, 3, 37, 37)
    count(table, [])
    assert (table.expire(0), len(table), len(evicted)) == (3, 0, 40)


def test_a_prefetch_has_the_writes_before_it_and_none_after(new_sharded):
    table, ahead = new_sharded((), **COUNTING), []
    for _ in range(20):
        ahead.append(table.prefetch(KEYS))
        count(table)
    assert all(rows.done() for rows in ahead)
    assert [set(rows.result()) for rows in ahead] == [{step} for step in range(20)]
    absent = table.prefetch([5, 77], missing="error")
    with pytest.raises(KeyError, match="77"):
        absent.result()


def test_a_prefetch_returns_before_the_shards_answer(new_sharded, tmp_path):
    table, gate = new_sharded((), shards=1, **COUNTING), tmp_path / "gate"

    def slow_down(shard):
        def read(*arguments):
            while not gate.exists():
                pass
            return type(shard.rows).read(shard.rows, *arguments)

        shard.rows.read = read

    on_shard(table, 0, slow_down)
    rows = table.prefetch(KEYS)
    is_done = rows.done()
    gate.touch()
    assert not is_done
    assert rows.result().shape == KEYS.shape


def test_the_operators_take_a_sharded_table(new_sharded):
    local, table = st.EmbeddingTable(4, **ADAM), new_sharded(4, **ADAM)
    ids = st.LoDTensor(np.array([[5], [-9], [0], [5]]), [[0, 1, 4]])
    for each in local, table:
        each.update(st.ops.lookup_table_grad(each, ids, np.ones((4, 4)), padding_idx=0))
    rows = st.ops.lookup_table(table, ids, padding_idx=0)
    assert_array_equal(rows.data, st.ops.lookup_table(local, ids, padding_idx=0).data)
    assert rows.lod == ids.lod
    assert sorted(st.ops.extract_rows(table).ravel()) == [-9, 5]
    twin = type(table).from_selected_rows(table.to_selected_rows(), shards=3)
    assert_array_equal(twin[[5, -9]], local[[5, -9]])


def test_no_way_leads_to_shards_on_a_gpu(new_sharded, tmp_path):
    table = new_sharded(2)
    table.save(tmp_path)
    for call in lambda: table.to("cuda:0"), lambda: new_sharded.load(tmp_path, device="cuda"):
        with pytest.raises(ValueError, match="a ShardedTable is on the CPU"):
            call()


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"shards": 0}, ValueError),
        ({"name": 5}, TypeError),
        ({"max_rows": 2, "shards": 3}, ValueError),
        ({"height_sections": [5, 5], "shards": 3}, ValueError),
        ({"height_sections": [5, -1]}, ValueError),
        ({"height_sections": range(10**18)}, ValueError),
        ({"height_sections": []}, ValueError),
        ({"epmap": itertools.repeat("127.0.0.1")}, ValueError),
        ({"table_names": itertools.repeat("a")}, ValueError),
        ({"shards": 2**16}, ValueError),  # more processes than this machine holds
        ({"device": "cuda"}, ValueError),
        ({"trainers": 10**12}, ValueError),
        ({"timeout": 1e300}, ValueError),
        ({"table_names": "ab"}, TypeError),
        ({"table_names": ["a", "a"]}, ValueError),
        ({"epmap": ["no-such-node"]}, ValueError),
        ({"trainers": 0}, ValueError),
        ({"trainer_id": 2, "trainers": 2}, ValueError),
        ({"timeout": 0}, ValueError),
        ({"address": "127.0.0.1:1"}, ValueError),  # this process is in another cluster
        ({"optimizer": "adam"}, TypeError),
    ],
    ids=str,
)
def test_bad_settings_are_named(new_sharded, settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        new_sharded(2, **settings)
