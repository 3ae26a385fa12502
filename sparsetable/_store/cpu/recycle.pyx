"""Reuses the large blocks that a loop asks for again and again: results and working memory.

malloc hands such blocks back to the kernel, and faulting them in anew can triple a step's time.
"""

cimport cython
cimport numpy as cnp

cnp.import_array()


cdef enum:
    SMALLEST = 64 << 10
    LARGEST = 72 << 20
    TOTAL = 160 << 20
    MEMORY = 64  # blocks that are remembered


cdef Py_ssize_t recent[MEMORY]  # their sizes
cdef Py_ssize_t taken = 0
cdef list spare = []  # (the number taken when it came back, an array), oldest first


@cython.final
@cython.no_gc
cdef class Block:
    """Bytes at `data`, which starts a cache line. They are free again when this object goes."""

    def __dealloc__(self):
        if self.recurs:
            spare.append((taken, self.memory))
            drop_surplus()


cdef int drop_surplus() except -1:
    cdef Py_ssize_t total = 0
    for _, memory in spare:
        total += len(memory)
    while spare and (total > TOTAL or spare[0][0] + MEMORY < taken):
        total -= len(spare.pop(0)[1])


cdef Py_ssize_t size_class(Py_ssize_t size) noexcept:
    """Rounded up by at most an eighth, so that batches of nearly one size share blocks."""
    cdef Py_ssize_t step = 1
    while 16 * step < size:
        step *= 2
    return (size + step - 1) // step * step


cdef Block take_block(Py_ssize_t size):
    global taken
    cdef Block result = Block.__new__(Block)
    cdef Py_ssize_t i, seen = 0
    size += 64
    if SMALLEST <= size <= LARGEST:
        size = size_class(size)
        for i in range(MEMORY):
            seen += recent[i] == size
        recent[taken % MEMORY] = size
        taken += 1
        for i in reversed(range(len(spare))):
            if len(spare[i][1]) == size:
                result.memory = spare.pop(i)[1]
                break
        drop_surplus()
    if result.memory is None:
        result.memory = cnp.PyArray_SimpleNew(1, <cnp.npy_intp*>&size, cnp.NPY_UINT8)
    result.recurs = seen >= 2  # a call made once leaves nothing behind
    result.data = <char*>(<size_t>cnp.PyArray_DATA(result.memory) + 63 & ~<size_t>63)
    return result


def release():
    """Free the blocks that are waiting to be used again."""
    spare.clear()
