"""A table as a state_dict's entries. This layout is a stored format; every entry is a tensor.

settings                      UTF-8 JSON as uint8: the snapshot's version, metadata and settings,
                              and "sizes", the rows in each part; padded with spaces
rows.keys, rows.values        and "rows.<name>" for each column of optimizer state
rows.usage                    uint64 as the int64 of the same bits
waiting.keys, waiting.usage   the keys that wait for admission

A quantized table has only rows.keys, and rows.values as the uint8 of a checkpoint.

Rows are in order of key, so that equal keys line up between two models' entries.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsetable._arrays import as_quantization
from sparsetable._backend.collective import CollectiveBackend
from sparsetable._backend.config import Counters, TableConfig, from_settings
from sparsetable._backend.conversion import converted
from sparsetable._backend.ranks import Call
from sparsetable._backend.snapshot import Snapshot
from sparsetable._checkpoint.manifest import as_metadata
from sparsetable._store import CPU
from sparsetable._store.base import Array, Column
from sparsetable.embedding import EmbeddingTable
from sparsetable.optim import SGD
from sparsetable.torch._bridge import to_tensor, torch_dtype

SETTINGS = "settings"
_PARTS = ("rows", "waiting")
# Code that keeps the entries whose shapes match then keeps the settings, whose sizes expose it.
_SETTINGS_BYTES = 4096
# How a table is used, rather than what it holds. As with any layer, the constructor decides.
_POLICIES = ("missing", "admit_after", "max_rows", "evict")


def is_entry(name: str) -> bool:
    return name == SETTINGS or name.partition(".")[0] in _PARTS


def to_entries(table: EmbeddingTable, **more: Any) -> dict[str, Tensor]:
    """`more` goes into the settings."""
    state = table.__getstate__()
    about = {name: as_metadata(state[name]) for name in ("version", "metadata")}
    sizes = {part: len(columns["keys"]) for part, columns in state["stores"].items()}
    text = json.dumps(about | state["settings"] | {"sizes": sizes} | more).encode()
    padded = bytearray(text + b" " * (-len(text) % _SETTINGS_BYTES))
    entries = {SETTINGS: torch.frombuffer(padded, dtype=torch.uint8).clone()}
    state["stores"].get("waiting", {}).pop("values", None)  # which have no width
    for part, columns in state["stores"].items():
        order = np.argsort(columns["keys"])
        for name in list(columns):
            column = columns.pop(name)[order]  # so that only one column is held twice
            entries[f"{part}.{name}"] = to_tensor(column.view("i8") if name == "usage" else column)
    return entries


def settings_of(entries: Mapping[str, Tensor]) -> dict[str, Any]:
    return dict(json.loads(CPU.asarray(entries[SETTINGS]).tobytes()))


def load_entries(table: EmbeddingTable, entries: Mapping[str, Tensor]) -> None:
    """Fill `table` in place, whole or not at all. KeyError names an entry that is missing."""
    settings = settings_of(entries)
    if not (as_quantization(settings["dtype"]) or as_quantization(table.dtype)):
        settings["dtype"] = table.dtype.name  # the tensors may have been cast since, so torch casts
    config = from_settings(settings)[0]
    require_fit(table, config.astype(table.dtype))
    stores: dict[str, dict[str, Array]] = {}
    for part, columns in config.stores.items():
        size, stores[part] = settings.get("sizes", {}).get(part), {}
        for name, column in columns.items():
            entry = f"{part}.{name}"
            if entry == "waiting.values" or (size == 0 and entry not in entries):
                rows = len(stores[part].get("keys", ()))  # Accelerate drops empty tensors
                stores[part][name] = np.empty((rows, *column.shape), column.dtype)
            elif size is not None and entries[entry].shape[:1] != (size,):
                raise ValueError(
                    f"{entry} does not have the {size:,} rows that its settings name, so they are "
                    "damaged or from different state_dicts. A table's shapes change as it grows: "
                    "load all of its entries or none, whatever shapes the model has now."
                )
            else:
                stores[part][name] = _as_column(entries[entry], column)
    state = {"version": settings["version"], "settings": settings, "stores": stores}
    restore(table, [converted(Snapshot.from_state(state), table.dtype)], settings["metadata"])


def _as_column(tensor: Tensor, column: Column) -> Array:
    if tensor.is_floating_point() and column.dtype.kind not in "iu":
        stored, tensor = tensor, tensor.to(torch_dtype(column.dtype))
        if tensor is not stored and tensor.isinf().any():
            raise ValueError(f"it has values that {column.dtype}, or {stored.dtype}, cannot hold")
    array = CPU.asarray(tensor)
    return array.view(np.uint64) if array.dtype == np.int64 and column.dtype == "u8" else array


def require_fit(table: EmbeddingTable, stored: TableConfig) -> None:
    if (stored.shape, stored.stored_dtype.name) != (table.row_shape, table.dtype.name):
        raise ValueError(
            f"its rows are {stored.shape} of {stored.stored_dtype}, and the module's are "
            f"{table.row_shape} of {table.dtype}; give the module the same dim and dtype"
        )


def restore(table: EmbeddingTable, snapshots: Sequence[Snapshot], metadata: Any) -> bool:
    """Take on the rows and their state. False if the table's own settings then changed them."""
    backend, stored = table._backend, snapshots[-1].config
    if backend.is_mapped:
        require_same_rows(table, snapshots)
        return False
    config = backend.latest_config()
    own = {n: getattr(config, n) for n in _POLICIES if getattr(config, n) != getattr(stored, n)}
    rule = config.optimizer
    momentum = getattr(stored.optimizer, "momentum", 0)  # which a scheduler may have given it
    if isinstance(rule, SGD) and momentum and not rule.momentum:
        rule = replace(rule, momentum=momentum).for_table()
    is_alike = rule is None or rule.keeps_state_of(stored.optimizer)
    outcome = backend.restore(*snapshots, **own, **({} if is_alike else {"optimizer": rule}))
    if rule is not None:
        backend.configure(optimizer=rule)  # whoever holds it still controls the table
    table._history.take_metadata(backend, metadata)
    table.report(outcome)
    return is_alike and not own.keys() & {"admit_after", "max_rows"}


def reset(table: EmbeddingTable, seed: int) -> None:
    """Make it as a new table with this seed."""
    if table._backend.is_mapped:
        raise ValueError("a table that was loaded with mmap=True is read-only, and cannot be reset")
    if isinstance(part := table._backend, CollectiveBackend):  # whose ranks must have one seed
        seed = part.ranks.gather(Call.WRITE, part.subject, lambda: seed)[0]
    config = replace(table._backend.latest_config(), seed=seed)
    restore(table, [Snapshot(config, Counters(), {})], table.metadata)


def require_same_rows(mapped: EmbeddingTable, snapshots: Sequence[Snapshot]) -> None:
    """A read-only table takes its own state, so that the model around it can be loaded."""
    snapshot, *deltas = snapshots
    rows = converted(snapshot, snapshot.config.dtype).sections["rows"]  # as they are read
    if not (
        (mapped._backend.config.layout, len(mapped)) == (snapshot.config.layout, rows.rows)
        and not any(d.sections["rows"].rows or len(d.sections["rows"].erased()) for d in deltas)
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
