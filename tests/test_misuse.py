"""No input from Python, however wrong, crashes the interpreter. `make sanitize` checks memory."""

import contextlib
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

import sparsetable as st
from tests.helpers import contents, train

ERRORS = TypeError, ValueError, LookupError, ArithmeticError, MemoryError
MISALIGNED = np.frombuffer(bytearray(49), np.float32, offset=1).reshape(3, 4)
ODD = [
    *(None, 0, -1, 3, 2**31, 2**63, 2**70, 1.5, np.nan, True, "sum", "max", b"", ..., slice(1), {}),
    *([], [[]], [0], [0, 3], [0, 1, 3], [1, 2, 3], [[1], [2], [3]], [0, 2**62, 3], [[1, 2], [3]]),
    *(np.zeros(shape, dtype) for shape in [(), 3, (3, 4), (0, 4), (3, 0)] for dtype in "?qfdO"),
    *(MISALIGNED, MISALIGNED[::-1], np.zeros((4, 3), ">f4").T, np.zeros((1,) * 64, int)),
    np.broadcast_to(np.float32(1), (3, 4)),
    st.SelectedRows([1, 1, 2], np.ones((3, 4), np.float32), 5),
    st.LoDTensor(np.zeros((3, 1), int), [[0, 1, 3]]),
]
VAST = [np.broadcast_to(1, 2**45), np.zeros((2**60, 0), "i1")]
METHODS = {
    **dict.fromkeys(["has_key", "index", "erase", "insert", "touch", "usage", "state"], ()),
    **dict.fromkeys(["__getitem__", "__delitem__", "__contains__", "expire", "iter_batches"], ()),
    "get": ("default", "out"),
    "get_into": ("out",),
    "lookup": ("out", "missing"),
    "set": ("values", "casting"),
    "add": ("values",),
    "update": ("grad",),
    "pool": ("offsets", "mode", "weights"),
    "update_pooled": ("grad", "offsets", "mode", "weights"),
}


def one_of(values):
    return some.integers(0, len(values) - 1).map(values.__getitem__)  # arrays do not compare


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=300)
@given(data=some.data())
def test_a_call_works_or_raises_and_changes_nothing(method, data):
    table = train(st.EmbeddingTable(4, optimizer=st.optim.Adam(), seed=0, padding_key=2), 1)
    odd = one_of(ODD + VAST)
    keys = data.draw(some.just([1, 2, 3]) | odd)
    options = data.draw(some.fixed_dictionaries({}, optional=dict.fromkeys(METHODS[method], odd)))
    before = contents(table)
    try:
        getattr(table, method)(keys, **options)
    except ERRORS:
        assert contents(table) == before
    assert np.array_equal(table.index(table.keys()), np.arange(len(table)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*st.ops.__all__[1:], "SelectedRows", "LoDTensor", "hash_keys"])
@settings(max_examples=300)
@given(arguments=some.lists(one_of(ODD), min_size=1, max_size=4))
def test_an_operator_raises_only_errors_that_callers_expect(name, arguments):
    with contextlib.suppress(*ERRORS):
        (getattr(st.ops, name, None) or getattr(st, name))(*arguments)


@pytest.mark.parametrize("kind", [st.SparseTable, st.EmbeddingTable, st.SelectedRows])
def test_a_subclass_that_skips_init_raises(kind):
    class Careless(kind):
        def __init__(self):
            pass

    for call in len, lambda x: x.get(1), lambda x: x.set(1, 1), lambda x: 1 in x:
        with pytest.raises(AttributeError):
            call(Careless())


@pytest.mark.parametrize("bounds", [{}, {"admit_after": 2, "max_rows": 9000, "padding_key": 0}])
def test_inputs_that_another_thread_changes_leave_the_table_consistent(bounds):
    table, rng = st.EmbeddingTable(8, optimizer=st.optim.SGD(), **bounds), np.random.default_rng(0)
    keys, offsets, stop = np.arange(40_000), np.arange(0, 40_001, 4), threading.Event()
    grad, dense = np.ones((40_000, 8), np.float32), np.ones((40_000, 8), np.float32)

    def scribble():
        while not stop.is_set():
            keys[:] = rng.integers(0, 40_000, len(keys))
            offsets[5000], keys[-1] = 2**40, 2**40
            offsets[5000], keys[-1] = 20_000, 0

    calls = [
        lambda: table.update(keys, grad),
        lambda: table.pool(keys, offsets),
        lambda: table.update_pooled(keys, grad[:10_000], offsets),
        lambda: table.erase(keys),
        lambda: st.ops.copy_matrix_rows(grad, keys, dense, False),
        lambda: st.ops.lookup_table(dense, keys[:, None]),
    ]
    scribbler = threading.Thread(target=scribble)
    scribbler.start()
    try:
        for call in calls * 15:
            with contextlib.suppress(ValueError, IndexError):
                call()
    finally:
        stop.set()
        scribbler.join()
    assert table.step >= 15 and len(table) <= (table.max_rows or len(table))
    assert np.array_equal(table.index(table.keys()), np.arange(len(table)))
