"""Many reads of files at once.

A read is a row of five numbers: a descriptor, an offset, a size, its place in the buffer, and how
many of its bytes have come.
"""

import os

from libc.errno cimport EINTR, errno
from libc.stdint cimport int16_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset
from posix.unistd cimport pread


# Linux's first asynchronous interface. It is as fast here as io_uring, which containers forbid.
cdef extern from * nogil:
    """
    #if defined(__linux__) && !defined(ST_PORTABLE)
    #include <sys/syscall.h>
    #include <unistd.h>
    #define io_call(name, ...) syscall(SYS_io_##name, __VA_ARGS__)
    #else
    #define io_call(name, ...) -1
    #endif
    #define io_setup(depth, queue) io_call(setup, depth, queue)
    #define io_submit(queue, n, requests) io_call(submit, queue, n, requests)
    #define io_getevents(queue, least, most, out) io_call(getevents, queue, least, most, out, NULL)
    """
    long io_setup(unsigned depth, unsigned long* queue)
    long io_submit(unsigned long queue, long n, void* requests)
    long io_getevents(unsigned long queue, long least, long most, void* out)


cdef struct Request:  # the kernel's iocb. An operation of zero is a read
    uint64_t number, flags
    uint16_t operation
    int16_t priority
    uint32_t descriptor
    uint64_t buffer, size, offset
    uint64_t unused[2]


cdef struct Event:  # the kernel's io_event
    uint64_t number, request
    int64_t result, unused


cdef enum:
    DESCRIPTOR, OFFSET, SIZE, PLACE, DONE


cdef enum:
    DEPTH = 256  # reads in flight
    BATCH = 32


cdef list idle_queues = []  # kept, since ending one takes milliseconds
os.register_at_fork(after_in_child=idle_queues.clear)


def read_together(int64_t[:, ::1] reads, uint8_t[::1] buffer):
    """Try the reads through the kernel's queue, leaving any that fail. False if there is none."""
    cdef unsigned long queue = idle_queues.pop() if idle_queues else 0
    if not queue and io_setup(DEPTH, &queue) < 0:
        return False
    with nogil:
        run_queue(queue, reads, &buffer[0])
    idle_queues.append(queue)
    return True


cdef void run_queue(unsigned long queue, int64_t[:, ::1] reads, uint8_t* buffer) noexcept nogil:
    cdef Request requests[BATCH]
    cdef Request* pointers[BATCH]
    cdef Event events[DEPTH]
    cdef long i, count, sent = 0, flying = 0, n = reads.shape[0]
    memset(requests, 0, sizeof(requests))
    while sent < n or flying:
        count = min(n - sent, DEPTH - flying, <long>BATCH)
        for i in range(count):
            pointers[i], requests[i].number = &requests[i], sent + i
            requests[i].descriptor = reads[sent + i, <int>DESCRIPTOR]
            requests[i].offset = reads[sent + i, <int>OFFSET]
            requests[i].size = reads[sent + i, <int>SIZE]
            requests[i].buffer = <uint64_t>(buffer + reads[sent + i, <int>PLACE])
        if count:
            count = max(io_submit(queue, count, pointers), 0)
            sent, flying = sent + max(count, 1), flying + count
        if flying and (sent == n or flying > DEPTH - BATCH):
            count = io_getevents(queue, min(flying, <long>BATCH), DEPTH, events)
            for i in range(count):
                reads[events[i].number, <int>DONE] = max(events[i].result, 0)
                flying -= 1


def read_in_turn(int64_t[:, :] reads, uint8_t[::1] buffer):
    """Do the reads that are not done. Past its end a file reads as zeros. Returns an errno or 0."""
    cdef Py_ssize_t i, count, size
    cdef uint8_t* at
    cdef int error = 0
    with nogil:
        for i in range(reads.shape[0]):
            at, size = &buffer[reads[i, <int>PLACE]], reads[i, <int>SIZE]
            while reads[i, <int>DONE] < size and not error:
                count = pread(reads[i, <int>DESCRIPTOR], at, size, reads[i, <int>OFFSET])
                if count >= 0:
                    memset(at + count, 0, size - count)
                    reads[i, <int>DONE] = size
                elif errno != EINTR:
                    error = errno
    return error
