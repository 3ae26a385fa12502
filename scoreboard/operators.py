"""The operators, against NumPy and torch."""

from collections.abc import Callable, Iterator
from itertools import product, starmap
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence

import sparsetable as st
from asv_benchmarks.workload import (
    BATCH,
    DRAWS,
    ROWS,
    WIDTHS,
    draw_rows,
    random_rows,
    sequence_offsets,
)
from scoreboard.contest import Case, contest, race


@contest("SelectedRows.merge", "torch coalesce", 3)
def merge() -> Iterator[Case]:
    for width, draw in product(WIDTHS, DRAWS):
        value = random_rows(BATCH, width)

        def ours(rows: Any) -> Any:
            return st.SelectedRows(rows, value, ROWS).merge().value

        def peer(rows: Any) -> Any:
            indices, values = torch.from_numpy(rows)[None], torch.from_numpy(value)
            sparse = torch.sparse_coo_tensor(indices, values, (ROWS, width), check_invariants=False)
            return sparse.coalesce().values()

        sample = draw_rows(draw)
        np.testing.assert_allclose(ours(sample), peer(sample), atol=1e-2)
        yield race(f"width {width}, {draw}", ours, peer, lambda: 2 * (draw_rows(draw),), BATCH)


@contest("add_to_dense", "torch index_add_", 2)
def add_to_dense() -> Iterator[Case]:
    for width, draw in product(WIDTHS, DRAWS):
        value, dense = random_rows(BATCH, width), random_rows(ROWS, width)
        peer, terms = torch.from_numpy(dense.copy()), torch.from_numpy(value)

        def inputs() -> tuple[Any, Any]:
            return st.SelectedRows(rows := draw_rows(draw), value), torch.from_numpy(rows)

        sides = (lambda x: st.ops.add_to_dense(x, dense)), (lambda i: peer.index_add_(0, i, terms))
        yield race(f"width {width}, {draw}", *sides, inputs, BATCH)
        np.testing.assert_allclose(dense[:4096], peer[:4096], rtol=1e-3, atol=0.1)


@contest("operators on 16 rows", "torch's", 1, "call")
def few_rows() -> Iterator[Case]:
    dense, value, calls = random_rows(ROWS // 4, 16), random_rows(16, 16), 200
    peer, terms = torch.from_numpy(dense.copy()), torch.from_numpy(value.copy())

    def sparse(ids: Any) -> Any:
        return torch.sparse_coo_tensor(ids[None], terms, peer.shape, check_invariants=False)

    operators = {  # ours takes the ids as a SelectedRows, and as a column
        "merge": (lambda x, _: x.merge(), lambda _, x: x.coalesce()),
        "add_to_dense": (
            lambda x, _: st.ops.add_to_dense(x, dense),
            lambda ids, _: peer.index_add_(0, ids, terms),
        ),
        "lookup_table": (
            lambda _, ids: st.ops.lookup_table(dense, ids),
            lambda ids, _: torch.nn.functional.embedding(ids, peer),
        ),
    }

    def inputs() -> tuple[Any, Any]:
        batches = draw_rows("uniform", len(dense), 16 * calls).reshape(calls, 16)
        ours = [(st.SelectedRows(ids, value), ids[:, None]) for ids in batches]
        return ours, [(ids, sparse(ids)) for ids in torch.from_numpy(batches)]

    for label, pair in operators.items():
        sides = (lambda batches, call=call: list(starmap(call, batches)) for call in pair)
        yield race(label, *sides, inputs, calls)


def against_take(gather: Callable[[Any, Any, Any], Any]) -> Iterator[Case]:
    for width in WIDTHS:
        dense, out = random_rows(ROWS, width), random_rows(BATCH, width)
        # Without `out`, which np.take would buffer.
        sides = (lambda ids: gather(dense, ids, out)), (lambda ids: np.take(dense, ids, axis=0))
        for draw in DRAWS:
            sample = draw_rows(draw)
            np.testing.assert_array_equal(sides[0](sample), sides[1](sample))
            yield race(f"width {width}, {draw}", *sides, lambda: 2 * (draw_rows(draw),), BATCH)


@contest("copy_matrix_rows", "np.take", 2)
def copy_matrix_rows() -> Iterator[Case]:
    return against_take(lambda dense, ids, out: st.ops.copy_matrix_rows(dense, ids, out, True))


@contest("lookup_table on an array", "np.take", 2)
def lookup_table() -> Iterator[Case]:
    return against_take(lambda dense, ids, out: st.ops.lookup_table(dense, ids[:, None]))


@contest("sequence_to_batch", "torch pack_sequence", 3, "row")
def sequence_to_batch() -> Iterator[Case]:
    for width, length in product(WIDTHS, (8, 128)):
        data = random_rows(BATCH, width)

        def draw() -> tuple[Any, Any]:
            offsets = sequence_offsets(length)
            pieces = torch.from_numpy(data).split(np.diff(offsets).tolist())
            return st.LoDTensor(data, [offsets]), list(pieces)

        x, pieces = draw()
        batch = st.ops.sequence_to_batch(x)
        packed = pack_sequence([pieces[i] for i in batch.order])
        np.testing.assert_array_equal(batch.data, packed.data)
        yield race(
            f"width {width}, mean length {length}",
            st.ops.sequence_to_batch,
            lambda pieces: pack_sequence(pieces, enforce_sorted=False),
            draw,
            BATCH,
            repeats=6,
        )
