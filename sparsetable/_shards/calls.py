"""Calling a table's shards, and noticing their loss."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from sparsetable._shards.messages import Caller, ShardLostError, lost_error
from sparsetable._shards.transport import DiedError, NoAnswerError, Transport, require_usable
from sparsetable._store.signals import handle_signals, uninterrupted

GRACE_SECONDS = 0.5  # that Ctrl-C waits for an answer, so that it seldom finds a write under way
_START_SECONDS = 120  # at least; a short timeout is not meant for starting processes
_REPLACEMENTS = 3  # of one shard, in one restore


def _answer(transport: Transport, call: Any, seconds: float) -> Any:
    while True:
        with suppress(NoAnswerError):
            return transport.answer(call, min(seconds, GRACE_SECONDS))
        handle_signals()
        if (seconds := seconds - GRACE_SECONDS) <= 0:
            raise NoAnswerError


class Round:
    """One call to each of some shards, sent at once."""

    def __init__(
        self,
        transport: Transport,
        caller: Caller,
        method: str,
        arguments: Mapping[int, Sequence[Any]],
    ) -> None:
        require_usable(transport)
        self._transport, self._caller = transport, caller
        self._method, self._arguments = method, arguments
        self.shards = list(arguments)
        with uninterrupted():
            self._calls = {shard: self._send(shard) for shard in arguments}

    def _lost(self, shard: int, what: str) -> ShardLostError:
        return lost_error(self._transport.spec.table_names[shard], what)

    def _send(self, shard: int) -> Any:
        try:
            return self._transport.send(shard, (self._caller, self._method, self._arguments[shard]))
        except DiedError:
            raise self._lost(shard, "has died") from None

    def _get(self, shard: int, seconds: float) -> Any:
        require_usable(self._transport)
        try:
            return _answer(self._transport, self._calls[shard], seconds)
        except DiedError as error:
            if not self._transport.replaced(shard):
                raise self._lost(shard, "has died") from error
        self._calls[shard] = self._send(shard)
        return self._get(shard, seconds)

    def within(self, seconds: float) -> None:
        deadline = self._transport.now() + seconds
        for shard in self._calls:
            try:
                self._get(shard, max(deadline - self._transport.now(), 0))
            except NoAnswerError:
                raise self._lost(shard, f"has not answered for {seconds:g} s") from None

    def _result(self, shard: int) -> Any:
        """A call may take any time, as a save does, so long as every shard shows signs of life."""
        timeout = self._caller.timeout
        if self._method == "ping":
            return self.within(timeout)
        while True:
            with suppress(NoAnswerError):
                return self._get(shard, timeout / 4)
            for other in self._calls:  # one may have been replaced, and would answer a ping
                with suppress(NoAnswerError):
                    self._get(other, 0)
            everyone = dict.fromkeys(range(len(self._transport.spec.table_names)), ())
            Round(self._transport, self._caller, "ping", everyone).within(timeout / 2)

    def __iter__(self) -> Iterator[Any]:
        return (self._result(shard) for shard in self._calls)

    def results(self) -> list[Any]:
        return list(self)


def _ping(transport: Transport, caller: Caller, shards: Iterable[int]) -> None:
    Round(transport, caller, "ping", dict.fromkeys(shards, ())).results()


def await_start(transport: Transport, caller: Caller) -> None:
    caller = caller._replace(timeout=max(caller.timeout, _START_SECONDS))
    _ping(transport, caller, range(len(transport.spec.table_names)))


def revive(transport: Transport, caller: Caller) -> None:
    """Wait until every shard answers, replacing those that do not.

    A new one may be sent to a host whose loss the cluster has yet to notice, and dies when it does.
    """
    for tries_left in reversed(range(_REPLACEMENTS)):
        for shard in range(len(transport.spec.table_names)):
            try:
                _ping(transport, caller, [shard])
            except ShardLostError:
                transport.replace(shard)
        with suppress(ShardLostError) if tries_left else nullcontext():
            return await_start(transport, caller)
