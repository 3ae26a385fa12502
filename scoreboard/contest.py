"""How a contest is declared and timed."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

REPEATS, WARM_UP, TURNS = 14, 3, 3


class Case(NamedTuple):
    label: str
    ours: float  # seconds for each unit of work
    peer: float


class Contest(NamedTuple):
    work: str
    peer: str
    # The peer's time over ours: below 1 where we may be slower, and None if the peer is a limit.
    target: float | None
    unit: str
    cases: Callable[[], Iterator[Case]]


class Gauge(NamedTuple):
    """A figure with a limit and no peer."""

    name: str
    limit: float
    unit: str
    measure: Callable[[], float]


CONTESTS: list[Contest] = []
GAUGES: list[Gauge] = []


def contest(
    work: str, peer: str, target: float | None, unit: str = "key"
) -> Callable[[Callable[[], Iterator[Case]]], None]:
    """Register a generator of cases. It checks that both sides agree before it times them."""
    return lambda cases: CONTESTS.append(Contest(work, peer, target, unit, cases))


def gauge(name: str, limit: float, unit: str, measure: Callable[[], float]) -> None:
    """Register a measurement. It runs in a fresh process, so it must pickle."""
    GAUGES.append(Gauge(name, limit, unit, measure))


def race(
    label: str,
    ours: Callable[[Any], object],
    peer: Callable[[Any], object],
    draw: Callable[[], tuple[Any, Any]],
    units: int,
    repeats: int = REPEATS,
) -> Case:
    """Median times, by turns. `draw` makes a new input for every repeat: ours and the peer's."""
    times: tuple[list[float], list[float]] = [], []
    for _ in range(TURNS):
        inputs = zip(*(draw() for _ in range(repeats)), strict=True)
        for work, given, record in zip((ours, peer), inputs, times, strict=True):
            record += time_each(work, given)[min(WARM_UP, repeats - 1) :]
    return Case(label, *(statistics.median(record) / units for record in times))


def time_each(work: Callable[[Any], object], inputs: Sequence[Any]) -> list[float]:
    times = []
    for given in inputs:
        start = time.perf_counter()
        work(given)
        times.append(time.perf_counter() - start)
    return times
