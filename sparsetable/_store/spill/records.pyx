"""Packing rows into records, and checking and unpacking them.

A record is a row's columns, one after another, and four bytes of checksum. The checksum also covers
the record's address, so that one which is read from the wrong place fails too.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from sparsetable._store.cpu.intrinsics cimport prefetch

include "../../_xxh3.pxi"

cnp.import_array()

CHECKSUM_BYTES = sizeof(uint32_t)


cdef struct Field:
    uint8_t* rows
    Py_ssize_t size


cdef struct Fields:
    Field each[4]  # the key, the values and two states
    int count


cdef Fields fields_of(list columns) except *:
    cdef Fields fields
    cdef cnp.ndarray column
    cdef int i
    if len(columns) > 4:
        raise ValueError("a record has at most four columns")
    fields.count = len(columns)
    for i, column in enumerate(columns):
        size = column.nbytes // max(len(column), 1)
        fields.each[i] = Field(<uint8_t*>cnp.PyArray_DATA(column), size)
    return fields


cdef inline uint32_t checksum(const uint8_t* data, Py_ssize_t size, uint64_t seed) noexcept nogil:
    while size > LONGEST_SHORT:
        seed = short_xxh3(data, LONGEST_SHORT, seed)
        data, size = data + LONGEST_SHORT, size - LONGEST_SHORT
    return <uint32_t>short_xxh3(data, size, seed)


def pack(list columns, uint64_t address, uint8_t[::1] out):
    """Fill `out` with the records of contiguous columns, which get addresses from `address` on."""
    cdef Fields fields = fields_of(columns)
    cdef Py_ssize_t i, n = len(columns[0])
    cdef uint8_t* at = &out[0]
    cdef uint8_t* record
    cdef uint32_t check
    cdef Field field
    with nogil:
        for i in range(n):
            record = at
            for field in fields.each[:fields.count]:
                memcpy(at, field.rows + i * field.size, field.size)
                at += field.size
            check = checksum(record, at - record, address + i)
            memcpy(at, &check, sizeof(check))
            at += sizeof(check)


def unpack(
    const uint8_t[::1] data, const int64_t[::1] starts, Py_ssize_t size,
    const int64_t[::1] addresses, const int64_t[::1] targets, list columns, uint8_t[::1] is_whole,
):
    """Copy the first fields of the records at `starts` to rows `targets` of contiguous columns."""
    cdef Fields fields = fields_of(columns)
    cdef Py_ssize_t i, n = len(starts), checked = size - sizeof(uint32_t)
    cdef const uint8_t* at
    cdef Field field
    with nogil:
        for i in range(n):
            at = &data[starts[min(i + 4, n - 1)]]
            prefetch(at)
            prefetch(at + size // 2)
            prefetch(at + size - 1)
            at = &data[starts[i]]
            is_whole[targets[i]] = checksum(at, checked, addresses[i]) == word32(at + checked)
            for field in fields.each[:fields.count]:
                memcpy(field.rows + targets[i] * field.size, at, field.size)
                at += field.size
