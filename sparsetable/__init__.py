"""A table from any 64-bit key to a row, which grows by itself and learns from sparse gradients."""

from sparsetable import init, io, ops, optim
from sparsetable._checkpoint import CheckpointError
from sparsetable._show_config import show_config
from sparsetable._store.cpu.runtime import get_num_threads, set_num_threads
from sparsetable.collection import Feature, TableCollection
from sparsetable.embedding import EmbeddingTable
from sparsetable.hashing import hash_keys
from sparsetable.io import load
from sparsetable.lod import LoDTensor
from sparsetable.selected_rows import SelectedRows
from sparsetable.table import SparseTable

__version__ = "0.2.0"

__all__ = [
    "CheckpointError",
    "EmbeddingTable",
    "Feature",
    "LoDTensor",
    "SelectedRows",
    "SparseTable",
    "TableCollection",
    "get_num_threads",
    "hash_keys",
    "init",
    "io",
    "load",
    "ops",
    "optim",
    "set_num_threads",
    "show_config",
]
