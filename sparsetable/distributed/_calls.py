"""Calling a table's actors, and noticing their loss."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from sparsetable._store.signals import handle_signals, uninterrupted
from sparsetable.distributed._actors import Actors
from sparsetable.distributed._messages import Caller, ShardLostError, lost_error
from sparsetable.distributed._parcel import pack, unpack

GRACE_SECONDS = 0.5  # that Ctrl-C waits for an answer, so that it seldom finds a write under way
_START_SECONDS = 120  # at least; a short timeout is not meant for starting processes
_PARCELS = 3  # in a call, beyond which the object store is quicker


def _answer(call: Any, seconds: float) -> Any:
    while True:
        with suppress(GetTimeoutError):
            return unpack([ray.get(call, timeout=min(seconds, GRACE_SECONDS))])
        handle_signals()
        if (seconds := seconds - GRACE_SECONDS) <= 0:
            raise GetTimeoutError


class Round:
    """One call to each of some shards, sent at once."""

    def __init__(
        self, actors: Actors, caller: Caller, method: str, arguments: Mapping[int, Sequence[Any]]
    ) -> None:
        actors.require_usable()
        self._actors, self._caller = actors, caller
        self._method, self._arguments = method, arguments
        self.shards = list(arguments)
        with uninterrupted():
            self._calls = {shard: self._send(shard) for shard in arguments}

    def _lost(self, shard: int, what: str) -> ShardLostError:
        return lost_error(self._actors.spec.table_names[shard], what)

    def _send(self, shard: int) -> Any:
        actors = self._actors
        if actors.handles[shard] is None and not actors.replaced(shard):
            raise self._lost(shard, "has died")
        message = self._caller, self._method, self._arguments[shard]
        return actors.handles[shard].call.remote(*pack(message, _PARCELS))

    def _get(self, shard: int, seconds: float) -> Any:
        self._actors.require_usable()
        try:
            return _answer(self._calls[shard], seconds)
        except GetTimeoutError:
            raise
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            if not self._actors.replaced(shard):
                raise self._lost(shard, "has died") from error
        self._calls[shard] = self._send(shard)
        return self._get(shard, seconds)

    def within(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for shard in self._calls:
            try:
                self._get(shard, max(deadline - time.monotonic(), 0))
            except GetTimeoutError:
                raise self._lost(shard, f"has not answered for {seconds:g} s") from None

    def _result(self, shard: int) -> Any:
        """A call may take any time, as a save does, so long as every shard shows signs of life."""
        timeout = self._caller.timeout
        if self._method == "ping":
            return self.within(timeout)
        while True:
            with suppress(GetTimeoutError):
                return self._get(shard, timeout / 4)
            for other in self._calls:  # one may have been replaced, and would answer a ping
                with suppress(GetTimeoutError):
                    self._get(other, 0)
            everyone = dict.fromkeys(range(len(self._actors.handles)), ())
            Round(self._actors, self._caller, "ping", everyone).within(timeout / 2)

    def __iter__(self) -> Iterator[Any]:
        return (self._result(shard) for shard in self._calls)

    def results(self) -> list[Any]:
        return list(self)


def await_start(actors: Actors, caller: Caller) -> None:
    caller = caller._replace(timeout=max(caller.timeout, _START_SECONDS))
    Round(actors, caller, "ping", dict.fromkeys(range(len(actors.handles)), ())).results()


def revive(actors: Actors, caller: Caller) -> None:
    """Wait until every shard has an actor that answers, replacing those that do not."""
    for shard in range(len(actors.handles)):
        try:
            Round(actors, caller, "ping", {shard: ()}).results()
        except ShardLostError:
            actors.replace(shard)
    await_start(actors, caller)
