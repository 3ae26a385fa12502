"""A handle's end of the protocol: numbered writes, steps and holds."""

import secrets
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsetable._bounds import Evicted
from sparsetable._settings import Settings, describe
from sparsetable._store.base import Gradient, Rule
from sparsetable._store.overflow import largest_finite, surely_fits
from sparsetable._store.signals import uninterrupted
from sparsetable.distributed._actors import Actors
from sparsetable.distributed._calls import GRACE_SECONDS, Round, await_start, handle_signals, revive
from sparsetable.distributed._messages import (
    Caller,
    Contribution,
    Failed,
    Magnitudes,
    PartialWriteError,
    Reply,
    ShardLostError,
    Standing,
    Terms,
    Unfinished,
    lost_error,
)
from sparsetable.distributed._part import Part, empty_table, whole_settings

_PREFETCH_THREADS = 4
_HEADROOM = 16  # of a ceiling, over what the table holds when it is set
_RACERS = 1024  # trainers that may step at once, each before it has heard of the others' steps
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
    method: str  # "step", or one of a Part's writes
    arguments: Sequence[Sequence[Any]]  # for each shard


class Session:
    """The caller keeps writes and holds to one thread at a time. Reads may run beside them."""

    def __init__(self, actors: Actors, trainer: int | None, timeout: float) -> None:
        self.actors, self.trainer, self.timeout = actors, trainer, timeout
        self.shards = range(len(actors.handles))
        # An empty table with this handle's view of the settings.
        self.mirror = empty_table(actors.plan.settings)
        self.terms = Terms("", None)
        self.report = False  # whether writes bring back the rows that they evict
        self.evictions: list[Evicted] = []
        self._prefetches: weakref.WeakSet[futures.Future[Any]] = weakref.WeakSet()
        self._threads = futures.ThreadPoolExecutor(_PREFETCH_THREADS, "sparsetable-prefetch")
        self._handle = secrets.token_hex(8)
        self._holder: int | None = None  # a thread
        self._writes = self._holds = 0
        self._renewal = 0.0  # when the shards should next hear that the hold goes on
        self._shared_optimizer: Settings | None = None  # as last sent or received
        self._unanswered: _Write | None = None
        self._magnitudes = Magnitudes(0, 0)

    def __del__(self) -> None:
        # Each Ray task that is given the table has a handle. Ray must not be called from here.
        if self._writes and self._unanswered is None and not self.actors.closed:
            _DROPPED.setdefault(self.actors.plan.id, []).append(self._handle)

    # ---- Calls

    @property
    def _caller(self) -> Caller:
        hold = self._holds if self._holder == threading.get_ident() else 0
        return Caller(self.actors.plan.id, self._handle, hold, self.timeout)

    def _send(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> Round:
        return Round(self.actors, self._caller, method, arguments)

    def _all(self, method: str, *arguments: Any) -> list[Any]:
        return checked(self._send(method, dict.fromkeys(self.shards, arguments)))

    def read(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> Round:
        """Start one of a Part's reads on some shards."""
        if self._caller.hold and time.monotonic() > self._renewal:
            self._renewal = time.monotonic() + self.timeout / 4
            self._send("ping", dict.fromkeys(self.shards, ()))  # or it would lapse on the others
        return self._send("read", {shard: (method, *rest) for shard, rest in arguments.items()})

    def read_all(self, method: str, *arguments: Any) -> list[Any]:
        return checked(self._send("read", dict.fromkeys(self.shards, (method, *arguments))))

    def in_background(self, read: Callable[[], Any]) -> futures.Future[Any]:
        self.actors.require_usable()
        future = self._threads.submit(read)
        self._prefetches.add(future)
        return future

    def addresses(self) -> list[str]:
        return self._all("address")

    def settings(self) -> Settings:
        settings = whole_settings(self.read_all("settings"))
        if (optimizer := describe(self.mirror.optimizer)) != self._shared_optimizer:
            settings["optimizer"] = optimizer  # its rate has changed since this handle's last step
        return settings

    # ---- Writes

    def write(
        self, method: str, arguments: Sequence[Sequence[Any]], held: bool = False
    ) -> list[Any]:
        """Have each shard do one of a Part's writes, once. Returns their results.

        It is `held` if it may take long, or if all shards must do it between the same two steps.
        """
        # An async actor keeps no order, and a prefetch must not see its handle's later writes.
        self._await_prefetches()
        # A call that was interrupted or timed out may have reached some shards. If this call
        # repeats it, it is a retry, and keeps its number.
        write = self._unanswered
        if write is not None and write.method == method and _alike(write.arguments, arguments):
            return self._complete(write)
        self._finish_unanswered()
        with self._hold() if held else nullcontext():
            self._writes += 1
            self._unanswered = _Write(self._writes, method, arguments)
            return self._complete(self._unanswered)

    def write_all(self, method: str, *arguments: Any) -> list[Any]:
        return self.write(method, [arguments] * len(self.shards), held=True)

    def _await_prefetches(self) -> None:
        while self._prefetches and futures.wait(self._prefetches, GRACE_SECONDS).not_done:
            handle_signals()

    def _complete(self, write: _Write) -> list[Any]:
        while Unfinished.STRANGER in (outcomes := self._deliver(write, self.timeout)):
            with self._hold():
                self._all("join", write.number, self.trainer if write.method == "step" else None)
            if dropped := _DROPPED.pop(self.actors.plan.id, None):
                self._all("leave", dropped)
        self._note(write, outcomes)
        return [reply.result for reply in checked(outcomes)]

    def _deliver(self, write: _Write, patience: float) -> list[Any]:
        method = "step" if write.method == "step" else "write"
        head = (patience,) if method == "step" else (self.report, write.method)
        arguments = {
            shard: (write.number, *head, *rest) for shard, rest in enumerate(write.arguments)
        }
        outcomes = self._send(method, arguments).results()
        if Unfinished.STAGED in outcomes:
            with self._hold():
                objection = next(filter(None, self._all("examine")), None)
                arguments = dict.fromkeys(self.shards, (write.number, objection))
                outcomes = self._send("conclude", arguments).results()
                self._observe(outcomes)
        return outcomes

    def _finish_unanswered(self) -> None:
        if self._unanswered is not None:
            self._note(self._unanswered, self._deliver(self._unanswered, 0))

    def _note(self, write: _Write, outcomes: list[Any]) -> None:
        """Every shard has answered."""
        self._unanswered = None
        self._observe(outcomes)
        replies = [outcome for outcome in outcomes if isinstance(outcome, Reply)]
        self.evictions += [reply.evicted for reply in replies if reply.evicted]
        errors = [outcome.error for outcome in outcomes if isinstance(outcome, Failed)]
        if replies and errors and write.method != "reserve":  # which changes no row
            self._all("set_torn", True)
            raise PartialWriteError(
                f"{len(replies)} of the {len(outcomes)} shards did their part of a write, but "
                f"another failed with {errors[0]!r}. Do not repeat it. Call restore(path) to "
                "bring every shard back to a checkpoint, or go on without that part."
            ) from errors[0]
        if self._new_ceiling() != self.terms.ceiling:
            with self._hold():  # whose end tells the others that their proofs no longer hold
                pass

    def _observe(self, outcomes: list[Any]) -> None:
        if replies := [outcome for outcome in outcomes if isinstance(outcome, Reply)]:
            self.mirror._store.step = replies[0].step
            self._magnitudes = _highest(replies)

    def surely_fits(self, rule: Rule, largest: float) -> bool:
        """Whether every shard can take a step in which no trainer's sums exceed `largest`."""
        layout, ceiling = self.mirror._store.layout, self.terms.ceiling
        largest *= self.actors.plan.trainers or _RACERS
        return ceiling is not None and surely_fits(rule, layout, largest, *ceiling)

    def step(self, gradients: Sequence[Gradient], proven: bool) -> None:
        """`gradients` has each shard's distinct keys and their sums."""
        if self.actors.plan.trainers is not None and self.trainer is None:
            raise RuntimeError(
                f"this table's steps wait for {self.actors.plan.trainers} trainers; to be one of "
                "them, give ShardedTable.connect a trainer_id"
            )
        optimizer = describe(self.mirror.optimizer)
        common = self.trainer, optimizer, self.terms, proven, self.report
        self.write("step", [[Contribution(gradient, *common)] for gradient in gradients])
        self._shared_optimizer = describe(self.mirror.optimizer)

    # ---- Holds

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Keep other handles from writing. Meanwhile, all shards have done the same writes."""
        if self._holder is None:
            self._finish_unanswered()
        with self._hold():
            yield

    @contextmanager
    def _hold(self, settle: bool = True) -> Iterator[None]:
        with uninterrupted(), self._new_hold(settle) if self._holder is None else nullcontext():
            yield

    @contextmanager
    def _new_hold(self, settle: bool) -> Iterator[None]:
        self._holder, self._holds = threading.get_ident(), self._holds + 1
        try:
            # Whoever has the first shard gets the rest, so two handles never wait for each other.
            standings = checked(self._send("hold", {0: ()}))
            standings += checked(self._send("hold", dict.fromkeys(self.shards[1:], ())))
            if settle:
                self._settle(standings)
            yield
            self.terms = self.terms._replace(ceiling=self._new_ceiling())
            self._all("release", self.terms.ceiling)
        except BaseException:
            self.terms = self.terms._replace(ceiling=None)
            for shard in self.shards:  # without waiting, since one may never answer
                with suppress(RuntimeError):
                    self._send("release", {shard: (None,)})
            raise
        finally:
            self._holder = None

    def _settle(self, standings: list[Any]) -> None:
        for name, standing in zip(self.actors.plan.table_names, standings, strict=True):
            if standing is None:
                raise lost_error(name, "has lost its rows")
        if any(standing.done != standings[0].done for standing in standings):
            handles = {handle for standing in standings for handle in standing.done}
            owed = {h: max(standing.done.get(h, 0) for standing in standings) for h in handles}
            step = max(standing.settings["step"] for standing in standings)
            standings, whole = map(list, zip(*self._all("settle", owed, step), strict=True))
            if not all(whole):
                warnings.warn(
                    "a trainer died or stalled while it sent a write, which only some shards got. "
                    "They have gone on without the rest of it; restore a checkpoint to undo it.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        self._adopt(standings)

    def _adopt(self, standings: Sequence[Standing]) -> None:
        if standings[0].terms.version != self.terms.version:
            self.mirror = empty_table(whole_settings([each.settings for each in standings]))
            self._shared_optimizer = describe(self.mirror.optimizer)
        self.mirror._store.step = standings[0].settings["step"]
        self.terms, self._magnitudes = standings[0].terms, _highest(standings)

    def require_whole(self) -> None:
        """Raise, once, if a write has reached only some shards."""
        if any(self._all("set_torn", False)):
            raise PartialWriteError(
                "an earlier write reached only some shards, so nothing was saved. Call "
                "restore(path) to go back to a checkpoint, or save again to keep what there is."
            )

    def _new_ceiling(self) -> Magnitudes:
        """The present one, unless the table has outgrown it."""
        ceiling, (values, states) = self.terms.ceiling, self._magnitudes
        if ceiling is not None and values <= ceiling.values and states <= ceiling.states:
            return ceiling
        least = largest_finite(self.mirror.dtype) ** 0.25  # seldom reached, and far from overflow
        return Magnitudes(max(_HEADROOM * values, least), max(_HEADROOM * states, least))

    def refresh(self) -> None:
        """Learn of the settings that other handles have assigned."""
        with self.hold():
            pass

    def assign(self, name: str, value: Any) -> None:
        with self.hold():
            self.write_all("assign", name, value)
            if name == "optimizer":
                self._revise()

    def _revise(self) -> None:
        self._adopt(self._all("revise", secrets.token_hex(8)))

    # ---- Beginning and ending

    @contextmanager
    def opening(self) -> Iterator[None]:
        """A hold on the shards whatever became of them, for `prepare` and `open`."""
        self._await_prefetches()
        revive(self.actors, self._caller)
        with self._hold(settle=False):
            yield

    def prepare(self, jobs: Sequence[Callable[[], None]]) -> None:
        checked(self._send("prepare", {shard: [job] for shard, job in enumerate(jobs)}))

    def open(self, makers: Sequence[Callable[[], Part]]) -> None:
        """Start every shard again, from the part that its maker gives."""
        self._unanswered = None
        checked(self._send("open", {shard: [make] for shard, make in enumerate(makers)}))
        self._revise()
        self._all("join", self._writes + 1, self.trainer)

    def start(self) -> None:
        await_start(self.actors, self._caller)

    def close(self, stop: bool) -> None:
        try:
            if self.actors.why_unusable() is not None:
                return
            self._await_prefetches()
            self._threads.shutdown()
            if stop:
                self.actors.stop()
            elif self._writes:
                with suppress(ShardLostError):
                    self._finish_unanswered()
                    self._all("leave", [self._handle])
        finally:
            self.actors.closed = True


def _highest(reports: Sequence[Reply] | Sequence[Standing]) -> Magnitudes:
    return Magnitudes(*map(max, zip(*(report.magnitudes for report in reports), strict=True)))
