cimport cython


@cython.final
@cython.no_gc
cdef class Block:
    cdef char* data
    cdef object memory
    cdef bint recurs


cdef Block take_block(Py_ssize_t size)
