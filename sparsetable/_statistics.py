"""The norms, ages and counts of a table's rows."""

from collections.abc import Iterable, Sequence

import numpy as np

from sparsetable._backend.conversion import converted
from sparsetable._backend.interface import Backend
from sparsetable._checks import real_number, short_list
from sparsetable._store import CPU
from sparsetable._store.base import Array, Chunk, counts_of, matrix, steps_of


def describe(backend: Backend, quantiles: Sequence[float]) -> dict[str, dict[float, float]]:
    wanted = [real_number("a quantile", q, 0) for q in short_list("quantiles", quantiles, 1 << 20)]
    if max(wanted, default=0) > 1:
        raise ValueError(f"a quantile must be at most 1, got {max(wanted):g}")
    with backend.frozen:
        layout = backend.config.layout
        names = ("values", "usage") if layout.counted else ("values",)
        # Unlike a scan, a snapshot has spilled rows in the order that they are on disk.
        snapshot = backend.snapshot(state=False).held()
        rows = converted(snapshot, layout.quantization and layout.read_dtype).sections["rows"]
        measures = measure(rows.chunks(names), rows.rows, backend.step if layout.counted else None)
    return {
        name: dict(zip(wanted, _quantiles(numbers, wanted), strict=True))
        for name, numbers in measures.items()
    }


def _quantiles(numbers: Array, wanted: list[float]) -> list[float]:
    """Each is some row's own, so that a count is whole and an infinite norm spoils no other."""
    if not len(numbers):
        return [np.nan] * len(wanted)
    numbers.sort()  # NumPy sorts with vector instructions, and so sooner than it selects
    return list(numbers[np.rint(np.multiply(wanted, len(numbers) - 1)).astype(int)].tolist())


def measure(chunks: Iterable[Chunk], rows: int, step: int | None) -> dict[str, Array]:
    """Each row's "norm"; and its "age" and "count" if there is a `step`, from its usage."""
    measures, at = {"norm": np.empty(rows)}, 0
    if step is not None:
        measures |= {"age": np.empty(rows, np.min_scalar_type(step | 1 << 31))}
        measures |= {"count": np.empty(rows, np.uint32)}
    for chunk in chunks:
        part = slice(at, at := at + len(chunk["values"]))
        measures["norm"][part] = _norms(matrix(CPU.asarray(chunk["values"])))
        if step is not None:
            usage = CPU.asarray(chunk["usage"])
            measures["age"][part] = step - steps_of(usage)
            measures["count"][part] = counts_of(usage)
    return measures


def _norms(rows: Array) -> Array:
    rows = abs(rows) if rows.dtype.kind == "c" else rows
    rows = rows if rows.dtype == np.float64 else rows.astype(np.float32, copy=False)
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows), dtype=np.float64)
        # Where the squares may have overflowed or vanished, a slower way that cannot.
        doubtful = np.flatnonzero(~((norms > 1e-15) & (norms < np.inf)))
        doubtful = doubtful[rows[doubtful].any(axis=1)]
        norms[doubtful] = np.hypot.reduce(abs(rows[doubtful]), axis=1, dtype=np.float64)
    return norms
