"""A change of several steps, which happens whole or not at all although memory runs short."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from sparsetable._store.cpu import recycle

if TYPE_CHECKING:
    from sparsetable._store.local import LocalStore

# A step that raises MemoryError has changed nothing, or does no harm if it is run again.
Step: TypeAlias = Callable[[], object]

WORKING_BYTES = 200  # for each key that is grouped, ranked and erased
_NO_MEMORY = MemoryError, SystemError  # NumPy raises the second where it cannot make an iterator

_Result = TypeVar("_Result")


def retry(step: Step) -> None:
    """Run a step, and once more if memory ran out."""
    try:
        step()
        return
    except _NO_MEMORY:  # leaving this block frees what the step had allocated
        recycle.release()
    step()


def whole(
    store: LocalStore, first: Callable[[], _Result], *rest: Step, headroom: int = 0
) -> _Result:
    """Run `first`, a write to `store`; and unless that fails and changes nothing, all the `rest`.

    `headroom` bytes, as many as the rest needs, are held during `first` and are free after it. So
    memory runs out first or not at all, unless another thread takes it; then a step is retried.
    The steps are all made before any runs, so nothing is allocated between them.
    """
    version, steps, late = store.version, iter(rest), None
    spare = store.device.xp.empty(headroom, np.uint8) if headroom else None
    try:
        result = first()
    except _NO_MEMORY as error:
        if store.version == version:
            raise
        late = error
    finally:
        del spare
    try:
        for step in steps:
            retry(step)
    except _NO_MEMORY as error:
        late = error
    if late:
        raise MemoryError(
            "the call took effect, so do not repeat it, but memory ran out at its end; "
            "the next write evicts any rows that are left over"
        ) from late
    return result
