cimport cython


@cython.final
@cython.no_gc
cdef class Lease:
    cdef char* data
    cdef object memory
    cdef bint recurs


cdef Lease lease(Py_ssize_t size)
