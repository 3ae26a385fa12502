"""SelectedRows, each operator, and Paddle's file."""

import tempfile
from pathlib import Path

import numpy as np

import sparsetable as st
from sparsetable import ops

from .workload import BATCH, ROWS, WIDTHS, draw_rows, extra, random_rows, sequence_offsets


class _ByWidth:
    params, param_names = WIDTHS, ("width",)

    def setup(self, width: int) -> None:
        self.ids, self.rows = draw_rows("zipf", ROWS // 4), random_rows(BATCH, width)
        self.x = st.SelectedRows(self.ids, self.rows, ROWS // 4)
        self.dense = np.ones((ROWS // 4, width), np.float32)


class Arithmetic(_ByWidth):
    def time_merge(self, _: int) -> None:
        self.x.merge()

    def time_merge_add(self, _: int) -> None:
        ops.merge_add(self.x, self.x)

    def time_merge_average(self, _: int) -> None:
        ops.merge_average(self.x, self.x)

    def time_add_to_dense(self, _: int) -> None:
        ops.add_to_dense(self.x, self.dense)

    def time_clip_by_norm(self, _: int) -> None:
        ops.clip_by_norm(self.x, 1)

    def time_norm(self, _: int) -> None:
        self.x.norm()

    def time_scale_and_add(self, _: int) -> None:
        _total = 2 * self.x + self.x

    def time_to_dense(self, _: int) -> None:
        self.x.to_dense()

    def time_extract_rows(self, _: int) -> None:
        ops.extract_rows(self.x)

    def time_get(self, _: int) -> None:
        self.x.get(self.ids)

    def time_first_set(self, _: int) -> None:
        st.SelectedRows(self.ids, self.rows).set(self.ids, 0)


class Scipy(_ByWidth):
    def setup(self, width: int) -> None:
        extra("scipy.sparse")
        super().setup(width)

    def time_to_scipy(self, _: int) -> None:
        self.x.to_scipy()


class Arrays(_ByWidth):
    def time_fill(self, _: int) -> None:
        ops.fill(self.rows.shape, self.rows.ravel())

    def time_gather(self, _: int) -> None:
        ops.copy_matrix_rows(self.dense, self.ids, self.rows, True)

    def time_scatter(self, _: int) -> None:
        ops.copy_matrix_rows(self.rows, self.ids, self.dense, False)

    def time_lookup_table(self, _: int) -> None:
        ops.lookup_table(self.dense, self.ids[:, None])

    def time_lookup_table_with_padding(self, _: int) -> None:
        ops.lookup_table(self.dense, self.ids[:, None], padding_idx=self.ids[0])

    def time_lookup_table_grad(self, _: int) -> None:
        ops.lookup_table_grad(self.dense, self.ids[:, None], self.rows, is_sparse=True)


class Routing(_ByWidth):
    def setup(self, width: int) -> None:
        super().setup(width)
        self.parts = ops.split_ids(self.ids, 8)
        self.answers = [self.dense[part] for part in self.parts]

    def time_split_ids(self, _: int) -> None:
        ops.split_ids(self.ids, 8)

    def time_merge_ids(self, _: int) -> None:
        ops.merge_ids(self.ids, self.parts, self.answers)

    def time_split_selected_rows(self, _: int) -> None:
        ops.split_selected_rows(self.x, [ROWS // 32] * 8)


class Sequences(_ByWidth):
    def setup(self, width: int) -> None:
        self.sequences = st.LoDTensor(random_rows(BATCH, width), [sequence_offsets(32)])
        self.batch = ops.sequence_to_batch(self.sequences)

    def time_sequence_to_batch(self, _: int) -> None:
        ops.sequence_to_batch(self.sequences)

    def time_batch_to_sequence(self, _: int) -> None:
        ops.batch_to_sequence(self.batch)


class PaddleFile(_ByWidth):
    def setup(self, width: int) -> None:
        super().setup(width)
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "rows")
        self.time_write(width)

    def teardown(self, _: int) -> None:
        self.folder.cleanup()

    def time_write(self, _: int) -> None:
        st.io.write_paddle(self.x, self.path)

    def time_read(self, _: int) -> None:
        st.io.read_paddle(self.path)
