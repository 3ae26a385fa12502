"""A table in a state_dict. This layout is a stored format; every entry is a tensor.

settings                      UTF-8 JSON as uint8: the snapshot's version, metadata and settings
rows.keys, rows.values        and "rows.<name>" for each column of optimizer state
rows.usage                    uint64 as the int64 of the same bits
waiting.keys, waiting.usage   the keys that wait for admission
"""

import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sparsetable._backend.snapshot import Snapshot
from sparsetable._checkpoint.manifest import as_metadata
from sparsetable._store.cpu.device import CPU
from sparsetable.embedding import EmbeddingTable
from sparsetable.optim import SGD
from sparsetable.torch._bridge import to_tensor

SETTINGS = "settings"
_ABOUT = ("version", "metadata")
_PARTS = ("rows", "waiting")
# How a table is used, rather than what it holds. As with any layer, the constructor decides.
_POLICIES = ("missing", "admit_after", "max_rows", "evict")


def is_entry(name: str) -> bool:
    return name == SETTINGS or name.partition(".")[0] in _PARTS


def to_entries(table: EmbeddingTable) -> dict[str, Tensor]:
    snapshot = table.__getstate__()
    text = json.dumps({name: as_metadata(snapshot[name]) for name in _ABOUT} | snapshot["settings"])
    entries = {SETTINGS: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()}
    for part, columns in snapshot["stores"].items():
        for name, column in columns.items():
            if (part, name) != ("waiting", "values"):  # which have no width
                column = column.view(np.int64) if name == "usage" else column
                entries[f"{part}.{name}"] = to_tensor(column)
    return entries


def load_entries(table: EmbeddingTable, entries: Mapping[str, Tensor]) -> None:
    """Fill `table` in place, whole or not at all."""
    settings = json.loads(CPU.asarray(entries[SETTINGS]).tobytes())
    stores: dict[str, dict[str, np.ndarray]] = {part: {} for part in _PARTS}
    for entry in entries.keys() - {SETTINGS}:
        part, _, name = entry.partition(".")
        column = CPU.asarray(entries[entry])
        is_usage = name == "usage" and column.dtype == np.int64
        stores[part][name] = column.view(np.uint64) if is_usage else column
    stores["waiting"]["values"] = np.empty((len(stores["waiting"].get("keys", ())), 0), np.uint8)

    snapshot = Snapshot.from_state({**settings, "settings": settings, "stores": stores})
    backend, stored = table._backend, snapshot.config
    if (stored.shape, stored.dtype) != (table.row_shape, table.dtype):
        raise ValueError(
            f"its rows are {stored.dim} of {stored.dtype}, and the module's are {table.dim} of "
            f"{table.dtype}; give the module the same dim and dtype"
        )
    if backend.is_mapped:
        return _require_same_rows(table, snapshot)
    own = {name: getattr(table, name) for name in _POLICIES}
    rule = table.optimizer
    momentum = getattr(stored.optimizer, "momentum", 0)  # which a scheduler may have given it
    if isinstance(rule, SGD) and momentum and not rule.momentum:
        rule = replace(rule, momentum=momentum).for_table()
    if rule is not None:
        own["optimizer"] = rule  # keeps the state, if it is of the stored kind
    outcome = backend.restore(snapshot, **own)
    table.metadata = settings["metadata"]
    table.report(outcome)


def _require_same_rows(mapped: EmbeddingTable, snapshot: Snapshot) -> None:
    """A read-only table takes its own state, so that the model around it can be loaded."""
    rows = snapshot.sections["rows"]
    if not (
        (mapped._backend.config.layout, len(mapped)) == (snapshot.config.layout, rows.rows)
        and all(
            mapped.has_key(chunk["keys"]).all()
            and np.array_equal(mapped[chunk["keys"]], chunk["values"], equal_nan=True)
            for chunk in rows.chunks(["keys", "values"])
        )
    ):
        raise ValueError(
            "it has other rows than the module's table, which was loaded with mmap=True and is "
            "read-only; set module.table = module.table.copy() first"
        )
