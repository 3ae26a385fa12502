"""Vast and endless inputs are refused at once: not after taking all the memory, or for ever."""

import itertools
import resource
import signal
import tracemalloc

import numpy as np
import pytest

import sparsetable as st
from tests.helpers import run_python

ERRORS = TypeError, ValueError, LookupError, OverflowError


def vast_inputs():
    looped, doubling = [], [1]
    looped += [looped, looped]
    for _ in range(50):
        doubling = [doubling, doubling]
    yield from (range(2**31 + 1), range(2**80), [range(2**31 + 1)], [[0] * 2**16] * 2**16)
    yield from (looped, doubling, [[[]] * 2**16] * 2**16)
    for dtype in "i8", "i4", "f4", "O", "U1":
        yield np.broadcast_to(np.ones((), dtype), 2**31 + 1)
    yield from (itertools.count(1), itertools.repeat([0]))


def calls():
    table, one = st.EmbeddingTable(1, optimizer=st.optim.SGD()), np.ones((1, 1), np.float32)
    rows, ops = st.SelectedRows([0], one, 1), st.ops
    return {
        "dim": st.SparseTable,
        "capacity": lambda x: st.SparseTable(1, capacity=x),
        "missing": lambda x: table.lookup(1, missing=x),
        "lr": st.optim.SGD,
        "pooled keys": table.pool,
        "bags": lambda _: table.pool(np.zeros((2**31 + 1, 0), int)),
        "set's keys": lambda x: table.set(x, [1, 2]),
        "values": lambda x: table.set(1, x),
        "added values": lambda x: table.add(1, x),
        "default": lambda x: table.get(1, x),
        "out": lambda x: table.get(1, out=x),
        "gradient": lambda x: table.update(1, x),
        "offsets": lambda x: table.pool([1], x),
        "weights": lambda x: table.pool([1], weights=x),
        "hashed": lambda x: st.hash_keys(x, salt=["a", "b", "c"]),
        "columns": lambda _: st.hash_keys(np.zeros((0, 2**31 + 1), int), salt=["a"]),
        "salt": lambda x: st.hash_keys([1], salt=x),
        "rows": lambda x: st.SelectedRows(x, one),
        "value": lambda x: st.SelectedRows([0], x),
        "set in rows": lambda x: rows.set(0, x),
        "lod": lambda x: st.LoDTensor(one, x),
        "level": lambda x: st.LoDTensor(one, [x]),
        "shape": lambda x: ops.fill(x, [1, 2]),
        "filling": lambda x: ops.fill(1, x, dtype=int),
        "ids": lambda x: ops.lookup_table(one, x),
        "w": lambda x: ops.lookup_table(x, [[0]]),
        "index": lambda x: ops.copy_matrix_rows(one, x, one, True),
        "dst": lambda x: ops.copy_matrix_rows(one, [0], x, True),
        "dense": lambda x: ops.add_to_dense(rows, x),
        "parts": lambda x: ops.merge_ids([0], x, [one]),
        "parts' rows": lambda x: ops.merge_ids([0], [[0]], x),
        "height_sections": lambda x: ops.split_selected_rows(rows, x),
    }


def try_all():
    """Prints the calls that were not refused in little memory. A hang ends the process."""
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    signal.alarm(60)
    for name, call in calls().items():
        for number, vast in enumerate(vast_inputs()):
            try:
                call(vast)
                print(name, number, "was taken", flush=True)
            except ERRORS:
                pass
            except MemoryError:
                print(name, number, "ran out of memory", flush=True)


@pytest.mark.measures_memory
def test_a_vast_or_endless_argument_is_refused():
    assert run_python("from tests.faults.test_absurd import try_all; try_all()") == ""


def test_a_list_that_is_longer_than_its_place_is_not_converted():
    table = st.EmbeddingTable(2, optimizer=st.optim.SGD())
    tracemalloc.start()
    for call in table.set, table.add, table.get, table.update:
        with pytest.raises(ValueError, match="1000000"):
            call([1], range(10**6))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**6


@pytest.mark.parametrize(
    "keys", [range(0), range(5, -9, -3), range(2**62 - 3, 2**62 + 3), range(-(2**63), 2**64, 2**61)]
)
def test_a_range_gives_the_keys_of_its_list(keys):
    table = st.EmbeddingTable(1)
    assert np.array_equal(table[keys], table[list(keys)])
    assert np.array_equal(st.hash_keys(keys), st.hash_keys(list(keys)))


def test_out_may_be_the_value_that_is_read():
    for read in "get", "get_into":
        rows = st.SelectedRows([0, 1, 2], np.array([[1.0], [2.0], [3.0]]))
        getattr(rows, read)([2, 0, 1], out=rows.value)
        assert rows.value.tolist() == [[3], [1], [2]]


def test_a_refused_value_leaves_selected_rows_as_they_were():
    rows = st.SelectedRows([1], [[2.0]], 3)
    with pytest.raises(ValueError):
        rows.value = np.ones((2, 1))
    assert rows.to_dense().tolist() == [[0], [2], [0]]
