"""Prints each contest's ratio, the peer's time over ours, beside its target."""

import argparse
import pkgutil
import re
from importlib import import_module
from statistics import geometric_mean

import scoreboard
import sparsetable as st
from scoreboard.contest import CONTESTS, Contest


def play(contest: Contest, verbose: bool) -> str:
    try:
        cases = list(contest.cases())
    except ModuleNotFoundError as error:
        return f"skipped: needs {error.name}"
    ratios = [case.peer / case.ours for case in cases]
    mean = geometric_mean(ratios)
    met = mean >= contest.target and min(ratios) >= min(contest.target, 1)
    spread = f"{min(ratios):.2f}–{max(ratios):.2f}"
    lines = [f"{mean:6.2f}× {spread:>12} {contest.target:5.2g}×  {'met' if met else 'MISSED'}"]
    for case, ratio in zip(cases, ratios, strict=True):
        times = f"{case.ours * 1e9:10,.1f} against {case.peer * 1e9:10,.1f} ns a {contest.unit}"
        lines.append(f"    {case.label:34}{times} {ratio:7.2f}×")
    return "\n".join(lines if verbose else lines[:1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scoreboard", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only work that matches this")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every case")
    options = parser.parse_args()
    for module in pkgutil.iter_modules(scoreboard.__path__):
        if module.name != "__main__":
            import_module(f"scoreboard.{module.name}")
    print(f"sparsetable {st.__version__}, {st.get_num_threads()} threads")
    print(f"{'work':38}{'peer':34}{'ratio':>7} {'cases':>12} target")
    for contest in CONTESTS:
        if re.search(options.pattern, contest.work):
            print(f"{contest.work:38}{contest.peer:34}{play(contest, options.verbose)}", flush=True)


if __name__ == "__main__":
    main()
