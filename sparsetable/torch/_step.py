"""One step of several tables, for SparseOptimizer and for torch's optimizers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

from sparsetable._backend.interface import Backend, Outcome
from sparsetable._backend.joint import JointStep, Request, commit_all
from sparsetable._checks import reworded
from sparsetable._store import CPU
from sparsetable._store.base import Gradient
from sparsetable._store.signals import uninterrupted
from sparsetable.optim import Optimizer
from sparsetable.torch._anchor import Anchor
from sparsetable.torch._bridge import active
from sparsetable.torch._owners import prepare_on
from sparsetable.torch._pending import no_gradient
from sparsetable.torch._replicas import Replicas


class Update(NamedTuple):
    """One table's part of a step."""

    name: str | None  # of its module, where that is known
    anchors: list[Anchor]  # of that table
    rule: Optimizer | None  # None: the table's own

    def blame(self, error: Exception) -> Exception:
        return reworded(error, f"in {self.name or self.anchors[0].table}")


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
    backends = [update.anchors[0].table._backend for update in updates]
    gradients, rules = [_gradient(update) for update in updates], [u.rule for u in updates]
    request = Request(backends, gradients, rules, lambda n, error: updates[n].blame(error))
    outcomes: dict[int, Outcome] = {}
    try:
        with _on_torchs_streams(backends):
            is_alone = len(updates) == 1 and dense is None and not ranks
            step = None if is_alone else prepare_on(ranks, updates, request)
            with uninterrupted():  # a checkpoint that is saved on Ctrl-C is then of one step
                if step is None:  # its update is a check of its own
                    if (outcome := _update(updates[0], gradients[0])).evicted is not None:
                        outcomes[0] = outcome
                else:
                    _take(updates, step, outcomes, ranks, dense)
                for update in updates:
                    for anchor in update.anchors:
                        anchor.pending = None
                        anchor.training.progress.steps += 1
        for replicas in ranks:
            replicas.wait()
            replicas.is_training = False
    finally:
        if outcomes:
            with ExitStack() as stack:  # which runs them all, whatever one raises
                for number in sorted(outcomes, reverse=True):
                    stack.callback(updates[number].anchors[0].table.report, outcomes[number])


def _take(
    updates: list[Update],
    step: JointStep,
    outcomes: dict[int, Outcome],
    ranks: list[Replicas],
    dense: Callable[[], Any] | None,
) -> None:
    if dense is not None:
        dense()  # first, since it cannot be checked beforehand
    backends, gradients, rules, _ = step.request
    for replicas in ranks:
        replicas.wait()
        for number in step.others:
            if backends[number].is_shared and updates[number].anchors[0].replicas is replicas:
                # Every rank has checked the whole gradient, and sends a part of it.
                gradients[number] = replicas.share(backends[number], gradients[number])
                step.others[number] = backends[number].prepare(gradients[number], rules[number])
    commit_all(step, outcomes)


def _on_torchs_streams(backends: list[Backend]) -> AbstractContextManager[Any]:
    if not (gpus := {backend.device for backend in backends} - {CPU}):
        return active(CPU)
    with ExitStack() as stack:
        for device in gpus:
            stack.enter_context(active(device))
        return stack.pop_all()


def _gradient(update: Update) -> Gradient:
    anchors = update.anchors
    if len(anchors) == 1 and (pending := anchors[0].pending) is not None:
        return pending.for_step()
    terms = [anchor.pending.for_step() for anchor in anchors if anchor.pending is not None]
    backend = anchors[0].table._backend
    with active(backend.device):
        return Gradient.concatenate(terms, backend.device) if terms else no_gradient(backend)


def _update(update: Update, gradient: Gradient) -> Outcome:
    try:
        return update.anchors[0].table._backend.update(gradient, update.rule)
    except (FloatingPointError, MemoryError) as error:
        raise update.blame(error) from None
