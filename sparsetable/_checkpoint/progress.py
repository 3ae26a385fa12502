"""A progress bar, for long work on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Advance: TypeAlias = Callable[[int], object]

DELAY = 1.0  # seconds of work before a bar appears


@contextmanager
def progress(label: str, nbytes: int) -> Iterator[Advance]:
    """Yields a function to call with each further number of bytes done."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda nbytes: None
        return
    from tqdm import tqdm  # even a disabled bar would start a thread

    with tqdm(desc=label, total=nbytes, unit="B", unit_scale=True, delay=DELAY, leave=False) as bar:
        yield bar.update
