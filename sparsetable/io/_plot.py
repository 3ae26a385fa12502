"""`sparsetable info --plot`: histograms of the rows' norms, ages and counts."""

from pathlib import PurePath
from typing import Any

import numpy as np

from sparsetable._checkpoint import files
from sparsetable._checkpoint.folder import Folder, PathLike
from sparsetable._checkpoint.manifest import Manifest
from sparsetable._checkpoint.reading import settings_of, with_newest
from sparsetable._checks import optional_module
from sparsetable._statistics import measure
from sparsetable._store.base import Array
from sparsetable.io._streams import choose_table, newest_rows, with_progress

_LABELS = {"norm": "norm", "age": "age (steps since the last write)", "count": "count (writes)"}
_BINS, _MOST_TABLES = 50, 64


def plot(path: PathLike, table: str | None, target: PathLike) -> None:
    """A line of panels for each table. `target`'s suffix chooses the format."""
    library = optional_module("matplotlib.figure", "--plot")
    figure = with_newest(Folder.at(path), lambda manifest: _draw(library, manifest, table))
    with files.replacing(target) as file:
        figure.savefig(file, format=PurePath(target).suffix[1:] or "png", dpi=120)


def _draw(library: Any, manifest: Manifest, chosen: str | None) -> Any:
    tables = manifest.tables
    if chosen is not None or not 0 < len(tables) <= _MOST_TABLES:
        tables = {chosen or manifest.folder.path.name: choose_table(manifest, chosen)}
    steps = {name: _step_if_counted(table) for name, table in tables.items()}
    panels = 1 if set(steps.values()) == {None} else len(_LABELS)
    figure = library.Figure(figsize=(1 + 3.6 * panels, 3 * len(tables)), layout="constrained")
    lines = figure.subplots(len(tables), panels, squeeze=False)
    for (name, table), line in zip(tables.items(), lines, strict=True):
        with newest_rows(table) as rows:
            names = ["values"] if steps[name] is None else ["values", "usage"]
            chunks = with_progress(rows, f"measuring {name}").chunks(names)
            measures = measure(chunks, rows.rows, steps[name])
        for axes, (kind, numbers) in zip(line, measures.items(), strict=False):
            _histogram(axes, numbers, _LABELS[kind])
        for axes in line[len(measures) :]:
            axes.set_axis_off()
        title = f"{name}: {rows.rows:,} rows".lstrip(": ")
        line[0].set_title(title, loc="left", fontweight="bold", parse_math=False)
        line[0].set_ylabel("rows")
    return figure


def _step_if_counted(table: Manifest) -> int | None:
    config, counters = settings_of(table)
    return counters.step if table.state and config.layout.counted else None


def _histogram(axes: Any, numbers: Array, label: str) -> None:
    if not (is_finite := np.isfinite(numbers)).all():
        numbers, label = numbers[is_finite], f"{label} ({(~is_finite).sum():,} are not finite)"
    axes.set_xlabel(label)
    axes.spines[["top", "right"]].set_visible(False)
    if not len(numbers):
        return
    least, median, tail, most = np.quantile(numbers, [0, 0.5, 0.99, 1], method="nearest").tolist()
    is_whole, is_skewed = numbers.dtype.kind == "u", least > 0 and most > 30 * median
    top = most + 1 if is_whole else most
    if is_skewed:  # as counts are, which follow a power law
        edges = np.geomspace(least, top, _BINS + 1)
        edges = np.unique(edges.round()) if is_whole else edges
        axes.set_xscale("log")
    elif is_whole:  # bins of equal width, or they would look like a comb
        width = -((least - top) // _BINS)
        edges = np.arange(least, top + width, width) - 0.5
        axes.locator_params("x", integer=True, min_n_ticks=1)
    else:
        margin = 0 if most - least > 1e-6 * most else 0.1 * most or 1
        edges = np.linspace(least - margin, most + margin, _BINS + 1)
    heights = np.histogram(numbers, edges)[0]
    axes.stairs(heights, edges, fill=True, color="#7ba3cc")
    axes.set_yscale("log")  # the few rows at the ends are the ones to see
    axes.set_ylim(0.6, max(10, 8 * heights.max()))
    for value, name, style in (median, "median", "-"), (tail, "99%", "--"):
        text = f"{name} {value:,}" if is_whole else f"{name} {value:.3g}"
        axes.axvline(value, 0, 0.88, color="#222222", linestyle=style, linewidth=1, label=text)
    axes.legend(frameon=False, ncols=2, loc="upper center", borderaxespad=0)
