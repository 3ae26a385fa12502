"""The rows that are not in the cache: a log of their records, and where in it each one is."""

import errno
from collections.abc import Callable, Iterator

import numpy as np

from sparsetable._store import CPU
from sparsetable._store.base import Array, Chunk, Store
from sparsetable._store.spill.log import Log, Reading

MAX_ROWS = 2_000_000_000  # so that the log, with its stale records, has fewer than 2**32
CHUNK_BYTES = 8 << 20
SLACK_BYTES = 64 << 20  # of stale records, which any log may have
LEAST_PASS_BYTES = 1 << 20
# Compaction starts when the log has this many records for each row. It then passes `_PACE` records
# for each one that goes stale, so a run of live ones lets the log grow by at most a fifth more.
_START, _PACE = 1.6, 5
_WINDOWS = 32


class Backing:
    """The directory's "values" have the low 32 bits of each row's address.

    That of a row which was changed in the cache is stale, or arbitrary, until the row is written.
    Keys and slots are on the directory's device.
    """

    def __init__(self, directory: Store, log: Log) -> None:
        self._directory, self.log, self._debt = directory, log, 0

    @property
    def chunk_rows(self) -> int:
        return 1 + CHUNK_BYTES // (64 + self.log.format.size)

    def _distances(self, slots: Array) -> Array:
        """How far each row's record is past the tail."""
        return self._directory.take("values", slots) - np.uint32(self.log.tail % 2**32)

    def _addresses(self, slots: Array) -> Array:
        return CPU.asarray(self._distances(slots)).astype(np.int64) + self.log.tail

    def fetch(self, keys: Array, slots: Array, is_shared: bool = False) -> Callable[[], Chunk]:
        """What reads these rows as they are now, onto the host. It needs no lock."""
        reading, keys = Reading(self.log, self._addresses(slots), is_shared), CPU.asarray(keys)

        def rows() -> Chunk:
            chunk, is_whole = reading.result()
            if (is_lost := ~is_whole | (chunk["keys"] != keys)).any():
                raise _damage_error(keys[is_lost])
            return chunk

        return rows

    def write(self, chunk: Chunk, slots: Array) -> None:
        """Append rows from any device."""
        columns = self.log.format.columns
        start = self.log.append({n: np.ascontiguousarray(CPU.asarray(chunk[n])) for n in columns})
        addresses = np.arange(start, self.log.head).astype(np.uint32)
        self._directory.scatter("values", slots, self._directory.device.asarray(addresses))

    def compact(self, stale: int) -> None:
        """Do the share of compaction that is due when `stale` more records are about to be."""
        log, size = self.log, self.log.format.size
        self._debt = min(self._debt + _PACE * stale, log.head - log.tail)
        while log.head - log.tail > _START * len(self._directory) + SLACK_BYTES // size:
            if self._debt * size < LEAST_PASS_BYTES:
                return
            self._debt -= self._pass(self._debt)
        self._debt = 0

    def compact_all(self) -> None:
        end = self.log.sealed = self.log.head
        while self.log.tail < end:
            self._pass(end - self.log.tail)

    def _pass(self, count: int) -> int:
        """Move the live ones of the oldest records to the head. Returns how many it passed."""
        log, device = self.log, self._directory.device
        addresses = np.arange(log.tail, min(log.tail + min(count, self.chunk_rows), log.head))
        chunk, is_whole = Reading(log, addresses).result()
        slots = self._directory.find(device.asarray(chunk["keys"]))
        live = np.flatnonzero(is_whole & CPU.asarray(slots >= 0))
        live = live[self._addresses(slots[device.asarray(live)]) == addresses[live]]
        if len(live):
            moved = {name: rows.take(live, 0) for name, rows in chunk.items()}
            self.write(moved, slots[device.asarray(live)])
        log.drop_before(log.tail + len(addresses))
        return len(addresses)

    def slots_in_order(self) -> Iterator[Array]:
        """Every slot, in order of address, so that the log is read from end to end."""
        xp, rows, block = self._directory.device.xp, len(self._directory), 1 << 20
        length = self.log.head - self.log.tail
        width = max(block, length // _WINDOWS + 1)
        for low in range(0, max(length, 1) if rows else 0, width):
            parts, span = [], width if low + width < length else 2**32 - low
            start = np.uint32((self.log.tail + low) % 2**32)
            for at in range(0, rows, block):
                places = self._directory.span("values", at, min(at + block, rows))
                parts.append(at + xp.flatnonzero(places - start <= span - 1))
            slots = xp.concatenate(parts)
            # One sort of 64-bit numbers is several times as fast as an argsort.
            order = self._distances(slots).astype(np.uint64) << 32 | slots.astype(np.uint64)
            yield (xp.sort(order) & 2**32 - 1).astype(np.int64)


def _damage_error(keys: Array) -> OSError:
    more = f" and {len(keys) - 5:,} more" if len(keys) > 5 else ""
    return OSError(
        errno.EIO,
        f"the spill files are damaged or cut short, and the rows of these keys are lost: "
        f"{', '.join(map(str, keys[:5]))}{more}. Load a checkpoint, or erase the keys.",
    )
