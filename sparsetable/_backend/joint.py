"""Several tables that step together: all are prepared, and then all are committed.

Those that are on this CPU and have no policy are planned and committed in one compiled call each.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard

from sparsetable._backend.interface import Backend, Outcome
from sparsetable._backend.local import LocalBackend
from sparsetable._store.base import Device, Gradient, Store
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.cpu.store import CpuStore
from sparsetable._store.lock import writing_all
from sparsetable.optim import Optimizer

_Blame = Callable[[int, Exception], Exception]  # names the table with this number in an error


class Request(NamedTuple):
    """What a joint step is to do. Each list has an entry for each table, and no table repeats."""

    backends: Sequence[Backend]
    gradients: list[Gradient]
    optimizers: Sequence[Optimizer | None]
    blame: _Blame


class JointStep(NamedTuple):
    request: Request
    compiled: kernels.Steps | None
    others: dict[int, Any]  # what `prepare` gave, for each table that is not in `compiled`


def is_in_reach(backend: Backend) -> TypeGuard[LocalBackend]:
    """Whether the kernels can reach all its rows."""
    return type(backend) is LocalBackend and type(backend.store) is CpuStore


def cpu_backends(backends: Sequence[Backend]) -> list[LocalBackend] | None:
    """`backends` if the kernels can reach the rows of them all, and otherwise None."""
    local = [each for each in backends if is_in_reach(each)]
    return local if len(local) == len(backends) else None


def prepare_all(request: Request) -> JointStep:
    """As `Backend.prepare`, for all the tables."""
    stores, gradients, rules, revisions, others = [], [], [], [], []
    try:
        for number, backend in enumerate(request.backends):
            if is_in_reach(backend):
                store: Any = backend.store
                revision = store.revision  # first, so that it is no newer than the rule
                gradient = request.gradients[number]
                if rule := backend.plain_rule(request.optimizers[number], gradient.keys):
                    stores.append(store)
                    gradients.append(gradient)
                    rules.append(rule)
                    revisions.append(revision)
                    continue
            others.append(number)
        compiled = kernels.Steps(stores) if stores else None
        if compiled is not None and not compiled.plan(gradients, rules, revisions):
            with writing_all(compiled.locks):  # another thread wrote meanwhile, and might again
                return prepare_all(request)
    except (ArithmeticError, RuntimeError, ValueError):  # one at a time, they show which it was
        compiled, others = None, list(range(len(request.backends)))
    ahead = _looked_ahead(request, others) if len(others) > 1 else request
    return JointStep(request, compiled, {number: _prepare(ahead, number) for number in others})


def _looked_ahead(request: Request, numbers: list[int]) -> Request:
    """The request with its gradients surveyed, so that a GPU is waited for once, not per table."""
    gradients, stores = list(request.gradients), defaultdict[Device, dict[int, Store]](dict)
    for number in numbers:
        if type(backend := request.backends[number]) is LocalBackend:
            stores[backend.device][number] = backend.store
    with suppress(MemoryError, RuntimeError, ValueError):  # `_prepare` shows whose it is
        for device, own in stores.items():
            ahead = device.look_ahead(list(own.values()), [gradients[n] for n in own])
            for number, gradient in zip(own, ahead, strict=True):
                gradients[number] = gradient
    return request._replace(gradients=gradients)


def _prepare(request: Request, number: int) -> Any:
    try:
        return request.backends[number].prepare(
            request.gradients[number], request.optimizers[number]
        )
    except (ArithmeticError, LookupError, MemoryError, RuntimeError, ValueError) as error:
        raise request.blame(number, error) from None


def commit_all(step: JointStep, outcomes: dict[int, Outcome]) -> None:
    """As `Backend.commit`. Hold signal handlers back around it.

    `outcomes` gets those that have evicted rows, even if a later table then loses its shards.
    """
    request, compiled, others = step
    if compiled is not None and not compiled.commit():
        with writing_all(compiled.locks):
            return commit_all(prepare_all(request), outcomes)
    for number, prepared in others.items():
        if (outcome := request.backends[number].commit(prepared)).evicted is not None:
            outcomes[number] = outcome
