"""The gradient of a table that is divided among ranks.

Each rank keeps its own terms until the step, which sends them to their keys' owners. If something
reads `grad` before that, as clipping and GradScaler do, every rank is given the whole average, so
that any code decides as it would on DDP's replicas.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparsetable._backend.collective import (
    CollectiveBackend,
    columns_of,
    joined_terms,
    subject_of,
)
from sparsetable._backend.joint import JointStep, Request, prepare_all
from sparsetable._backend.ranks import Call, Messages, Ranks
from sparsetable._store.base import Gradient
from sparsetable.torch._bridge import active
from sparsetable.torch._pending import Pending, no_gradient

_ABSENT, _AVERAGED, _OWN = range(3)  # what a rank has of a gradient


def is_divided(anchor: Any) -> bool:
    return type(anchor.table._backend) is CollectiveBackend


def averaged(backend: Any, pending: Pending) -> Pending:
    """The gradient that all ranks' `pending` make, on each."""
    ranks = backend.ranks

    def compose() -> Messages:
        return [columns_of(pending.share(ranks.rank, ranks.size))] * int(ranks.size)

    with active(backend.device):
        (terms,) = joined_terms([backend], ranks.swap(Call.GRADIENT, backend.subject, compose))
    whole = Pending.averaged(backend.device, terms)
    whole.state = pending.state
    return whole


def give_gradient(anchor: Any) -> None:
    """For a rank that has none, where others do."""
    if anchor.pending is None:
        with active(device := anchor.table._backend.device):
            anchor.pending = Pending(device, no_gradient(anchor.table._backend))


class Owners:
    """Some ranks, and the tables on them that one optimizer steps. It stands beside `Replicas`."""

    is_training = False

    def __init__(self, ranks: Ranks, anchors: Sequence[Any]) -> None:
        """Send the terms to their owners, and agree on which tables have any."""
        self._ranks, tables = ranks, [anchor.table._backend for anchor in anchors]
        while True:
            messages = ranks.swap(Call.STEP, subject_of(tables), partial(self._divide, anchors))
            kinds = np.array([message[0] for message in messages])
            differ = (kinds != kinds[0]).any(axis=0)
            for number in differ.nonzero()[0].tolist():
                give_gradient(anchors[number])
                anchors[number].pending.is_averaged = False
            # A rank that held the average sent nothing, which will not do if another has more.
            if not (kinds[:, differ] == _AVERAGED).any():
                break
        terms = joined_terms(tables, [message[1:] for message in messages])
        self._owned = dict(zip(map(id, anchors), terms, strict=True))

    def _divide(self, anchors: Sequence[Any]) -> Messages:
        rank, size, kinds = self._ranks.rank, self._ranks.size, np.empty(len(anchors), np.uint8)
        messages = [[kinds] for _ in range(size)]
        for number, anchor in enumerate(anchors):
            backend, pending = anchor.table._backend, anchor.pending
            with active(backend.device):
                if pending is None or pending.is_averaged:
                    kinds[number], own = _AVERAGED if pending else _ABSENT, no_gradient(backend)
                else:
                    kinds[number], own = _OWN, pending.to_send(rank)
                for message, columns in zip(messages, backend.by_owner(own, size), strict=True):
                    message += columns
        return messages

    @classmethod
    def of(cls, anchors: Sequence[Any]) -> list["Owners"]:
        groups: dict[Ranks, list[Any]] = {}
        for anchor in anchors:
            if anchor.requires_grad or anchor.pending is not None:
                groups.setdefault(anchor.table._backend.ranks, []).append(anchor)
        return [cls(ranks, each) for ranks, each in groups.items()]

    def wait(self) -> None:
        """No rank has to: a read waits for the owners, which answer once they have stepped."""

    def prepare(
        self, anchors: Sequence[Sequence[Any]], then: Callable[[Request], Any], request: Request
    ) -> Any:
        """`then`, on all ranks or none, with this rank's rows and their gradient for our tables."""
        backends: list[Any] = list(request.backends)
        ours = [
            number
            for number, backend in enumerate(backends)
            if type(backend) is CollectiveBackend and backend.ranks is self._ranks
        ]
        if not ours:
            return then(request)
        subject, gradients = subject_of([backends[n] for n in ours]), list(request.gradients)

        def prepare() -> Any:
            for number in ours:
                gradients[number] = self._terms(backends[number], anchors[number])
                backends[number] = backends[number].local
            return then(request._replace(backends=backends, gradients=gradients))

        return self._ranks.agree(Call.CHECK, subject, prepare)

    def _terms(self, backend: CollectiveBackend, anchors: Sequence[Any]) -> Gradient:
        """The average, for this rank's keys."""
        if len(anchors) == 1 and not anchors[0].pending.is_averaged:
            return self._owned[id(anchors[0])]
        terms = []
        with active(backend.device):
            for anchor in (anchor for anchor in anchors if anchor.pending is not None):
                if anchor.pending.is_averaged:  # it has been read, and maybe changed
                    own = backend.by_owner(anchor.pending.summed())[self._ranks.rank]
                    terms += joined_terms([backend], [own])
                else:
                    terms.append(self._owned[id(anchor)])
            return Gradient.concatenate(terms, backend.device)


def prepare_on(ranks: Sequence[object], updates: Sequence[Any], request: Request) -> JointStep:
    """`prepare_all`, for a step of these `Replicas` and `Owners`."""
    prepare: Callable[[Request], JointStep] = prepare_all
    for each in ranks:
        if isinstance(each, Owners):
            prepare = partial(each.prepare, [update.anchors for update in updates], prepare)
    return prepare(request)
