"""One step of several tables, for SparseOptimizer and for torch's optimizers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from sparsetable._store.base import Gradient
from sparsetable._store.signals import uninterrupted
from sparsetable.optim import Optimizer
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._bridge import active
from sparsetable.torch._pending import State
from sparsetable.torch._replicas import Replicas, no_gradient


class Update(NamedTuple):
    """One table's part of a step."""

    name: str | None  # of its module, where that is known
    anchors: list[Anchor]  # of that table
    rule: Optimizer | None  # None: the table's own

    def note(self) -> str:
        return f"The table is {f'that of {self.name}' if self.name else self.anchors[0].table}."


def has_step(anchor: Anchor) -> bool:
    """Other trainers' steps wait for this one's, even if it has no gradient."""
    if anchor.pending is not None:
        return True
    return anchor.requires_grad and getattr(anchor.table, "trainers", None) is not None


def take_step(
    updates: list[Update], ranks: list[Replicas], dense: Callable[[], Any] | None = None
) -> None:
    """Check every table's gradient; then run `dense`, move the rows and use the gradients up.

    `ranks` are the replicas over which these gradients were averaged.
    """
    if len(updates) == 1 and dense is None and not ranks:
        (update,) = updates
        if not update.anchors[0].table._backend.config.returns_evicted:
            _commit(update, _gradient(update), None, ranks)  # which is whole or absent by itself
            return
    steps = [(u, gradient := _gradient(u), _prepare(u, gradient)) for u in updates]
    evictions = []
    try:
        with uninterrupted():  # a checkpoint that is saved on Ctrl-C is then of one step
            if dense is not None:
                dense()  # first, since it cannot be checked beforehand
            for replicas in ranks:
                replicas.wait()
            for update, gradient, step in steps:
                outcome = _commit(update, gradient, step, ranks)
                if outcome.evicted is not None:
                    evictions.append((update.anchors[0].table, outcome))
        for replicas in ranks:
            replicas.wait()
            replicas.is_training = False
    finally:
        if evictions:
            with ExitStack() as stack:  # which runs them all, whatever one raises
                for table, outcome in reversed(evictions):
                    stack.callback(table.report, outcome)


def _gradient(update: Update) -> Gradient:
    terms = []
    for anchor in update.anchors:
        if (pending := anchor.pending) is not None:
            pending.state = State.OPEN  # if the step refuses it, any zero_grad drops it
            terms.append(pending.joined())
    if len(terms) == 1:
        return terms[0]
    backend = update.anchors[0].table._backend
    with active(backend.device):
        return Gradient.concatenate(terms, backend.device) if terms else no_gradient(backend)


def _prepare(update: Update, gradient: Gradient) -> Any:
    backend = update.anchors[0].table._backend
    try:
        with active(backend.device):
            return backend.prepare(gradient, update.rule)
    except (FloatingPointError, MemoryError) as error:
        error.add_note(update.note())
        raise


def _commit(update: Update, gradient: Gradient, step: Any, ranks: list[Replicas]) -> Any:
    first = update.anchors[0]
    backend = first.table._backend
    if ranks and backend.is_shared and first.replicas in ranks:
        # Every rank has checked the whole gradient, and sends a part of it.
        gradient, step = first.replicas.share(backend, gradient), None
    # Taken first, so that no interrupt can leave a gradient that has been applied.
    taken = [(anchor, anchor.pending) for anchor in update.anchors]
    try:
        for anchor in update.anchors:
            anchor.pending = None
            anchor.training.progress.steps += 1
        with active(backend.device):
            return backend.update(gradient, update.rule) if step is None else backend.commit(step)
    except (FloatingPointError, MemoryError) as error:
        for anchor, pending in taken:
            anchor.pending = pending
        error.add_note(update.note())
        raise
