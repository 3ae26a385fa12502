"""Long work: it shows a progress bar on a terminal, and lets signal handlers run as it goes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

from sparsetable._store.signals import handle_signals

Advance: TypeAlias = Callable[[int], object]

DELAY = 1.0  # seconds of work before a bar appears


def _has_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is None, a logger's stand-in, or closed
        return False


def _bar(label: str | None, nbytes: int) -> Any:
    if label is None or not _has_terminal():
        return nullcontext()
    from tqdm import tqdm  # even a disabled bar would start a thread

    return tqdm(desc=label, total=nbytes, unit="B", unit_scale=True, delay=DELAY, leave=False)


@contextmanager
def progress(label: str | None, nbytes: int) -> Iterator[Advance]:
    """Yields a function to call with each further number of bytes done. No label, no bar."""

    def advance(nbytes: int) -> None:
        if bar is not None:
            bar.update(nbytes)
        handle_signals()

    with _bar(label, nbytes) as bar:
        yield advance
