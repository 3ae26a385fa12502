"""PaddlePaddle's operators on SelectedRows and sequences. Results are on their input's device."""

from sparsetable.ops.arithmetic import add_to_dense, clip_by_norm, merge_add, merge_average
from sparsetable.ops.dense import copy_matrix_rows, fill
from sparsetable.ops.lookup import extract_rows, lookup_table, lookup_table_grad
from sparsetable.ops.routing import merge_ids, split_ids, split_selected_rows
from sparsetable.ops.sequences import SequenceBatch, batch_to_sequence, sequence_to_batch

__all__ = [
    "SequenceBatch",
    "add_to_dense",
    "batch_to_sequence",
    "clip_by_norm",
    "copy_matrix_rows",
    "extract_rows",
    "fill",
    "lookup_table",
    "lookup_table_grad",
    "merge_add",
    "merge_average",
    "merge_ids",
    "sequence_to_batch",
    "split_ids",
    "split_selected_rows",
]
