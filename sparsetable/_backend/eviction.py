"""Choosing rows by their usage, and ageing it. The caller holds the store's write lock."""

import math
from collections.abc import Callable

import numpy as np

from sparsetable._store.base import (
    COUNT_BITS,
    SCRAMBLE,
    Array,
    Store,
    counts_of,
    steps_of,
    ticks_of,
    usage_at,
)

_SAMPLE_ROWS = 4096
# A row's rank is its usage rotated right: (recency, count) for LRU, (count, recency) for LFU.
_ROTATIONS = {"lru": 0, "lfu": COUNT_BITS}


def older_than(store: Store, step: int) -> Array:
    """The keys last written before `step`."""
    return store.column("keys")[store.column("usage") < usage_at(max(step, 0))]


def lowest(store: Store, count: int, order: str, spared: Array | None = None) -> Array:
    """The slots of the `count` lowest-ranked rows that are not `spared`, or of all if fewer are.

    Ties go by key, never by slot, so a store that was restored in another order chooses the same.
    """
    device, xp, eligible = store.device, store.device.xp, None
    if not len(store):
        return xp.empty(0, "int64")
    if spared is not None:
        eligible = xp.ones(len(store) + 1, bool)
        eligible[store.find(spared)] = False  # -1 lands in the extra entry
        eligible = eligible[:-1]
    slots, ranks = _candidates(store, count, _ROTATIONS[order], eligible)
    if len(slots) <= count:
        return slots
    edge = xp.partition(ranks, count - 1)[count - 1]
    chosen, is_tied = ranks < edge, ranks == edge
    below, ties = map(int, device.fetch(xp.count_nonzero(chosen), xp.count_nonzero(is_tied)))
    tied, room = device.positions(is_tied, ties), count - below
    tie_breaks = store.take("keys", slots[tied]) * SCRAMBLE
    chosen[tied] = tie_breaks <= xp.partition(tie_breaks, room - 1)[room - 1]
    return slots[device.positions(chosen, count)]


def _candidates(store: Store, count: int, bits: int, eligible: Array | None) -> tuple[Array, Array]:
    """All eligible rows up to a rank that a sample suggests: `count` or more, if there are."""
    spaced = slice(None, None, len(store) // _SAMPLE_ROWS | 1)
    columns = store.column("usage"), store.column("keys"), eligible
    sample, keys, *kept = store.device.fetch(*(c[spaced] for c in columns if c is not None))
    expected = count * len(sample) / len(store)
    if kept:
        sample, keys = sample[kept[0]], keys[kept[0]]
    sample = sample >> bits | sample << (-bits % 64)
    at = int(expected + 3 * math.sqrt(expected)) + 1
    while True:
        rank, tie_break = 2**64 - 1, 2**63 - 1
        if at < len(sample):
            rank = int(np.partition(sample, at)[at])
            below = int(np.count_nonzero(sample < rank))
            tie_break = int(np.sort(keys[sample == rank] * SCRAMBLE)[at - below])
        slots, ranks = store.eligible_up_to(bits, rank, tie_break, eligible)
        if len(slots) >= count or at >= len(sample):
            return slots, ranks
        at *= 4


def halve_counts(store: Store) -> None:
    """Halve every count, rounding up."""
    _lower_usage(store, lambda usage: counts_of(usage) >> 1)


def halve_ticks(store: Store) -> None:
    """Halve the ticks of this step, rounding up."""

    def loss(usage: Array) -> Array:
        return (ticks_of(usage) >> 1 << COUNT_BITS) * (steps_of(usage) == store.step)

    _lower_usage(store, loss)


def _lower_usage(store: Store, loss_of: Callable[[Array], Array]) -> None:
    usage, changed = store.column("usage"), store.changed()
    for at in range(0, len(usage), store.SCAN_ROWS):
        rows = slice(at, at + store.SCAN_ROWS)
        loss = loss_of(usage[rows])
        if changed is not None:
            changed[rows] |= (loss > 0).view("uint8") * 0xFF
        usage[rows] -= loss
