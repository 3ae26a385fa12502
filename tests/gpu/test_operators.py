"""Each operator gives on a GPU what it gives on the CPU, where tests/operators checks it."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparsetable as st
from sparsetable import LoDTensor, SelectedRows, ops

IDS = np.array([[5], [2], [0], [2], [5], [5], [9]])


def dense(put, dtype, rows=10):
    return put((np.arange(rows * 4) % 7).astype(dtype).reshape(rows, 4))


def repeated(put, dtype):
    return SelectedRows(put(IDS[:, 0]), dense(put, dtype, 7), 10)


def distinct(put, dtype):
    return SelectedRows([9, 5, 2, 0], dense(put, dtype, 4), 10)


def as_table(x, put, dtype):
    out = dense(put, dtype, 3)
    reads = x.has_key([5, 6]), x.index([2, 6]), 9 in x, x.get([5, 6], 1), x.get_into([1, 2, 3], out)
    return reads, out, x.set([7, 2], dense(put, dtype, 2)), x, x.set([2, 7], x.value[:2]), x


def sequences(put, dtype, reverse):
    batch = ops.sequence_to_batch(LoDTensor(dense(put, dtype), [[0, 2, 2, 7, 10]]), reverse=reverse)
    return batch.data, batch.starts, batch.source_rows, batch.order, ops.batch_to_sequence(batch)


def routed(put, dtype):
    parts = ops.split_ids(put(IDS), 3)
    return parts, ops.merge_ids(IDS, parts, [dense(put, dtype, len(part)) for part in parts])


def overlapping(put, dtype, is_src_index):
    both = dense(put, dtype)
    return ops.copy_matrix_rows(both[:7], IDS[:, 0] % 7, both[3:], is_src_index)


CALLS = {
    "merge": lambda *a: repeated(*a).merge(),
    "norm": lambda *a: repeated(*a).norm(),
    "to_dense": lambda *a: repeated(*a).to_dense(),
    "to_scipy": lambda *a: repeated(*a).to_scipy().toarray().tolist(),
    "arithmetic": lambda *a: 2 * repeated(*a) + distinct(*a),
    "copies": lambda *a: (copy.copy(repeated(*a)), pickle.loads(pickle.dumps(distinct(*a))) * 2),
    "repeated as a table": lambda *a: as_table(repeated(*a), *a),
    "distinct as a table": lambda *a: as_table(distinct(*a), *a),
    "tables": lambda *a: st.SparseTable.from_selected_rows(repeated(*a)).to_selected_rows(),
    "extract_rows": lambda *a: ops.extract_rows(repeated(*a)),
    "lookup_table": lambda *a: [
        ops.lookup_table(w, LoDTensor(IDS, [[0, 3, 7]]), padding_idx=2)
        for w in (dense(*a), repeated(*a), dense(*a)[:, ::2])
    ],
    "lookup_table_grad": lambda *a: [
        ops.lookup_table_grad(w, a[0](IDS), dense(*a, 7), padding_idx=2)
        for w in (dense(*a), distinct(*a))
    ],
    "gather": lambda *a: ops.copy_matrix_rows(dense(*a), IDS[:, 0], dense(*a, 7), True),
    "scatter": lambda *a: ops.copy_matrix_rows(dense(*a, 7), IDS[:, 0], dense(*a), False),
    "overlapping": lambda *a: (overlapping(*a, True), overlapping(*a, False)),
    "sequences": lambda *a: (sequences(*a, False), sequences(*a, True)),
    "merge_add": lambda *a: ops.merge_add(repeated(*a), distinct(*a)),
    "merge_average": lambda *a: ops.merge_average(repeated(*a), distinct(*a)),
    "add_to_dense": lambda *a: ops.add_to_dense(repeated(*a), dense(*a)),
    "clip_by_norm": lambda *a: ops.clip_by_norm(repeated(*a), 2),
    "routing": routed,
    "split_selected_rows": lambda *a: ops.split_selected_rows(repeated(*a), [3, 0, 7]),
    "nothing": lambda put, dtype: [
        (x := SelectedRows([], dense(put, dtype, 0), 2)).merge(),
        (x.norm(), x.to_dense(), x.get([1]), ops.split_ids(put(IDS[:0]), 2)),
        ops.batch_to_sequence(ops.sequence_to_batch(LoDTensor(x.value, [[0]]))),
    ],
}


def assert_same(there, here, gpu):
    if isinstance(here, SelectedRows):
        assert_same(
            [there.rows, there.value, there.height], [here.rows, here.value, here.height], gpu
        )
    elif isinstance(here, LoDTensor):
        assert_same([there.data, there.lod], [here.data, here.lod], gpu)
    elif isinstance(here, list | tuple):
        for pair in zip(there, here, strict=True):
            assert_same(*pair, gpu)
    elif isinstance(here, np.ndarray):
        assert (type(there), there.dtype, there.shape) == (gpu.xp.ndarray, here.dtype, here.shape)
        assert_allclose(there.get().astype(complex), here.astype(complex), 1e-6)
    else:
        assert there == pytest.approx(here)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int8", "complex64"])
def test_an_operator_agrees_with_the_cpu(gpu, call, dtype):
    assert_same(call(gpu.put, dtype), call(np.asarray, dtype), gpu)


def test_moving_filling_and_paddles_file(gpu, tmp_path):
    here = repeated(np.asarray, "float32")
    assert_same(there := here.to(gpu.name), here, gpu)
    st.io.write_paddle(there, tmp_path / "rows")
    for back in there.to("cpu"), st.io.read_paddle(tmp_path / "rows"):
        assert back.value.tolist() == here.value.tolist()
    there.value = np.ones((7, 1), np.int8)
    assert there.device == pickle.loads(pickle.dumps(there)).device == gpu.name
    assert st.SparseTable.from_selected_rows(there, dtype="float32")[5].tolist() == [3]
    filled = ops.fill([2], [2**62 + 1, 3.0], dtype="int64", device=gpu.name)
    assert (type(filled), filled.tolist()) == (gpu.xp.ndarray, [2**62 + 1, 3])


def test_an_index_out_of_range_is_named(gpu):
    with pytest.raises(IndexError, match="id -1 is outside"):
        ops.lookup_table(dense(gpu.put, "float32"), gpu.put([[3], [-1]]))
