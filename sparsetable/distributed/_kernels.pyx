"""Dividing a batch among shards, and putting their rows back in its order.

Each is one pass on one thread. They wait for memory, and OpenMP's idle threads would then spin on
the cores that Ray and nearby shards need next.
"""

from cpython.pystate cimport PyThreadState
from cython cimport floating
from libc.math cimport fabs, fabsf
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from sparsetable._store.cpu.intrinsics cimport (
    FloatMode, multiply_high, prefetch, restore_mode, use_ieee_mode,
)
from sparsetable._store.cpu.threads cimport release_gil, restore_gil
from sparsetable._store.formulas cimport mix

import secrets

include "../_store/cpu/arrays.pxi"


cdef enum:
    AHEAD = 16


cdef uint64_t SEED = secrets.randbits(64)  # so that no choice of keys makes a batch slow


def hashed_owners(const int64_t[::1] keys, uint64_t shards):
    """Each key's shard, evenly whatever pattern the keys have."""
    result = np.empty(keys.shape[0], np.uint16)
    cdef uint16_t[::1] owners = result
    cdef Py_ssize_t i
    for i in range(keys.shape[0]):
        owners[i] = multiply_high(mix(keys[i] + 0x2545F4914F6CDD1DULL), shards)
    return result


def first_positions(const int64_t[::1] keys, int32_t[::1] buckets, int32_t[::1] firsts):
    """firsts[i] = list(keys).index(keys[i]). `buckets` is scratch: 2**k of them, over n."""
    cdef Py_ssize_t i, n = keys.shape[0]
    cdef uint64_t at, mask = buckets.shape[0] - 1
    buckets[:] = -1
    cdef PyThreadState* state = release_gil(64 * n)
    for i in range(n):
        prefetch(&buckets[mix(keys[min(i + AHEAD, n - 1)] + SEED) & mask])
        at = mix(keys[i] + SEED) & mask
        while buckets[at] >= 0 and keys[buckets[at]] != keys[i]:
            at = (at + 1) & mask
        firsts[i] = buckets[at] = i if buckets[at] < 0 else buckets[at]
    restore_gil(state)


def group(const int32_t[::1] firsts, const uint16_t[::1] owners, Py_ssize_t shards):
    """Number the distinct keys by shard, then in order of appearance.

    Returns each position's number; each number's first position; and where each shard's start.
    """
    cdef Py_ssize_t i, n = firsts.shape[0]
    starts = np.zeros(shards + 1, np.int64)
    cdef int64_t[::1] following = starts
    for i in range(n):
        following[owners[i] + 1] += firsts[i] == i
    following = np.cumsum(starts, out=starts).copy()
    places, positions = np.empty(n, np.int64), np.empty(starts[shards], np.int64)
    cdef int64_t[::1] place = places, position = positions
    cdef int64_t number
    for i in range(n):
        place[i] = following[owners[i]]
        following[owners[i]] += firsts[i] == i
        number = place[i] = place[firsts[i]]
        position[number] = firsts[i]
    return places, positions, starts


def spread(
    list parts,
    const int64_t[::1] starts,
    const uint16_t[::1] owners,
    const int64_t[::1] places,
    uint8_t[:, ::1] out,
):
    """out[:] = np.concatenate(parts)[places], where position i's row is in parts[owners[i]]."""
    cdef Py_ssize_t i, n = places.shape[0], nbytes = out.shape[1]
    cdef uintptr_t[::1] bases = np.zeros(len(parts), np.uintp)
    cdef const uint8_t[:, ::1] part
    for i in range(len(parts)):
        if starts[i] < starts[i + 1]:
            part = parts[i]
            if part.shape[0] != starts[i + 1] - starts[i] or part.shape[1] != nbytes:
                raise ValueError(f"shard {i} sent rows of the wrong shape")
            bases[i] = <uintptr_t>&part[0, 0] - starts[i] * nbytes
    cdef PyThreadState* state = release_gil(n * nbytes)
    for i in range(n):
        memcpy(&out[i, 0], <void*>(bases[owners[i]] + places[i] * nbytes), nbytes)
    restore_gil(state)


def sum_rows(
    const floating[:, ::1] rows,
    const int64_t[::1] sources,
    const floating[::1] weights,
    const int32_t[::1] firsts,
    const int64_t[::1] places,
    floating[:, ::1] sums,
    floating[::1] largest,
):
    """sums[:] = 0, then np.add.at(sums, places, weights[:, None] * rows[sources]).

    `largest` is raised to each column's greatest magnitude on the way, or to NaN if not finite.
    """
    cdef Py_ssize_t i, n = places.shape[0], width = rows.shape[1]
    cdef bint has_sources = sources is not None, has_weights = weights is not None
    cdef PyThreadState* state = release_gil(n * width * sizeof(floating))
    cdef FloatMode mode = use_ieee_mode()
    for i in range(n):
        add_term(
            &sums[places[i], 0],
            &rows[sources[i] if has_sources else i, 0],
            weights[i] if has_weights else 1,
            firsts[i] == i,
            &largest[0],
            width,
        )
    restore_mode(mode)
    restore_gil(state)


cdef inline void add_term(
    floating* total, const floating* row, floating weight, bint is_first, floating* largest,
    Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t j
    cdef floating size, zero = 0
    if is_first:
        for j in range(width):
            total[j] = weight * row[j]
    else:
        for j in range(width):
            total[j] += weight * row[j]
    for j in range(width):
        size = fabsf(total[j]) if floating is float else fabs(total[j])
        largest[j] = (size if size > largest[j] else largest[j]) + size * zero


def empty(tuple shape, dtype):
    """np.empty(shape, dtype), in memory that a loop gets back without faulting it in again."""
    return new_array(0, NULL, shape, np.dtype(dtype))
