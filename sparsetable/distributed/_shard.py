"""A shard's end of the protocol: when it does what the handles ask."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import ray

from sparsetable._settings import Settings
from sparsetable._store.base import Gradient
from sparsetable._store.cpu.runtime import set_num_threads
from sparsetable.distributed._messages import (
    Caller,
    Contribution,
    Failed,
    Magnitudes,
    Reply,
    ShardLostError,
    Standing,
    Terms,
    Unfinished,
    lost_error,
)
from sparsetable.distributed._parcel import pack, unpack
from sparsetable.distributed._part import Part

_Result = TypeVar("_Result")
_TICK = 0.1  # seconds between looks at a hold's lease
_WITHOUT_ROWS = ("ping", "hold", "release", "prepare", "open")


class _Done(NamedTuple):
    """A handle's last write."""

    number: int
    outcome: Reply | Failed | None
    taken: bool  # so every shard has to take it


class _Staged(NamedTuple):
    number: int
    contribution: Contribution


class Shard:
    """An async actor. It runs one thing at a time, but a long job under a hold gets a thread."""

    def __init__(self, table: str, name: str, trainers: int | None, threads: int) -> None:
        set_num_threads(threads)
        self.table, self.name, self.trainers = table, name, trainers
        self.changed = asyncio.Event()
        self.holder: Caller | None = None
        self.lease = 0.0  # when a hold lapses, unless its holder calls again
        self.job: str | None = None  # "reading" or "writing", while a thread runs one
        self.abandoned: dict[str, int] = {}  # each handle's last hold that ended before it began
        self._forget()

    def _forget(self) -> None:
        self.rows: Part | None = None  # so also after Ray has restarted the actor
        self.is_opening = False  # the rows are new, and their hold has yet to end well
        self.is_torn = False  # some shard lacks its part of a write
        self.terms = Terms("", None)
        self.done: dict[str, _Done] = {}  # has the handles that joined
        self.owed: dict[str, int] = {}  # writes that other shards did before the hold
        self.staged: dict[str, _Staged] = {}
        self.seats: dict[int, str] = {}  # with `trainers`, each one's handle

    async def call(self, *parcels: Any) -> Any:
        """The only way in."""
        return pack(await self._answer(*unpack(parcels)), 1)[0]

    async def _answer(self, caller: Caller, method: str, arguments: Sequence[Any]) -> Any:
        if caller.table != self.table:
            raise ShardLostError(f"shard {self.name!r} now belongs to another table")
        if self.rows is None and method not in _WITHOUT_ROWS:
            if not caller.hold:  # a restore may be under way
                await self._until(lambda: self.rows is not None or self.holder is None)
            if self.rows is None:
                raise lost_error(self.name, "has lost its rows")
        try:
            if caller.hold and self.holder == caller:
                self.lease = time.monotonic() + caller.timeout
            elif caller.hold and method not in ("ping", "hold", "release"):
                raise TimeoutError(
                    f"this process held the table but was silent for {caller.timeout:g} s, so the "
                    "others went on; try again, or raise the timeout"
                )
            return await getattr(self, method)(caller, *arguments)
        except ShardLostError:
            raise
        except Exception as error:
            return Failed(error)

    @property
    def part(self) -> Part:
        if self.rows is None:
            raise lost_error(self.name, "has lost its rows")
        return self.rows

    # ---- Waiting

    def _notify(self) -> None:
        self.changed.set()
        self.changed.clear()

    async def _until(
        self, ready: Callable[[], object], seconds: float = math.inf, patient: bool = False
    ) -> bool:
        """Wait up to `seconds`; if `patient`, not counting the time that the table is held."""
        while not ready():
            if seconds <= 0:
                return False
            began, counts = time.monotonic(), not patient or self.holder is None
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK):
                    await self.changed.wait()
            seconds -= counts * (time.monotonic() - began)
            if self.holder is not None and self.job is None and time.monotonic() > self.lease:
                self._let_go()
        return True

    async def _work(self, caller: Caller, kind: str, job: Callable[[], _Result]) -> _Result:
        if not caller.hold:
            return job()
        await self._until(lambda: self.job is None)
        self.job = kind
        try:
            return await asyncio.to_thread(job)
        finally:
            self.job, self.lease = None, time.monotonic() + caller.timeout
            self._notify()

    async def ping(self, caller: Caller) -> None:
        pass

    async def address(self, caller: Caller) -> str:
        return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]

    # ---- Reads and writes

    async def read(self, caller: Caller, method: str, *arguments: Any) -> Any:
        await self._until(lambda: self.job != "writing" and (caller.hold or not self.is_opening))
        return await self._work(caller, "reading", lambda: getattr(self.part, method)(*arguments))

    def _outcome(self, handle: str, number: int) -> Reply | Failed | Unfinished | None:
        """What to answer to a write, or None if it is still to do."""
        if (done := self.done.get(handle)) is None:
            return Unfinished.STRANGER
        return (done.outcome or Unfinished.STRANGER) if done.number >= number else None

    async def _turn(self, caller: Caller, number: int) -> Reply | Failed | Unfinished | None:
        """Wait until this write may go ahead, and give its `_outcome`."""
        await self._until(
            lambda: (
                self.job is None
                and (
                    self.holder is None
                    or caller.hold > 0
                    or number <= self.owed.get(caller.handle, 0)
                )
            )
        )
        return self._outcome(caller.handle, number)

    def _attempt(self, method: str, arguments: Sequence[Any], report: bool) -> Reply | Failed:
        try:
            return self.part.run(method, arguments, report)
        except Exception as error:
            error.add_note(f"This was on shard {self.name!r}.")
            return Failed(error)

    async def write(
        self, caller: Caller, number: int, report: bool, method: str, *arguments: Any
    ) -> Reply | Failed | Unfinished:
        if (known := await self._turn(caller, number)) is not None:
            return known
        outcome = await self._work(
            caller, "writing", lambda: self._attempt(method, arguments, report)
        )
        self._record(caller.handle, _Done(number, outcome, True))
        return outcome

    def _record(self, handle: str, done: _Done) -> None:
        self.done[handle] = done
        self.staged.pop(handle, None)
        self._notify()

    # ---- Steps

    async def step(
        self, caller: Caller, number: int, seconds: float, contribution: Contribution
    ) -> Reply | Failed | Unfinished:
        """Stage a contribution, and wait up to `seconds` for the other trainers'."""
        handle = caller.handle
        if (known := await self._turn(caller, number)) is not None:
            return known
        if self.trainers is not None and self.seats.get(contribution.trainer or 0) != handle:
            return Unfinished.STRANGER
        self.staged[handle] = _Staged(number, contribution)
        self._advance(handle)
        await self._until(
            lambda: handle not in self.staged or not self._absent(), seconds, patient=True
        )
        return self._outcome(handle, number) or Unfinished.STAGED

    def _absent(self) -> list[int]:
        return [i for i in range(self.trainers or 0) if self.seats.get(i) not in self.staged]

    def _team(self, handle: str) -> dict[str, _Staged]:
        """The contributions to the step that `handle` is in, in the order that they are summed."""
        handles = [handle] if self.trainers is None else map(self.seats.get, range(self.trainers))
        return {h: self.staged[h] for h in handles if h is not None}

    def _advance(self, handle: str) -> None:
        """Take the step that `handle` is in, if it is complete and certain that all shards will."""
        if handle not in self.staged or self._absent():
            return
        team = self._team(handle)
        first = next(iter(team.values())).contribution
        if any(staged.number <= self.owed.get(h, 0) for h, staged in team.items()) or all(
            each.proven and each.terms == self.terms and each.optimizer == first.optimizer
            for _, each in team.values()
        ):
            self._take(team)
        self._notify()

    def _combined(self, team: dict[str, _Staged]) -> tuple[Gradient, Settings | None]:
        """A step's gradient, and its optimizer unless a newer one has been assigned."""
        first, *rest = [staged.contribution for staged in team.values()]
        gradient = first.gradient
        if rest:
            terms = [gradient, *(each.gradient for each in rest)]
            gradient = Gradient(
                np.concatenate([each.keys for each in terms]),
                np.concatenate([each.rows for each in terms]),
                counts=np.concatenate([each.counts for each in terms]),
            )
        return gradient, first.optimizer if first.terms.version == self.terms.version else None

    def _take(self, team: dict[str, _Staged]) -> None:
        listener = next((h for h, staged in team.items() if staged.contribution.report), None)
        step = self.part.table.step + 1
        outcome = self._attempt("apply", self._combined(team), listener is not None)
        self.part.catch_up(step)  # even if it failed
        quiet = outcome._replace(evicted=None) if isinstance(outcome, Reply) else outcome
        for handle, staged in team.items():
            self._record(
                handle, _Done(staged.number, outcome if handle == listener else quiet, True)
            )

    async def examine(self, caller: Caller) -> Exception | None:
        """Why the holder's staged step cannot be taken, if it cannot."""
        if caller.handle not in self.staged:
            return None
        if absent := self._absent():
            return TimeoutError(
                f"{' and '.join(f'trainer {i}' for i in absent)} sent no update within "
                f"{caller.timeout:g} s, so the step was not taken. Each of the {self.trainers} "
                "trainers must call update for every step, with no keys if it has none."
            )
        try:
            self.part.check(*self._combined(self._team(caller.handle)))
        except Exception as error:
            return error
        return None

    async def conclude(
        self, caller: Caller, number: int, objection: Exception | None
    ) -> Reply | Failed | Unfinished:
        """Take the holder's staged step, or drop it if any shard had an objection."""
        if caller.handle in self.staged:
            if objection is None:
                self._take(self._team(caller.handle))
            else:
                handles = [caller.handle] if self._absent() else self._team(caller.handle)
                for handle in handles:
                    self._refuse(handle, objection)
        return self._outcome(caller.handle, number) or Unfinished.STRANGER

    def _refuse(self, handle: str, error: Exception) -> None:
        self._record(handle, _Done(self.staged[handle].number, Failed(error), False))

    # ---- Holds

    def _standing(self) -> Standing:
        done = {handle: done.number for handle, done in self.done.items() if done.taken}
        return Standing(self.terms, done, self.part.settings(), self.part.magnitudes())

    async def hold(self, caller: Caller) -> Standing | None:
        def free() -> bool:  # a handle may have given up on an earlier hold
            held = self.holder
            return held is None or (held.handle == caller.handle and held.hold <= caller.hold)

        def abandoned() -> bool:
            return caller.hold <= self.abandoned.get(caller.handle, 0)

        await self._until(lambda: abandoned() or (free() and self.job is None))
        if abandoned():
            return None
        if self.holder not in (None, caller):
            self._let_go()
        self.holder, self.lease = caller, time.monotonic() + caller.timeout
        return None if self.rows is None else self._standing()

    async def settle(
        self, caller: Caller, owed: dict[str, int], step: int
    ) -> tuple[Standing, bool]:
        """Do the writes that other shards have done. Also tells whether all of them came."""

        def late() -> list[str]:
            return [h for h, number in owed.items() if self._outcome(h, number) is None]

        self.owed = owed
        for handle in list(self.staged):
            self._advance(handle)
        self._notify()
        whole = await self._until(lambda: not late(), caller.timeout)
        error = TimeoutError(
            f"shard {self.name!r} did not get its part of this write within {caller.timeout:g} s "
            "of the other shards, and went on without it"
        )
        for handle in late():
            self._record(handle, _Done(owed[handle], Failed(error), True))
        self.is_torn |= not whole
        self.part.catch_up(step)
        return self._standing(), whole

    async def set_torn(self, caller: Caller, is_torn: bool) -> bool:
        """Returns whether it was."""
        was_torn, self.is_torn = self.is_torn, is_torn
        return was_torn

    async def join(self, caller: Caller, number: int, trainer: int | None) -> None:
        """Accept the holder's writes from `number` on, and its steps as those of `trainer`."""
        self.done.setdefault(caller.handle, _Done(number - 1, None, False))
        if self.trainers is not None and trainer is not None:
            before, self.seats[trainer] = self.seats.get(trainer, ""), caller.handle
            if before != caller.handle and before in self.staged:
                error = f"another handle has trainer_id={trainer} too; give each trainer its own"
                self._refuse(before, RuntimeError(error))

    async def leave(self, caller: Caller, handles: Sequence[str]) -> None:
        """Forget handles that are gone, and whose writes every shard has answered."""
        for handle in handles:
            self.done.pop(handle, None)
            self.abandoned.pop(handle, None)

    async def revise(self, caller: Caller, version: str) -> Standing:
        self.terms = self.terms._replace(version=version)
        return self._standing()

    async def prepare(self, caller: Caller, job: Callable[[], None]) -> None:
        await self._work(caller, "reading", job)

    async def open(self, caller: Caller, make: Callable[[], Part]) -> None:
        """Start again from the part that `make` gives. If the hold then fails, it is dropped."""
        self._forget()
        self.is_opening = True
        self.rows = await self._work(caller, "writing", make)

    async def release(self, caller: Caller, ceiling: Magnitudes | None) -> None:
        """End a hold. One that failed has no `ceiling`, and may not even have begun here."""
        await self._until(lambda: self.job is None)
        if self.holder == caller:
            self.terms = self.terms._replace(ceiling=ceiling)
            self.is_opening &= ceiling is None
            self._let_go()
        elif ceiling is None:
            self.abandoned[caller.handle] = max(caller.hold, self.abandoned.get(caller.handle, 0))

    def _let_go(self) -> None:
        if self.is_opening:  # better lost than half filled, or filled on only some shards
            self._forget()
        self.holder, self.owed = None, {}
        self._notify()
