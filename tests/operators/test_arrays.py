import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as some
from numpy.testing import assert_allclose, assert_array_equal

import sparsetable as st
from sparsetable import LoDTensor, SelectedRows, ops
from tests.helpers import DTYPES

W = np.arange(12, dtype=np.float32).reshape(6, 2)


def each_kind_of_w():
    selected = SelectedRows(np.arange(6)[::-1], W[::-1], 6)
    tables = [kind.from_selected_rows(selected) for kind in (st.SparseTable, st.EmbeddingTable)]
    return [W, np.asfortranarray(W), torch.tensor(W), selected, *tables]


@pytest.mark.parametrize("w", each_kind_of_w(), ids=type)
@pytest.mark.parametrize("padding", [None, 2, -1])
def test_lookup_and_its_gradient_match_torch(w, padding):
    ids = np.array([[5, 2, 0], [2, 5, 5]])
    weight = torch.tensor(W, requires_grad=True)
    expected = weight[ids] * torch.tensor(ids != 2 if padding else ids >= 0)[..., None]
    grad = torch.arange(12.0).reshape(2, 3, 2)
    expected.backward(grad)
    ids = np.where(ids == 2, padding or 2, ids)[..., None]
    assert_array_equal(ops.lookup_table(w, ids, padding_idx=padding), expected.detach())
    sparse = ops.lookup_table_grad(w, ids, grad, padding_idx=padding, is_sparse=True)
    assert padding not in sparse.rows.tolist()
    assert_allclose(sparse.get(np.arange(6)), weight.grad, 1e-6)
    default = ops.lookup_table_grad(w, ids, grad, padding_idx=padding)
    assert isinstance(default, np.ndarray) == hasattr(w, "shape")
    if not isinstance(w, st.SparseTable):
        dense = ops.lookup_table_grad(w, ids, grad, padding_idx=padding, is_sparse=False)
        assert_allclose(dense, weight.grad, 1e-6)
    assert ops.lookup_table(w, np.empty((0, 1), int), padding_idx=padding).shape == (0, 2)


@pytest.mark.parametrize("w", each_kind_of_w()[:-1], ids=type)
@pytest.mark.parametrize("lacking", [6, -1])
def test_an_id_that_w_lacks_is_an_error(w, lacking):
    with pytest.raises(LookupError, match=str(lacking)):
        ops.lookup_table(w, [[0], [lacking]])
    with pytest.raises(LookupError, match=str(lacking)):
        ops.lookup_table_grad(w, [[0], [lacking]], np.ones((2, 2)))


def test_lookup_keeps_the_lod_and_an_embedding_table_knows_every_id():
    table, lod = st.EmbeddingTable(3), [[0, 1, 3], [0, 2, 2, 3]]
    found = ops.lookup_table(table, LoDTensor([[7], [-8], [9]], lod))
    assert found.lod == lod
    assert_array_equal(found.data, table[[7, -8, 9]])
    assert len(table) == 0


def test_fill_is_exact():
    assert ops.fill((2, 2), [1, 2, 3, 4]).tolist() == [[1, 2], [3, 4]]
    assert ops.fill([1], [0.1]).dtype == np.float32
    assert ops.fill([2], [2**62 + 1, 3.0], dtype="int64").tolist() == [2**62 + 1, 3]
    assert ops.fill([], 0.1, dtype="float64", device="cuda", force_cpu=True) == 0.1
    assert ops.fill((0, 3), [], dtype="int32").shape == (0, 3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [0, 1, 5, 33])
@pytest.mark.parametrize("order", ["C", "F"])
def test_copying_rows_matches_numpy(dtype, width, order):
    rng = np.random.default_rng(width)
    src = rng.integers(0, 100, (40, width)).astype(dtype, order)
    index = rng.integers(0, 30, 40)
    gathered, scattered, expected = (np.zeros((n, width), dtype, order) for n in (40, 30, 30))
    assert ops.copy_matrix_rows(src, index, gathered, True) is gathered
    ops.copy_matrix_rows(src, index, scattered, False)
    for i, row in zip(index, src, strict=True):
        expected[i] = row
    assert_array_equal(gathered, src[index])
    assert_array_equal(scattered, expected)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_a_scatter_keeps_the_last_at_any_thread_count(threads, count):
    threads(count)
    dst, positions = np.zeros((1000, 4), np.int64), np.arange(100_000)
    ops.copy_matrix_rows(np.repeat(positions[:, None], 4, 1), positions % 1000, dst, False)
    assert (dst == positions[-1000:, None]).all()


@pytest.mark.parametrize("is_src_index", [True, False])
def test_the_source_and_the_index_may_overlap_the_destination(is_src_index):
    order = np.random.default_rng(0).permutation(30_000)
    memory = order[:, None].copy()
    ops.copy_matrix_rows(memory, memory[:, 0], memory, is_src_index)
    assert_array_equal(memory[:, 0], order[order] if is_src_index else np.arange(30_000))


@pytest.mark.parametrize(
    ("offsets", "starts", "order", "forwards", "backwards"),
    [
        (
            [0, 4, 9, 12],
            [0, 3, 6, 9, 11, 12],
            [1, 0, 2],
            [4, 0, 9, 5, 1, 10, 6, 2, 11, 7, 3, 8],
            [8, 3, 11, 7, 2, 10, 6, 1, 9, 5, 0, 4],
        ),
        ([0, 2, 2, 5], [0, 2, 4, 5], [2, 0, 1], [2, 0, 3, 1, 4], [4, 1, 3, 0, 2]),
    ],
)
def test_paddles_worked_sequences(offsets, starts, order, forwards, backwards):
    x = LoDTensor(np.arange(offsets[-1])[:, None], [offsets])
    for reverse, rows in (False, forwards), (True, backwards):
        batch = ops.sequence_to_batch(x, reverse=reverse)
        assert (batch.starts.tolist(), batch.order.tolist()) == (starts, order)
        assert batch.source_rows.tolist() == batch.data[:, 0].tolist() == rows


@given(some.lists(some.integers(0, 6), max_size=20), some.booleans())
def test_sequences_go_by_time_step_and_back(lengths, reverse):
    offsets = np.cumsum([0, *lengths]).tolist()
    data = np.arange(offsets[-1] * 4).reshape(-1, 2, 2)
    batch = ops.sequence_to_batch(LoDTensor(data, [offsets]), reverse=reverse)
    longest_first = sorted(np.split(data, offsets[1:-1]), key=len, reverse=True)
    sequences = [s[::-1] if reverse else s for s in longest_first]
    assert batch.data.tolist() == [s[t].tolist() for t in range(6) for s in sequences if t < len(s)]
    batch.data = -batch.data[:, 0]
    restored = ops.batch_to_sequence(batch)
    assert restored.lod == [offsets]
    assert_array_equal(restored.data, -data[:, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda dst: ops.copy_matrix_rows(W[:, :1], [0, 1], dst, True), ValueError, "6, 1.*2, 2"),
        (lambda dst: ops.copy_matrix_rows(W[0], [0, 1], dst, True), ValueError, r"\(2,\).*2, 2"),
        (lambda dst: ops.copy_matrix_rows(W, [0], dst, True), ValueError, r"2 rows.*\(1,\)"),
        (lambda dst: ops.copy_matrix_rows(W, [0, 6], dst, True), IndexError, "6 is outside.*src"),
        (lambda dst: ops.copy_matrix_rows(W[:2], [0, -1], dst, False), IndexError, "-1.*dst"),
        (
            lambda dst: ops.copy_matrix_rows([[1] * 2] * 2, [0, 1], dst, True),
            TypeError,
            "int64.*float32",
        ),
        (lambda _: ops.fill((2, 2), [1, 2, 3]), ValueError, "4 elements.*has 3"),
        (lambda _: ops.fill([1], [1.5], dtype="int32"), TypeError, "1.5"),
        (lambda _: ops.lookup_table(W, [1, 2]), ValueError, r"axis of 1.*\(2,\)"),
        (lambda _: ops.lookup_table(W[0], [[1]]), ValueError, "rank 2"),
        (lambda _: ops.lookup_table_grad(W, [[1]], W), ValueError, r"\(1, 2\).*\(6, 2\)"),
        (lambda _: LoDTensor(W, [[0, 5]]), ValueError, "6; got 0 and 5"),
        (lambda _: LoDTensor(W, [[0, 4, 3, 6]]), ValueError, "4 then 3"),
        (lambda _: LoDTensor(W, [[0, 3], [0, 2, 6]]), ValueError, "2; got 0 and 3"),
        (lambda _: LoDTensor(W, [0, 6]), ValueError, "flat list"),
        (lambda _: ops.sequence_to_batch(LoDTensor(W, [[0, 1], [0, 6]])), ValueError, "1 level.*2"),
    ],
)
def test_errors_name_both_sides_before_anything_is_written(call, error, message):
    dst = np.full((2, 2), 9, np.float32)
    with pytest.raises(error, match=message):
        call(dst)
    assert (dst == 9).all()
