"""The scoreboard as a picture."""

from typing import NamedTuple

from matplotlib.figure import Figure

from scoreboard.contest import Contest


class Score(NamedTuple):
    contest: Contest
    mean: float
    least: float
    most: float


def draw(scores: list[Score], path: str) -> None:
    """Draws the contests in which we mean to be faster than another library."""
    scores = sorted((s for s in scores if s.contest.target > 1), key=lambda score: score.mean)
    figure = Figure(figsize=(8.5, 1 + 0.3 * len(scores)), layout="constrained")
    axes, places = figure.subplots(), range(len(scores))
    labels = [f"{score.contest.work}  vs  {score.contest.peer}" for score in scores]
    axes.barh(labels, [score.mean - 1 for score in scores], 0.65, left=1, color="#7aa6d6")
    least, most = [score.least for score in scores], [score.most for score in scores]
    axes.hlines(places, least, most, "#1f3b5c", label="slowest to fastest case")
    targets = [score.contest.target for score in scores]
    axes.scatter(targets, places, 130, "#c0392b", marker="|", label="target", zorder=3)
    for place, score in enumerate(scores):
        end = max(score.most, score.contest.target)
        axes.text(end * 1.07, place, f"{score.mean:.1f}×", va="center")
    axes.set(
        xscale="log", xlim=(min(1, *least), 1.8 * max(most)), xlabel="times as fast as the peer"
    )
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 200) if tick < 1.8 * max(most)]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
