"""A snapshot's rows in another dtype, a chunk at a time: what `astype` and `save(dtype=)` read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparsetable._backend.interface import Backend
from sparsetable._backend.local import LocalBackend
from sparsetable._backend.snapshot import Section, Snapshot, chunk_rows
from sparsetable._store import CPU
from sparsetable._store.base import Array, Chunk, Column, Layout, matrix, usage_at
from sparsetable._store.quantized import decoded, encoded
from sparsetable._store.signals import uninterrupted


def local_copy(backend: Backend, dtype: Any) -> LocalBackend:
    """The rows of one moment as `dtype`, in this process."""
    with backend.frozen, uninterrupted():
        snapshot = converted(backend.snapshot(), dtype)
        twin = LocalBackend(snapshot.config.succeeding(snapshot.config), backend.device)
        twin.restore(snapshot)
    return twin


def converted(snapshot: Snapshot, dtype: Any) -> Snapshot:
    """The snapshot of `dtype`, or with None as it is. Reading it raises at a row that won't fit."""
    config, counters = snapshot.config.astype(dtype), snapshot.counters
    if config is snapshot.config:
        return snapshot
    if config.dtype == np.float16 and counters.step > counters.optimizer_from:
        # Only a float16 table has noted whether its steps of Adam were tame.
        is_adam = config.optimizer is not None and config.optimizer.rule(1).formula == "adam"
        counters = counters._replace(extreme_betas=is_adam)
    sections = {
        name: snapshot.sections.get(name) or Section(columns, 0, lambda names: iter(()))
        for name, columns in config.stores.items()
    }
    layouts = snapshot.config.layout, config.layout
    sections["rows"] = _rows(sections["rows"], config.stores["rows"], *layouts, counters.step)
    return replace(snapshot, config=config, counters=counters, sections=sections)


def _rows(
    source: Section, columns: dict[str, Column], old: Layout, new: Layout, step: int
) -> Section:
    def convert(name: str, chunk: Chunk) -> Array:
        if name == "usage" and name not in chunk:  # as when a checkpoint without state is loaded
            return np.full(len(chunk["keys"]), usage_at(step, count=1), np.uint64)
        if name != "values":
            return _cast(chunk[name], columns[name].dtype, chunk["keys"], "optimizer state")
        rows = _cast(decoded(old, chunk[name]), new.dtype, chunk["keys"], "row")
        return encoded(new, rows, chunk["keys"])

    def chunks(names: Sequence[str]) -> Iterator[Chunk]:
        # The source sizes its chunks by its own rows, which may be far smaller.
        size = chunk_rows([Column(new.shape, new.dtype), *(columns[name] for name in names)])
        for chunk in source.chunks([n for n in source.columns if n in names or n == "keys"]):
            for at in range(0, len(chunk["keys"]), size):
                piece = {name: CPU.asarray(rows[at : at + size]) for name, rows in chunk.items()}
                yield {name: convert(name, piece) for name in names}

    kept = {name: c for name, c in columns.items() if name in source.columns or name == "usage"}
    return Section(kept, source.rows, chunks, source.erased, source.total, index=source.index)


def _cast(rows: Array, dtype: np.dtype[Any], keys: Array, what: str) -> Array:
    if rows.dtype == dtype:
        return rows
    with np.errstate(over="ignore", invalid="ignore"):
        result = rows.astype(dtype)
    if np.isinf(result).any() and (lost := matrix(np.isinf(result) & ~np.isinf(rows))).any():
        raise OverflowError(
            f"the {what} of key {keys[lost.any(axis=1).argmax()]} has a value that {dtype} "
            "cannot hold. Erase the key, or choose a wider dtype."
        )
    return result
