"""Dividing a batch among shards, and putting their rows back in its order."""

from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint64_t
from libc.string cimport memcpy

from sparsetable._store.cpu.intrinsics cimport multiply_high, prefetch, prefetch_to_write
from sparsetable._store.cpu.threads cimport release_gil, restore_gil, run, threads_for
from sparsetable._store.formulas cimport mix

import numpy as np


cdef enum:
    CHUNK = 2048  # rows in one task
    AHEAD = 8
    LINE = 64


def hashed_owners(const int64_t[::1] keys, uint64_t shards):
    """Each key's shard, evenly whatever pattern the keys have."""
    result = np.empty(keys.shape[0], np.uint16)
    cdef uint16_t[::1] owners = result
    cdef Py_ssize_t i
    for i in range(keys.shape[0]):
        owners[i] = multiply_high(mix(keys[i] + 0x2545F4914F6CDD1DULL), shards)
    return result


def positions_by_owner(const uint16_t[::1] owners, Py_ssize_t shards):
    """[np.flatnonzero(owners == shard) for shard in range(shards)]"""
    order, ends = np.empty(owners.shape[0], np.int64), np.zeros(shards + 1, np.int64)
    cdef int64_t[::1] positions = order, places = ends
    cdef Py_ssize_t i
    for i in range(owners.shape[0]):
        places[owners[i] + 1] += 1
    for i in range(shards):
        places[i + 1] += places[i]
    for i in range(owners.shape[0]):
        positions[places[owners[i]]] = i
        places[owners[i]] += 1
    return np.split(order, ends[:shards - 1])


cdef struct Spread:
    const uint8_t* rows
    const int64_t* sources
    const int64_t* positions
    uint8_t* out
    Py_ssize_t n, nbytes


cdef void spread_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Spread job = (<Spread*>context)[0]
    cdef Py_ssize_t i, line, ahead, nbytes = job.nbytes
    for i in range(task * CHUNK, min((task + 1) * CHUNK, job.n)):
        ahead = min(i + AHEAD, job.n - 1)
        for line in range(min((nbytes + LINE - 1) // LINE, 4)):
            prefetch(job.rows + job.sources[ahead] * nbytes + line * LINE)
            prefetch_to_write(job.out + job.positions[ahead] * nbytes + line * LINE)
        memcpy(job.out + job.positions[i] * nbytes, job.rows + job.sources[i] * nbytes, nbytes)


def spread(
    const uint8_t[:, ::1] rows,
    const int64_t[::1] sources,
    const int64_t[::1] positions,
    uint8_t[:, ::1] out,
):
    """out[positions] = rows[sources], where no position repeats."""
    if rows.shape[1] != out.shape[1]:
        raise ValueError(f"expected rows of {out.shape[1]} bytes, got {rows.shape[1]}")
    cdef Spread job = Spread(
        &rows[0, 0], &sources[0], &positions[0], &out[0, 0], positions.shape[0], out.shape[1]
    )
    cdef Py_ssize_t work = job.n * (LINE + job.nbytes)
    cdef PyThreadState* state = release_gil(work)
    run(spread_task, &job, (job.n + CHUNK - 1) // CHUNK, threads_for(work))
    restore_gil(state)
