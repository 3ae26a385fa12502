"""Processes that make the same calls in the same order, and swap messages in each.

A swap starts with a round of a size that all ranks know, which says what call each is in. So ranks
that are out of step find that out, and never take one call's bytes for another's. That round has
room for what came at the same point the last time, and only larger messages take a second.
"""

import os
import pickle
import struct
import threading
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from sparsetable._store.base import Array
from sparsetable._store.cpu.runtime import kernels

_Result = TypeVar("_Result")
# Takes bytes to fill, bytes to send, and how many of each are from or for each rank.
AllToAll = Callable[[Array, Array, list[int], list[int]], None]
Messages = Sequence[Sequence[Array]]  # some arrays for each rank, or from each

_HEADER = struct.Struct("4q")  # the call, its subject, this message's size, the sender's largest
_LEAST_ROOM = 224  # bytes for a message in the first round
_MOST_ROOM = 4 << 20  # for those to all ranks together; beyond it, a round's delay matters little
_REMEMBERED = 4096  # kinds of swap
_FAILED = -1  # in place of a call
_IN_STEP = "Every rank must make the same calls in the same order, with no keys if it has none."


class Call(Enum):
    """What a rank can be in the middle of."""

    SHARD = "shard()"
    READ = "a forward pass or a lookup"
    ANSWER = "the second half of a call"
    WRITE = "a write to a table"
    GRADIENT = "a read of a table's gradient, as in clipping"
    STEP = "a step"
    UPDATE = "a table's update"
    CHECK = "the check of a step"
    SAVE = "a save"
    LOAD = "a load"


_CALLS = list(Call)


class Ranks:
    """One rank's end. A call's `subject` is a number that stands for its tables."""

    def __init__(self, rank: int, size: int, all_to_all: AllToAll) -> None:
        self.rank, self.size, self._all_to_all = rank, size, all_to_all
        # The room for the swap that follows each kind, by what all ranks have heard alike.
        self._rooms: dict[tuple[int, int], int] = {}
        self._previous = _FAILED, 0
        self._cut_short: str | None = None  # why the last exchange did not end, if it did not
        self._process, self._turn, self._last_thread = os.getpid(), threading.RLock(), 0

    def swap(self, call: Call, subject: int, compose: Callable[[], Messages]) -> Messages:
        """Send what `compose` gives. If that raises on any rank, this raises on all.

        Arrays from other ranks come with their rows flat.
        """
        if os.getpid() != self._process:  # which lacks the group's threads, and would hang
            raise RuntimeError(
                "this table is divided among the ranks, so a forked process such as a DataLoader "
                "worker cannot read or write it. Pass the keys on, and look them up in the rank."
            )
        with self._turn:
            last, self._last_thread = self._last_thread, threading.get_ident()
            is_crossed = call is Call.ANSWER and last != self._last_thread
            return self._swap(call, subject, _refuse_threads if is_crossed else compose)

    def _swap(self, call: Call, subject: int, compose: Callable[[], Messages]) -> Messages:
        try:
            messages = compose()
        except Exception as error:
            if self._cut_short is None:
                self._exchange(_FAILED, subject, [[_as_bytes(_portable(error))]] * self.size)
            raise
        number = _CALLS.index(call)
        headers, received = self._exchange(number, subject, messages)
        for rank, (theirs, *_) in enumerate(headers):
            if theirs == _FAILED:
                failure = pickle.loads(received[rank][0])
                failure.add_note(f"This was on rank {rank}.")
                raise failure
        for rank, (theirs, about, *_) in enumerate(headers):
            if (theirs, about) != (number, subject):
                what = "another of that kind" if theirs == number else _CALLS[theirs].value
                raise RuntimeError(
                    f"the ranks are out of step: rank {self.rank} is in {call.value}, and rank "
                    f"{rank} in {what}. {_IN_STEP}"
                )
        return received

    def _exchange(self, call: int, subject: int, messages: Messages) -> tuple[list[Any], Messages]:
        if self._cut_short is not None:
            raise RuntimeError(
                f"an exchange with the other ranks was cut short, so none can follow it. Start all "
                f"ranks again, from a checkpoint. {self._cut_short}"
            )
        ranks = range(self.size)
        sizes = [kernels.message_size(m) * (r != self.rank) for r, m in enumerate(messages)]
        room, largest = self._rooms.get(self._previous, _LEAST_ROOM), max(sizes)
        slots = [(_HEADER.size + room) * (rank != self.rank) for rank in ranks]
        first, pieces = _new_buffer(slots)
        for piece, message, size in zip(pieces, messages, sizes, strict=True):
            if size:
                _HEADER.pack_into(piece, 0, call, subject, size, largest)
                kernels.pack_arrays(message if size <= room else (), piece[_HEADER.size :])
        self._cut_short = "It was interrupted."
        came = self._round(first, slots, slots)
        own = call, subject, 0, largest
        headers = [_HEADER.unpack_from(data) if len(data) else own for data in came]
        bodies = [data[_HEADER.size :] for data in came]
        if (largest := max(header[3] for header in headers)) > room:
            going, coming = ([n * (n > room) for n in s] for s in (sizes, [h[2] for h in headers]))
            rest, pieces = _new_buffer(going)
            for piece, message in zip(pieces, messages, strict=True):
                if len(piece):
                    kernels.pack_arrays(message, piece)
            later = self._round(rest, going, coming)
            bodies = [late if len(late) else body for late, body in zip(later, bodies, strict=True)]
        self._expect(largest, room, headers[0][:2])
        self._cut_short = None
        return headers, [
            kernels.unpack_arrays(bodies[r]) if sizes[r] else messages[r] for r in ranks
        ]

    def _expect(self, largest: int, room: int, kind: tuple[int, int]) -> None:
        """Note how large a swap's messages were, where the same swap comes before it again."""
        if len(self._rooms) == _REMEMBERED:
            self._rooms.clear()
        if not 0.8 * room <= largest <= room:
            room = max((largest + largest // 8) // 8 * 8, _LEAST_ROOM)
        self._rooms[self._previous] = room if room * self.size <= _MOST_ROOM else _LEAST_ROOM
        self._previous = kind

    def _round(self, data: Array, going: list[int], coming: list[int]) -> list[Array]:
        """What came from each rank."""
        came, pieces = _new_buffer(coming)
        try:
            self._all_to_all(came, data, coming, going)
        except RuntimeError as error:
            error.add_note(cause := f"A rank may have died, or skipped a call. {_IN_STEP}")
            self._cut_short = f"{cause} ({error})"
            raise
        return pieces

    def swap_objects(
        self, call: Call, subject: int, compose: Callable[[], Sequence[Any]]
    ) -> list[Any]:
        """`swap` an object for each rank."""
        received = self.swap(call, subject, lambda: [[_as_bytes(each)] for each in compose()])
        return [pickle.loads(data) for (data,) in received]

    def gather(self, call: Call, subject: int, action: Callable[[], Any]) -> list[Any]:
        """What `action` returns on each rank."""
        return self.swap_objects(call, subject, lambda: [action()] * self.size)

    def agree(self, call: Call, subject: int, action: Callable[[], _Result]) -> _Result:
        """What `action` returns here, once it has returned on every rank."""
        results: list[_Result] = []

        def compose() -> Messages:
            results.append(action())
            return [()] * self.size

        self.swap(call, subject, compose)
        return results[0]


def _refuse_threads() -> Messages:
    """Each could get the rows that the other asked for."""
    raise RuntimeError(
        "two threads are using tables that are divided among the ranks. Make those calls from one "
        "thread, so that they are in the same order on every rank."
    )


def _as_bytes(value: Any) -> Array:
    return np.frombuffer(pickle.dumps(value, 5), np.uint8)


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return RuntimeError(repr(error))


def _new_buffer(sizes: list[int]) -> tuple[Array, list[Array]]:
    """Some bytes, and their pieces of these sizes."""
    data = kernels.empty((sum(sizes),), np.uint8)
    return data, [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
