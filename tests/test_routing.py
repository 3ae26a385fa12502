"""Dividing a batch among shards, which needs no Ray."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsetable as st
from sparsetable._backend.fetched import Spare
from sparsetable._backend.routing import MAX_SHARDS, RoutedBatch, Routing
from sparsetable._store.base import Gradient, Layout
from sparsetable._store.cpu.runtime import kernels
from tests.helpers import EDGE_KEYS


@pytest.mark.parametrize("size", [0, 1, 33, 5000])
@pytest.mark.parametrize("form", ["plain", "strided", "broadcast", "transposed"])
def test_a_batch_is_divided_and_summed_as_numpy_would(size, form):
    rng, routing = np.random.default_rng(size), Routing(5)
    keys, wide = rng.integers(-size, size + 1, size) << 40, rng.standard_normal((size, 6))
    rows = {
        "plain": wide[:, :3].copy(),
        "strided": wide[:, :3],
        "broadcast": np.broadcast_to([1.0, -2, 3], (size, 3)),
        "transposed": np.asfortranarray(wide[:, :3]),
    }[form]
    batch = RoutedBatch(keys, routing)
    sums, largest = batch.sums(Gradient(keys, rows))
    expected = sorted(dict.fromkeys(keys.tolist()), key=lambda k: routing.owners(np.array([k]))[0])
    assert batch.distinct.tolist() == expected
    assert batch.counts(None).tolist() == [(keys == key).sum() for key in expected]
    assert sums.tolist() == [sum(rows[keys == key]).tolist() for key in expected]
    assert np.abs(sums).max(initial=0) <= largest < 100
    assert_array_equal(batch.spread([k for (k,) in batch.split()], np.empty_like(keys)), keys)


def test_the_hash_is_even_and_is_the_one_that_checkpoints_name():
    for keys in np.arange(30_000), np.arange(30_000) << 40, np.arange(30_000) * -6:
        assert np.bincount(Routing(3).owners(keys)) == pytest.approx([10_000] * 3, rel=0.04)
    assert Routing(1000).description()["hash"] == 1
    assert Routing(1000).owners(np.array(EDGE_KEYS)).tolist() == [
        328,
        741,
        667,
        713,
        604,
        333,
        32,
        254,
    ]


@pytest.mark.parametrize("shards", [1, 3, 1000, MAX_SHARDS])
def test_owners_are_the_released_hash_for_any_number_of_shards(shards):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, 2000)
    hashes = keys.view(np.uint64) + np.uint64(0x2545F4914F6CDD1D)
    for _ in range(2):
        hashes = (hashes ^ hashes >> 32) * np.uint64(0xD6E8FEB86659FD93)
    expected = [each * shards >> 64 for each in (hashes ^ hashes >> 32).tolist()]
    assert Routing(shards).owners(keys).tolist() == expected


@pytest.mark.parametrize("shards", [1, 2, 2000])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_weighted_batch_has_the_sums_of_a_local_table(shards, dtype):
    rng, size = np.random.default_rng(0), 150_000
    keys, rows = rng.zipf(1.1, size), rng.standard_normal((size // 5, 5)).astype(dtype)
    sources, weights = np.arange(size) // 5, rng.random(size).astype(dtype)
    batch, table = RoutedBatch(keys, Routing(shards)), st.SparseTable(5, dtype=dtype)
    table.add(keys, weights[:, None] * rows[sources])
    sums, bound = batch.sums(Gradient(keys, rows, sources, weights))
    assert sums.tobytes() == table[batch.distinct].tobytes()
    assert np.abs(sums).max() <= bound < 10 * np.abs(sums).max()
    assert_array_equal(keys[batch.first], batch.distinct)
    assert_array_equal(keys[batch.last], batch.distinct)
    parts = [part for _, part in batch.split(sums)]
    assert_array_equal(batch.spread(parts, np.empty((size, 5), dtype)), table[keys])


@pytest.mark.parametrize("term", [np.nan, -np.inf, 3e38])
def test_a_sum_that_stops_being_finite_late_in_the_batch_has_no_bound(term):
    keys, rows = np.arange(10_001) % 10_000, np.ones((10_001, 1), np.float32)
    rows[0], rows[-1] = 3e38, term
    assert RoutedBatch(keys, Routing(2)).sums(Gradient(keys, rows))[1] == np.inf


def test_rows_of_the_wrong_shape_are_not_spread():
    batch = RoutedBatch(np.arange(10), Routing(2))
    ours, theirs = (keys for (keys,) in batch.split())
    for wrong in None, theirs[1:], theirs.astype(np.int32):
        with pytest.raises(ValueError, match="shard 1"):
            batch.spread([ours, wrong], np.empty(10, np.int64))


@pytest.mark.parametrize("shards", [1, 3, 70])
@pytest.mark.parametrize("count", [0, 1, 5000])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_keys_and_terms_go_to_their_owners_in_order(shards, count, dtype):
    rng, routing = np.random.default_rng(count), Routing(shards)
    keys, places = rng.integers(-900, 900, count) << 50, np.empty(count, np.int64)
    counts, rows = rng.integers(1, 9, count), rng.random((count, 6), dtype)[:, ::2]
    distinct = kernels.number_by_owner(keys, shards, places)
    assert np.array_equal(np.concatenate(distinct)[places], keys)
    parts = zip(distinct, *kernels.terms_by_owner(keys, counts, rows, shards, 3), strict=True)
    for shard, (own, *terms) in enumerate(parts):
        at = np.flatnonzero(routing.owners(keys) == shard)
        assert np.array_equal(routing.positions(keys)[shard], at)
        assert own.tolist() == list(dict.fromkeys(keys[at].tolist()))
        assert all(map(np.array_equal, terms, (keys[at], counts[at], rows[at] / 3)))


def test_a_message_gives_back_its_arrays_with_their_rows_flat():
    cube = np.arange(30, dtype=np.float32).reshape(3, 5, 2)
    arrays = [np.ones(3, bool), cube[:, ::2], np.empty((0, 4)), np.arange(5)]
    message = np.full(kernels.message_size(arrays) + 16, 7, np.uint8)
    kernels.pack_arrays(arrays, message)
    arrays[1] = arrays[1].reshape(3, 6)
    for got, sent in zip(kernels.unpack_arrays(message), arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
    assert not message[-16:].any()
    with pytest.raises(ValueError, match="does not fit"):
        kernels.pack_arrays(arrays, message[:-17])


def test_a_spare_table_is_kept_only_for_the_same_layout():
    spare, tables = Spare(), []
    for padding_key in None, None, 7:
        with spare.borrowed(Layout((4,), np.dtype("float32"), padding_key=padding_key)) as table:
            tables.append(table)
    assert tables[0] is tables[1]
    assert [table.config.padding_key for table in tables] == [None, None, -1]
