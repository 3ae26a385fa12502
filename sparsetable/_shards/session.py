"""A handle's end of the protocol: numbered writes, steps and leases."""

import secrets
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from sparsetable._backend.config import TableConfig, as_optimizer, from_settings, next_rule
from sparsetable._backend.interface import Outcome
from sparsetable._backend.snapshot import Snapshot
from sparsetable._shards.calls import GRACE_SECONDS, Round, await_start, revive
from sparsetable._shards.messages import (
    Assumptions,
    Caller,
    Contribution,
    Failed,
    Magnitudes,
    PartialWriteError,
    Reply,
    ShardLostError,
    Status,
    Unfinished,
    lost_error,
)
from sparsetable._shards.rows import ShardRows
from sparsetable._shards.transport import Transport, require_usable
from sparsetable._store.base import Chunk, Gradient, join_chunks
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.futures import Background
from sparsetable._store.overflow import largest_finite
from sparsetable._store.signals import handle_signals, uninterrupted
from sparsetable.optim import Optimizer

_PREFETCH_THREADS = 4
_HEADROOM = 16  # of a ceiling, over what the table holds when it is set
_CONCURRENT_STEPS = 1024  # that trainers may send before they have heard of each other's
_DROPPED: dict[str, list[str]] = {}  # for each table, handles that wrote and were never closed


def checked(results: Iterable[Any]) -> list[Any]:
    """The results, or the first error among them."""
    results = list(results)
    for result in results:
        if isinstance(result, Failed):
            raise result.error
    return results


def _alike(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_alike, a, b))
    if isinstance(a, Contribution) and isinstance(b, Contribution):
        return _alike((a.gradient.keys, a.gradient.rows), (b.gradient.keys, b.gradient.rows))
    return np.array_equal(a, b)


@dataclass
class _Write:
    number: int
    method: str  # "step", or one of the writes of ShardRows
    arguments: Sequence[Sequence[Any]]  # for each shard


class Session:
    """The caller keeps writes and leases to one thread at a time. Reads may run beside them."""

    def __init__(self, transport: Transport, trainer: int | None, timeout: float) -> None:
        self.transport, self.trainer, self.timeout = transport, trainer, timeout
        self.shards = range(len(transport.spec.table_names))
        # The settings as this handle last heard of them. `missing` and the rates are its own.
        config, self.counters = from_settings(transport.spec.settings)
        self.config = replace(config, **transport.spec.tiers)
        self.assumptions = Assumptions("", None)
        self._evicted: list[Chunk | None] = []  # rows that no caller has been given yet
        self._prefetches: weakref.WeakSet[futures.Future[Any]] = weakref.WeakSet()
        self._threads = futures.ThreadPoolExecutor(_PREFETCH_THREADS, "sparsetable-prefetch")
        self._handle = secrets.token_hex(8)
        self._holder: int | None = None  # the thread that holds this handle's lease
        self.writes = self._leases = 0  # how many it has begun
        self._calls = count()
        self._renewal = 0.0  # when the shards should next hear that the lease goes on
        self._shared_optimizer: Optimizer | None = None  # as last sent or received
        self._unanswered: _Write | None = None
        self._magnitudes = Magnitudes(0, 0)

    def __del__(self) -> None:
        # Each task that is given the table drops a handle, which the shards should forget. They
        # must not be called from here, so the next handle that joins tells them.
        if self.writes and self._unanswered is None and not self.transport.closed:
            _DROPPED.setdefault(self.transport.spec.id, []).append(self._handle)

    # ---- Calls

    @property
    def _caller(self) -> Caller:
        lease = self._leases if self._holder == threading.get_ident() else 0
        return Caller(self.transport.spec.id, self._handle, lease, self.timeout)

    def _send(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> Round:
        caller = self._caller._replace(call=next(self._calls))
        return Round(self.transport, caller, method, arguments)

    def _all(self, method: str, *arguments: Any) -> list[Any]:
        return checked(self._send(method, dict.fromkeys(self.shards, arguments)))

    def read(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> Round:
        """Start one of the reads of ShardRows on some shards."""
        if self._caller.lease and self.transport.now() > self._renewal:
            self._renewal = self.transport.now() + self.timeout / 4
            self._send("ping", dict.fromkeys(self.shards, ()))  # or it lapses on the idle shards
        return self._send("read", {shard: (method, *rest) for shard, rest in arguments.items()})

    def read_all(self, method: str, *arguments: Any) -> list[Any]:
        return checked(self._send("read", dict.fromkeys(self.shards, (method, *arguments))))

    def in_background(self, read: Callable[[], Any]) -> futures.Future[Any]:
        require_usable(self.transport)
        future = Background(read, submit=self._threads.submit)
        self._prefetches.add(future)
        return future

    def addresses(self) -> list[str]:
        return self._all("address")

    def settings(self) -> Snapshot:
        """The table's config and counters now, with what is this handle's own."""
        table = Snapshot.concatenate(self.read_all("settings"))
        config = self._with_own(table.config)
        if self.config.optimizer != self._shared_optimizer:  # it has changed since the last step
            config = replace(config, optimizer=self.config.optimizer)
        return replace(table, config=config)

    def _with_own(self, config: TableConfig) -> TableConfig:
        return replace(config.succeeding(self.config), missing=self.config.missing)

    # ---- Writes

    def write(
        self, method: str, arguments: Sequence[Sequence[Any]], leased: bool = False
    ) -> list[Any]:
        """Have each shard do one of the writes of ShardRows, once, and return their results.

        It is `leased` if it may take long, or if all shards must do it between the same two steps.
        """
        # A shard keeps no order, and a prefetch must not see its handle's later writes.
        self._await_prefetches()
        # A call that was interrupted or timed out may have reached some shards. If this call
        # repeats it, it is a retry, and keeps its number.
        write = self._unanswered
        if write is not None and write.method == method and _alike(write.arguments, arguments):
            return self._complete(write)
        self._finish_unanswered()
        with self._lease() if leased else nullcontext():
            self.writes += 1
            self._unanswered = _Write(self.writes, method, arguments)
            return self._complete(self._unanswered)

    def write_all(self, method: str, *arguments: Any) -> list[Any]:
        return self.write(method, [arguments] * len(self.shards), leased=True)

    def outcome(self, result: Any = None) -> Outcome:
        """`result`, with the rows that were evicted since the last call of this.

        They may be an earlier write's, if that was cut short and a later call finished it.
        """
        evicted, self._evicted = join_chunks(self._evicted), []
        return Outcome(result, evicted)

    def _await_prefetches(self) -> None:
        while self._prefetches and futures.wait(self._prefetches, GRACE_SECONDS).not_done:
            require_usable(self.transport)  # a forked child lacks their threads
            handle_signals()

    def _complete(self, write: _Write) -> list[Any]:
        while Unfinished.UNREGISTERED in (answers := self._deliver(write, self.timeout)):
            with self._lease():
                self._all("join", write.number, self.trainer if write.method == "step" else None)
            if dropped := _DROPPED.pop(self.transport.spec.id, None):
                self._all("leave", dropped)
        self._note(write, answers)
        return [reply.outcome.result for reply in checked(answers)]

    def _deliver(self, write: _Write, patience: float) -> list[Any]:
        method = "step" if write.method == "step" else "write"
        head = (patience,) if method == "step" else (self.config.returns_evicted, write.method)
        arguments = {
            shard: (write.number, *head, *rest) for shard, rest in enumerate(write.arguments)
        }
        answers = self._send(method, arguments).results()
        if Unfinished.STAGED in answers:
            with self._lease():
                objection = next(filter(None, self._all("examine")), None)
                arguments = dict.fromkeys(self.shards, (write.number, objection))
                answers = self._send("conclude", arguments).results()
                self._observe(answers)
        return answers

    def _finish_unanswered(self) -> None:
        if self._unanswered is not None:
            self._note(self._unanswered, self._deliver(self._unanswered, 0))

    def _note(self, write: _Write, answers: list[Any]) -> None:
        """Every shard has answered."""
        replies = [answer for answer in answers if isinstance(answer, Reply)]
        if self._unanswered is write:  # or a signal handler's call has noted it already
            self._unanswered = None
            self._evicted += [reply.outcome.evicted for reply in replies if reply.outcome.evicted]
        self._observe(answers)
        errors = [answer.error for answer in answers if isinstance(answer, Failed)]
        if replies and errors and write.method != "reserve":  # which changes no row
            self._all("set_torn", True)
            raise PartialWriteError(
                f"{len(replies)} of the {len(answers)} shards did their part of a write, but "
                f"another failed with {errors[0]!r}. Do not repeat it. Call restore(path) to "
                "bring every shard back to a checkpoint, or go on without that part."
            ) from errors[0]
        if self._new_ceiling() != self.assumptions.ceiling:
            # Ending it sets the new ceiling, which voids others' proofs. The write is done, and
            # an error now would have the caller repeat it.
            with suppress(ShardLostError, TimeoutError), self._lease():
                pass

    def _observe(self, answers: list[Any]) -> None:
        if replies := [answer for answer in answers if isinstance(answer, Reply)]:
            self.counters = self.counters._replace(step=replies[0].step)
            self._magnitudes = _highest(replies)

    def surely_fits(self, optimizer: Optimizer | None, largest: float) -> bool:
        """Whether every shard can take a step in which no trainer's sums exceed `largest`."""
        # The counters keep any note of extreme betas, even if the step is then not taken.
        rule, self.counters = next_rule(self.config, optimizer, self.counters.step, self.counters)
        ceiling = self.assumptions.ceiling
        largest *= self.transport.spec.trainers or _CONCURRENT_STEPS
        return ceiling is not None and kernels.surely_fits(
            rule, self.config.layout, largest, *ceiling
        )

    def step(
        self, gradients: Sequence[Gradient], optimizer: Optimizer | None, proven: bool
    ) -> None:
        """`gradients` has each shard's distinct keys and their sums."""
        if self.transport.spec.trainers is not None and self.trainer is None:
            raise RuntimeError(
                f"this table's steps wait for {self.transport.spec.trainers} trainers; to be one "
                "of them, give ShardedTable.connect a trainer_id"
            )
        optimizer = optimizer or self.config.optimizer
        is_known = optimizer == self._shared_optimizer
        optimizer = self._shared_optimizer if is_known else as_optimizer(optimizer)  # a copy
        returns_evicted = self.config.returns_evicted
        common = self.trainer, optimizer, self.assumptions, proven, returns_evicted
        self.write("step", [[Contribution(gradient, *common)] for gradient in gradients])
        self._shared_optimizer = optimizer

    # ---- Leases

    @contextmanager
    def lease(self) -> Iterator[None]:
        """Keep other handles from writing. Meanwhile, all shards have done the same writes."""
        if self._holder is None:
            self._finish_unanswered()
        with self._lease():
            yield

    @contextmanager
    def _lease(self, settle: bool = True) -> Iterator[None]:
        with uninterrupted(), self._new_lease(settle) if self._holder is None else nullcontext():
            yield

    @contextmanager
    def _new_lease(self, settle: bool) -> Iterator[None]:
        self._holder, self._leases = threading.get_ident(), self._leases + 1
        try:
            # Whoever has the first shard gets the rest, so two handles never wait for each other.
            statuses = checked(self._send("lease", {0: ()}))
            statuses += checked(self._send("lease", dict.fromkeys(self.shards[1:], ())))
            if settle:
                self._settle(statuses)
            yield
            self.assumptions = self.assumptions._replace(ceiling=self._new_ceiling())
            try:
                self._all("release", self.assumptions.ceiling)
            except ShardLostError:  # what was done under it stays done, but for a restore
                if not settle:
                    raise
        except BaseException:
            self.assumptions = self.assumptions._replace(ceiling=None)
            for shard in self.shards:  # without waiting, since one may never answer
                with suppress(RuntimeError):
                    self._send("release", {shard: (None,)})
            raise
        finally:
            self._holder = None

    def _settle(self, statuses: list[Any]) -> None:
        for name, status in zip(self.transport.spec.table_names, statuses, strict=True):
            if status is None:
                raise lost_error(name, "has lost its rows")
        if any(status.done != statuses[0].done for status in statuses):
            handles = {handle for status in statuses for handle in status.done}
            owed = {h: max(status.done.get(h, 0) for status in statuses) for h in handles}
            step = max(status.settings.counters.step for status in statuses)
            statuses, all_came = map(list, zip(*self._all("settle", owed, step), strict=True))
            if not all(all_came):
                warnings.warn(
                    "a trainer died or stalled while it sent a write, which only some shards got. "
                    "They have gone on without the rest of it; restore a checkpoint to undo it.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        self._adopt(statuses)

    def _adopt(self, statuses: Sequence[Status]) -> None:
        table = Snapshot.concatenate([each.settings for each in statuses])
        if statuses[0].assumptions.version != self.assumptions.version:
            self.config = self._with_own(table.config)
            self._shared_optimizer = as_optimizer(self.config.optimizer)
        self.counters = table.counters
        self.assumptions, self._magnitudes = statuses[0].assumptions, _highest(statuses)

    def require_untorn(self) -> None:
        """Raise, once, if a write has reached only some shards."""
        if any(self._all("set_torn", False)):
            raise PartialWriteError(
                "an earlier write reached only some shards, so nothing was saved. Call "
                "restore(path) to go back to a checkpoint, or save again to keep what there is."
            )

    def _new_ceiling(self) -> Magnitudes:
        """The present one, unless the table has outgrown it."""
        ceiling, (values, states) = self.assumptions.ceiling, self._magnitudes
        if ceiling is not None and values <= ceiling.values and states <= ceiling.states:
            return ceiling
        least = largest_finite(self.config.dtype) ** 0.25  # seldom reached, and far from overflow
        return Magnitudes(max(_HEADROOM * values, least), max(_HEADROOM * states, least))

    def configure(self, settings: dict[str, Any]) -> None:
        """Change what all handles share."""
        with self.lease():
            self.write_all("configure", settings)
            if "optimizer" in settings:
                self._revise()
            self.config = replace(self.config, **settings)

    def _revise(self) -> None:
        self._adopt(self._all("revise", secrets.token_hex(8)))

    # ---- Beginning and ending

    @contextmanager
    def opening(self) -> Iterator[None]:
        """A lease on the shards whatever became of them, for `verify` and `open`."""
        self._await_prefetches()
        revive(self.transport, self._caller)
        with self._lease(settle=False):
            yield

    def verify(self, jobs: Sequence[Callable[[], None]]) -> None:
        checked(self._send("verify", {shard: [job] for shard, job in enumerate(jobs)}))

    def open(self, makers: Sequence[Callable[[], ShardRows]], missing: str) -> None:
        """Start every shard again, from the rows that its maker gives."""
        self._unanswered = None
        checked(self._send("open", {shard: [make] for shard, make in enumerate(makers)}))
        self._revise()
        self.config = replace(self.config, missing=missing)
        self._all("join", self.writes + 1, self.trainer)

    def start(self) -> None:
        await_start(self.transport, self._caller)

    def close(self, stop: bool) -> None:
        try:
            if self.transport.why_unusable() is not None:
                return
            self._await_prefetches()
            self._threads.shutdown()
            if stop:
                if self.config.spill:  # a process that is killed leaves its files
                    with suppress(ShardLostError):
                        self._all("end")
                self.transport.stop()
            elif self.writes:
                with suppress(ShardLostError):
                    self._finish_unanswered()
                    self._all("leave", [self._handle])
        finally:
            self.transport.closed = True


def _highest(reports: Sequence[Reply] | Sequence[Status]) -> Magnitudes:
    return Magnitudes(*map(max, zip(*(report.magnitudes for report in reports), strict=True)))
