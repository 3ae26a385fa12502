"""Prints each contest's ratio, the peer's time over ours, beside its target; then memory."""

import argparse
import multiprocessing
import pkgutil
import re
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from statistics import geometric_mean

import scoreboard
import sparsetable as st
from scoreboard.chart import Score, draw
from scoreboard.contest import CONTESTS, GAUGES, Contest, Gauge


def show(*cells: object) -> None:
    widths = 40, 30, 11, 11, 8, 13, 7, 7
    line = "|".join(f" {cell!s:{width}}" for cell, width in zip(cells, widths, strict=False))
    print(f"|{line}|", flush=True)


def duration(seconds: float) -> str:
    for scale, unit in (1, "s"), (1e3, "ms"), (1e6, "µs"):
        if seconds * scale >= 0.9995:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def play(contest: Contest, verbose: bool) -> Score | None:
    try:
        cases = list(contest.cases())
    except ModuleNotFoundError as error:
        show(contest.work, contest.peer, f"skipped: needs {error.name}")
        return None
    ratios = [case.peer / case.ours for case in cases]
    score = Score(contest, geometric_mean(ratios), min(ratios), max(ratios))
    verdict = "", ""
    if (target := contest.target) is not None:
        is_met = score.mean >= target and score.least >= min(target, 1)
        verdict = f"{round(target, 2):g}×", "met" if is_met else "missed"
    show(
        f"{contest.work}, a {contest.unit}" if contest.unit != "key" else contest.work,
        contest.peer,
        duration(geometric_mean(case.ours for case in cases)),
        duration(geometric_mean(case.peer for case in cases)),
        f"{score.mean:.2f}×",
        f"{score.least:.2f}–{score.most:.2f}",
        *verdict,
    )
    for case, ratio in zip(cases, ratios, strict=True) if verbose else ():
        show(f"  {case.label}", "", duration(case.ours), duration(case.peer), f"{ratio:.2f}×")
    return score


def read(gauge: Gauge) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figure = pool.submit(gauge.measure).result()
    verdict = "met" if figure <= gauge.limit else "missed"
    print(f"| {gauge.name} | {figure:.3g}{gauge.unit} | {gauge.limit:g}{gauge.unit} | {verdict} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scoreboard", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the rows that match this")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every case")
    parser.add_argument("--chart", metavar="FILE", help="draw the ratios here")
    options = parser.parse_args()
    for module in pkgutil.iter_modules(scoreboard.__path__):
        if module.name != "__main__":
            import_module(f"scoreboard.{module.name}")
    wanted = re.compile(options.pattern).search

    print(f"sparsetable {st.__version__}, {st.get_num_threads()} threads; times are for one key\n")
    show("work", "peer", "ours", "the peer's", "ratio", "cases", "target", "")
    show(*["---"] * 8)
    scores = [play(c, options.verbose) for c in CONTESTS if wanted(f"{c.work} | {c.peer}")]
    if options.chart:
        draw([score for score in scores if score and score.contest.target], options.chart)
    if gauges := [gauge for gauge in GAUGES if wanted(f"memory | {gauge.name}")]:
        print("\n| memory and growth | ours | limit | |\n| --- | --- | --- | --- |")
        for gauge in gauges:
            read(gauge)


if __name__ == "__main__":
    main()
