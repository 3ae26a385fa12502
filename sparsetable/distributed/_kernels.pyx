"""Dividing a batch among shards, and putting their rows back in its order.

A batch is grouped once, for its lookup and its update, and sums land in the order that they are
sent in. `distinct` and `reduce_by_key` would group it twice and then sort, and their idle OpenMP
threads would spin on the cores that Ray and nearby shards need next.
"""

from cpython.pystate cimport PyThreadState
from cython cimport floating
from libc.math cimport fabs, fabsf
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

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


def first_positions(const int64_t[::1] keys):
    """[list(keys).index(key) for key in keys]"""
    cdef Py_ssize_t i, n = keys.shape[0]
    scratch, result = empty((2 << len(keys).bit_length(),), np.uint32), empty((n,), np.uint32)
    cdef uint32_t[::1] buckets = scratch, firsts = result
    cdef uint32_t first, at, mask = min(len(scratch), 2**32) - 1
    cdef PyThreadState* state = release_gil(64 * n)
    memset(&buckets[0], 0xFF, buckets.shape[0] * sizeof(uint32_t))
    for i in range(n):
        firsts[i] = mix(keys[i] + SEED) & mask
    # An empty bucket reads as this position. So new and repeated keys take one path.
    for i in range(n):
        if i + 2 * AHEAD < n:
            prefetch(&buckets[firsts[i + 2 * AHEAD]])
            prefetch(&keys[min(buckets[firsts[i + AHEAD]], <uint32_t>i)])
        at = firsts[i]
        first = min(buckets[at], <uint32_t>i)
        while keys[first] != keys[i]:
            at = (at + 1) & mask
            first = min(buckets[at], <uint32_t>i)
        firsts[i] = buckets[at] = first
    restore_gil(state)
    return result


def group(const uint32_t[::1] firsts, const uint16_t[::1] owners, Py_ssize_t shards):
    """Number the distinct keys by shard, then in order of appearance.

    Returns each position's number; each number's first position and its count; and where each
    shard's numbers start.
    """
    cdef Py_ssize_t i, found = 0, n = firsts.shape[0]
    cdef uint32_t[::1] distinct = empty((n + 1,), np.uint32)
    for i in range(n):
        distinct[found] = i
        found += firsts[i] == i
    starts = np.zeros(shards + 1, np.int64)
    cdef int64_t[::1] following = starts
    for i in range(found):
        following[owners[distinct[i]] + 1] += 1
    following = np.cumsum(starts, out=starts).copy()
    places, positions = empty((n,), np.uint32), empty((found,), np.int64)
    counts = np.zeros(found, np.int64)
    cdef uint32_t[::1] place = places
    cdef int64_t[::1] position = positions, count = counts
    cdef int64_t number
    for i in range(found):
        number = following[owners[distinct[i]]]
        following[owners[distinct[i]]] = number + 1
        place[distinct[i]], position[number] = number, distinct[i]
    for i in range(n):
        place[i] = place[firsts[i]]
    for i in range(n):
        count[place[i]] += 1
    return places, positions, counts, starts


def spread(
    list parts,
    const int64_t[::1] starts,
    const uint16_t[::1] owners,
    const uint32_t[::1] places,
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


cdef inline void fetch(const char* row, Py_ssize_t nbytes) noexcept nogil:
    """The start of a row. The processor sees the rest coming."""
    cdef Py_ssize_t line
    for line in range(min(pieces(nbytes, LINE), 4)):
        prefetch(row + line * LINE)


def sum_rows(
    floating[:, ::1] sums,
    floating[::1] largest,
    cnp.ndarray rows not None,
    const int64_t[::1] sources,
    const floating[::1] weights,
    const uint32_t[::1] firsts,
    const uint32_t[::1] places,
    const int64_t[::1] counts,
):
    """sums[:] = 0, then np.add.at(sums, places, weights[:, None] * rows[sources]).

    `largest` is raised to a bound on each column's magnitudes, or to NaN if one is not finite.
    """
    rows = as_matrix(rows)
    cdef Matrix terms = matrix_of(rows)
    cdef Py_ssize_t i, j, n = places.shape[0], width = sums.shape[1]
    cdef bint has_sources = sources is not None, has_weights = weights is not None
    cdef floating* total
    cdef const floating* row
    cdef floating weight
    cdef PyThreadState* state = release_gil(n * width * sizeof(floating))
    cdef FloatMode mode = use_ieee_mode()
    for i in range(n):
        fetch(<char*>&sums[places[min(i + AHEAD, n - 1)], 0], width * sizeof(floating))
        total, row = &sums[places[i], 0], <floating*>row_at(terms, sources[i] if has_sources else i)
        weight = weights[i] if has_weights else 1
        if firsts[i] == i:
            for j in range(width):
                total[j] = weight * row[j]
            measure(total, &largest[0], width)
        else:
            for j in range(width):
                total[j] += weight * row[j]
    for i in range(counts.shape[0]):
        if counts[i] > 1:
            measure(&sums[i, 0], &largest[0], width)
    restore_mode(mode)
    restore_gil(state)


cdef inline void measure(const floating* row, floating* largest, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t j
    cdef floating size, zero = 0
    for j in range(width):
        size = fabsf(row[j]) if floating is float else fabs(row[j])
        largest[j] = (size if size > largest[j] else largest[j]) + size * zero


def empty(tuple shape, dtype):
    """np.empty(shape, dtype), in memory that a loop gets back without faulting it in again."""
    return new_array(0, NULL, shape, np.dtype(dtype))
