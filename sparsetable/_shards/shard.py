"""A shard's end of the protocol: when it does what the handles ask."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from sparsetable._backend.interface import Outcome
from sparsetable._shards.messages import (
    Assumptions,
    Caller,
    Contribution,
    Failed,
    Magnitudes,
    Reply,
    ShardLostError,
    Status,
    Unfinished,
    lost_error,
)
from sparsetable._shards.rows import ShardRows
from sparsetable._store import CPU
from sparsetable._store.base import Gradient
from sparsetable.optim import Optimizer

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.1  # between looks at a lease's expiry
_ABOUT_LEASES = ("ping", "lease", "release")
_WITHOUT_ROWS = (*_ABOUT_LEASES, "verify", "open", "end")


def _now() -> float:
    return asyncio.get_running_loop().time()


class _Done(NamedTuple):
    """A handle's last write."""

    number: int
    answer: Reply | Failed | None
    taken: bool  # then every other shard has to take it too


class _Staged(NamedTuple):
    number: int
    contribution: Contribution


class Shard:
    """It runs one thing at a time, but a long job under a lease gets a thread."""

    def __init__(self, table: str, name: str, trainers: int | None) -> None:
        self.table, self.name, self.trainers = table, name, trainers
        self.changed = asyncio.Event()
        self.holder: Caller | None = None
        self.expiry = 0.0  # when a lease lapses, unless its holder calls again
        self.calls: set[int] = set()  # those that were made under the lease
        self.last_call: tuple[int, asyncio.Future[Any]] | None = None  # for a repeat of it
        self.job: str | None = None  # "reading" or "writing", while a thread runs one
        self.abandoned: dict[str, int] = {}  # each handle's last lease that ended before it began
        self._forget()

    def _forget(self) -> None:
        self.rows: ShardRows | None = None
        self.is_opening = False  # the rows are new, and their lease has yet to end well
        self.is_torn = False  # some shard lacks its part of a write
        self.assumptions = Assumptions("", None)
        self.done: dict[str, _Done] = {}  # has the handles that joined
        self.owed: dict[str, int] = {}  # writes that other shards did before the lease
        self.staged: dict[str, _Staged] = {}
        self.trainer_handles: dict[int, str] = {}  # with `trainers`, each one's handle

    async def dispatch(self, caller: Caller, method: str, arguments: Sequence[Any]) -> Any:
        """The only way in."""
        call, caller = caller.call, caller._replace(call=0)
        if self.holder != caller or method in _ABOUT_LEASES:
            return await self._do(caller, method, arguments)
        if call not in self.calls:
            self.calls.add(call)
            self.last_call = call, asyncio.ensure_future(self._do(caller, method, arguments))
        elif self.last_call is None or self.last_call[0] != call:
            return Failed(RuntimeError("a call came again, after the one that follows it"))
        return await self.last_call[1]

    async def _do(self, caller: Caller, method: str, arguments: Sequence[Any]) -> Any:
        if caller.table != self.table:
            raise ShardLostError(f"shard {self.name!r} now belongs to another table")
        if self.rows is None and method not in _WITHOUT_ROWS:
            if not caller.lease:  # a restore may be under way
                await self._until(lambda: self.rows is not None or self.holder is None)
            self._require_rows()
        try:
            if caller.lease and self.holder == caller:
                self.expiry = _now() + caller.timeout
            elif caller.lease and method not in _ABOUT_LEASES:
                raise TimeoutError(
                    f"this process held the table but was silent for {caller.timeout:g} s, so the "
                    "others went on; try again, or raise the timeout"
                )
            return await getattr(self, method)(caller, *arguments)
        except ShardLostError:
            raise
        except Exception as error:
            return Failed(error)

    def _require_rows(self) -> ShardRows:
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
        """Wait up to `seconds`; if `patient`, not counting the time that the table is leased."""
        while not ready():
            if seconds <= 0:
                return False
            began, counts = _now(), not patient or self.holder is None
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self.changed.wait()
            seconds -= counts * (_now() - began)
            if self.holder is not None and self.job is None and _now() > self.expiry:
                self._end_lease()
        return True

    async def _work(self, caller: Caller, kind: str, job: Callable[[], _Result]) -> _Result:
        if not caller.lease:
            return job()
        await self._until(lambda: self.job is None)
        self.job = kind
        try:
            return await asyncio.to_thread(job)
        finally:
            self.job, self.expiry = None, _now() + caller.timeout
            self._notify()

    async def ping(self, caller: Caller) -> None:
        pass

    # ---- Reads and writes

    async def read(self, caller: Caller, method: str, *arguments: Any) -> Any:
        await self._until(lambda: self.job != "writing" and (caller.lease or not self.is_opening))
        return await self._work(
            caller, "reading", lambda: self._require_rows().call(method, arguments)
        )

    def _answer_to(self, handle: str, number: int) -> Reply | Failed | Unfinished | None:
        """What to answer to a write, or None if it is still to do."""
        if (done := self.done.get(handle)) is None:
            return Unfinished.UNREGISTERED
        return (done.answer or Unfinished.UNREGISTERED) if done.number >= number else None

    async def _turn(self, caller: Caller, number: int) -> Reply | Failed | Unfinished | None:
        """Wait until this write may go ahead. Returns its answer, if that is known by then."""
        await self._until(
            lambda: (
                self.job is None
                and (
                    self.holder is None
                    or caller.lease > 0
                    or number <= self.owed.get(caller.handle, 0)
                )
            )
        )
        return self._answer_to(caller.handle, number)

    def _attempt(
        self, method: str, arguments: Sequence[Any], returns_evicted: bool
    ) -> Reply | Failed:
        try:
            return self._require_rows().run(method, arguments, returns_evicted)
        except Exception as error:
            error.add_note(f"This was on shard {self.name!r}.")
            return Failed(error)

    async def write(
        self, caller: Caller, number: int, returns_evicted: bool, method: str, *arguments: Any
    ) -> Reply | Failed | Unfinished:
        if (known := await self._turn(caller, number)) is not None:
            return known
        answer = await self._work(
            caller, "writing", lambda: self._attempt(method, arguments, returns_evicted)
        )
        self._record(caller.handle, _Done(number, answer, True))
        return answer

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
        if self.trainers and self.trainer_handles.get(contribution.trainer or 0) != handle:
            return Unfinished.UNREGISTERED
        self.staged[handle] = _Staged(number, contribution)
        self._advance(handle)
        await self._until(
            lambda: handle not in self.staged or not self._absent(), seconds, patient=True
        )
        return self._answer_to(handle, number) or Unfinished.STAGED

    def _absent(self) -> list[int]:
        return [
            i for i in range(self.trainers or 0) if self.trainer_handles.get(i) not in self.staged
        ]

    def _step_of(self, handle: str) -> dict[str, _Staged]:
        """The contributions to the step that `handle` is in, in the order that they are summed."""
        if self.trainers is None:
            return {handle: self.staged[handle]}
        return {h: self.staged[h] for _, h in sorted(self.trainer_handles.items())}

    def _advance(self, handle: str) -> None:
        """Take the step that `handle` is in, if it is complete and certain that all shards will."""
        if handle not in self.staged or self._absent():
            return
        parts = self._step_of(handle)
        first = next(iter(parts.values())).contribution
        is_owed = any(staged.number <= self.owed.get(h, 0) for h, staged in parts.items())
        if is_owed or all(
            each.proven
            and (each.assumptions, each.optimizer) == (self.assumptions, first.optimizer)
            for _, each in parts.values()
        ):
            self._take(parts)
        self._notify()

    def _combined(self, parts: dict[str, _Staged]) -> tuple[Gradient, Optimizer | None]:
        """A step's gradient, and its optimizer unless a newer one has been assigned."""
        contributions = [staged.contribution for staged in parts.values()]
        first = contributions[0]
        gradient = Gradient.concatenate([each.gradient for each in contributions], CPU)
        is_current = first.assumptions.version == self.assumptions.version
        return gradient, first.optimizer if is_current else None

    def _take(self, parts: dict[str, _Staged]) -> None:
        wanting = [h for h, staged in parts.items() if staged.contribution.returns_evicted]
        rows = self._require_rows()
        step = rows.backend.step + 1
        answer = self._attempt("update", self._combined(parts), bool(wanting))
        rows.catch_up(step)  # even if it failed
        # Only one trainer gets the evicted rows.
        bare = answer._replace(outcome=Outcome()) if isinstance(answer, Reply) else answer
        for handle, staged in parts.items():
            own = answer if handle in wanting[:1] else bare
            self._record(handle, _Done(staged.number, own, True))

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
            self._require_rows().check(*self._combined(self._step_of(caller.handle)))
        except Exception as error:
            return error
        return None

    async def conclude(
        self, caller: Caller, number: int, objection: Exception | None
    ) -> Reply | Failed | Unfinished:
        """Take the holder's staged step, or drop it if any shard had an objection."""
        if caller.handle in self.staged:
            if objection is None:
                self._take(self._step_of(caller.handle))
            else:
                handles = [caller.handle] if self._absent() else self._step_of(caller.handle)
                for handle in handles:
                    self._refuse(handle, objection)
        return self._answer_to(caller.handle, number) or Unfinished.UNREGISTERED

    def _refuse(self, handle: str, error: Exception) -> None:
        self._record(handle, _Done(self.staged[handle].number, Failed(error), False))

    # ---- Leases

    def _status(self) -> Status:
        done = {handle: done.number for handle, done in self.done.items() if done.taken}
        rows = self._require_rows()
        return Status(self.assumptions, done, rows.settings(), rows.magnitudes())

    async def lease(self, caller: Caller) -> Status | None:
        def free() -> bool:  # a handle may have given up on an earlier lease
            leased = self.holder
            return leased is None or (
                leased.handle == caller.handle and leased.lease <= caller.lease
            )

        def abandoned() -> bool:
            return caller.lease <= self.abandoned.get(caller.handle, 0)

        await self._until(lambda: abandoned() or (free() and self.job is None))
        if abandoned():
            return None
        if self.holder not in (None, caller):
            self._end_lease()
        self.holder, self.expiry = caller, _now() + caller.timeout
        return None if self.rows is None else self._status()

    async def settle(self, caller: Caller, owed: dict[str, int], step: int) -> tuple[Status, bool]:
        """Do the writes that other shards have done. Also tells whether all of them came."""

        def late() -> list[str]:
            return [h for h, number in owed.items() if self._answer_to(h, number) is None]

        self.owed = owed
        for handle in list(self.staged):
            self._advance(handle)
        self._notify()
        all_came = await self._until(lambda: not late(), caller.timeout)
        error = TimeoutError(
            f"shard {self.name!r} did not get its part of this write within {caller.timeout:g} s "
            "of the other shards, and went on without it"
        )
        for handle in late():
            self._record(handle, _Done(owed[handle], Failed(error), True))
        self.is_torn |= not all_came
        self._require_rows().catch_up(step)
        return self._status(), all_came

    async def set_torn(self, caller: Caller, is_torn: bool) -> bool:
        """Returns whether it was."""
        was_torn, self.is_torn = self.is_torn, is_torn
        return was_torn

    async def join(self, caller: Caller, number: int, trainer: int | None) -> None:
        """Accept the holder's writes from `number` on, and its steps as those of `trainer`."""
        self.done.setdefault(caller.handle, _Done(number - 1, None, False))
        if self.trainers is not None and trainer is not None:
            before = self.trainer_handles.get(trainer, "")
            self.trainer_handles[trainer] = caller.handle
            if before != caller.handle and before in self.staged:
                error = f"another handle has trainer_id={trainer} too; give each trainer its own"
                self._refuse(before, RuntimeError(error))

    async def leave(self, caller: Caller, handles: Sequence[str]) -> None:
        """Forget handles that are gone, and whose writes every shard has answered."""
        for handle in handles:
            self.done.pop(handle, None)
            self.abandoned.pop(handle, None)

    async def revise(self, caller: Caller, version: str) -> Status:
        self.assumptions = self.assumptions._replace(version=version)
        return self._status()

    async def verify(self, caller: Caller, job: Callable[[], None]) -> None:
        await self._work(caller, "reading", job)

    async def open(self, caller: Caller, make: Callable[[], ShardRows]) -> None:
        """Start again from the rows that `make` gives. They are dropped if the lease then fails."""
        self._forget()
        self.is_opening = True
        self.rows = await self._work(caller, "writing", make)

    async def end(self, caller: Caller) -> None:
        await self._until(lambda: self.job is None)
        self._forget()

    async def release(self, caller: Caller, ceiling: Magnitudes | None) -> None:
        """End a lease. One that failed has no `ceiling`, and may not even have begun here."""
        await self._until(lambda: self.job is None)
        if self.holder == caller:
            self.assumptions = self.assumptions._replace(ceiling=ceiling)
            self.is_opening &= ceiling is None
            self._end_lease()
        elif ceiling is None:
            self.abandoned[caller.handle] = max(caller.lease, self.abandoned.get(caller.handle, 0))

    def _end_lease(self) -> None:
        if self.is_opening:  # better lost than half filled, or filled on only some shards
            self._forget()
        self.holder, self.owed, self.calls, self.last_call = None, {}, set(), None
        self._notify()
