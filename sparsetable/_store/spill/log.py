"""An append-only log of records, in segments. An address is a record's number, never reused."""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from sparsetable._store.base import Array, Chunk, Column, row_bytes
from sparsetable._store.cpu.runtime import kernels
from sparsetable._store.spill import records
from sparsetable._store.spill.media import Blob, Medium

SEGMENT_BYTES = 32 << 20  # the least
_SEGMENTS = 16  # a new one is this part of the log, so that few files are open


class Format:
    """The columns of a record: its key, its values, and the states of one optimizer."""

    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = {name: column for name, column in columns.items() if name != "usage"}
        self.size = sum(map(row_bytes, self.columns.values())) + records.CHECKSUM_BYTES


class Segment(NamedTuple):
    blob: Blob
    start: int  # the address of its first record
    format: Format


class Log:
    """It has the records from `tail` up to `head`. The caller keeps others out of a change."""

    def __init__(self, medium: Medium, columns: dict[str, Column]) -> None:
        self.medium, self.format = medium, Format(columns)
        self.segments: tuple[Segment, ...] = ()
        self.tail = self.head = 0
        self.sealed = 0  # a segment that starts before this address takes no more records
        self.readings = weakref.WeakValueDictionary[int, Reading]()

    @property
    def nbytes(self) -> int:
        return sum(segment.blob.size for segment in self.segments)

    def append(self, chunk: Chunk) -> int:
        """Write contiguous columns on the host. Returns the first address."""
        start, count = self.head, len(chunk["keys"])
        nbytes, last = count * self.format.size, self.segments[-1] if self.segments else None
        is_open = last is not None and last.start >= self.sealed and last.format is self.format
        if last is None or not is_open or not last.blob.takes(nbytes):
            room = max(nbytes, SEGMENT_BYTES, self.nbytes // _SEGMENTS)
            last = Segment(self.medium.new_blob(room), start, self.format)
            self.segments = (*(each for each in self.segments if each.blob.size), last)
        columns = [chunk[name] for name in self.format.columns]
        last.blob.append(nbytes, partial(records.pack, columns, start))
        self.head += count
        return start

    def drop_before(self, address: int) -> None:
        self.segments = tuple(
            segment
            for segment in self.segments
            if segment.start + segment.blob.size // segment.format.size > address
        )
        self.tail = address


class Reading:
    """Records as they are when it is made. The first thread to want them reads them, unlocked."""

    def __init__(self, log: Log, addresses: Array, is_shared: bool = False) -> None:
        """Later readings borrow from one that `is_shared`, whose columns must stay as they are."""
        self.addresses, self.format, self._medium = addresses, log.format, log.medium
        self._segments, self._head, self.process = log.segments, log.head, os.getpid()
        others = (ref() for ref in log.readings.valuerefs())  # a copy, since readers add to them
        self._earlier = [each for each in others if each and self._may_borrow(each)]
        self._result: tuple[Chunk, Array] | None = None
        # By process, since a fork leaves one held. A signal handler may want the same records.
        self._turns: dict[int, threading.RLock] = {}
        self._is_shared = is_shared
        if is_shared:
            log.readings[id(self)] = self

    def _may_borrow(self, other: Reading) -> bool:
        return (other.format, other.process) == (self.format, self.process)

    def result(self) -> tuple[Chunk, Array]:
        """The columns, and whether each record was whole."""
        with self._turns.setdefault(os.getpid(), threading.RLock()):
            if self._result is None:
                self._result, self._earlier, self._segments = self._read(), [], ()
            return self._result

    def _read(self) -> tuple[Chunk, Array]:
        addresses, columns = self.addresses, self.format.columns.items()
        chunk = {n: kernels.empty((len(addresses), *c.shape), c.dtype) for n, c in columns}
        is_whole, is_left = np.zeros(len(addresses), bool), addresses < self._head
        for other in self._earlier:
            with suppress(OSError):  # it may have failed on a record that is not wanted here
                theirs = other.addresses
                if self._is_shared and np.array_equal(theirs, addresses):
                    return other.result()
                _, own, at = np.intersect1d(addresses, theirs, return_indices=True)
                if len(own):
                    lent, was_whole = other.result()
                    for name, rows in chunk.items():
                        rows[own] = lent[name][at]
                    is_whole[own], is_left[own] = was_whole[at], False
        targets = np.flatnonzero(is_left)
        self._read_into(chunk, is_whole, targets[np.argsort(addresses[targets])])
        return chunk, is_whole

    def _read_into(self, chunk: Chunk, is_whole: Array, targets: Array) -> None:
        """`targets` are in order of address."""
        segments, addresses = self._segments, self.addresses[targets]
        blobs, starts = [s.blob for s in segments], np.array([s.start for s in segments], np.int64)
        formats = {segment.format: segment.start for segment in reversed(segments)}
        for format, start in formats.items():  # the newest first
            cut = np.searchsorted(addresses, start)
            own, at = addresses[cut:], targets[cut:]
            addresses, targets = addresses[:cut], targets[:cut]
            if not len(own):
                continue
            names = list(chunk) if format is self.format else ["keys", "values"]
            for name in chunk.keys() - names:  # the optimizer has been replaced since
                chunk[name][at] = self.format.columns[name].first
            numbers, fields = np.searchsorted(starts, own, "right") - 1, [chunk[n] for n in names]
            offsets = (own - starts[numbers]) * format.size
            for part, data, found in self._medium.read(blobs, numbers, offsets, format.size):
                whole = is_whole.view(np.uint8)
                records.unpack(data, found, format.size, own[part], at[part], fields, whole)
