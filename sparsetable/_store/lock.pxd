cimport cython
from libcpp.vector cimport vector


@cython.final
cdef class Lock:
    cdef Py_ssize_t readers, turns, exclusions
    cdef unsigned long owner
    cdef vector[unsigned long] holders  # the thread of each `reading` block that is open
    cdef list blocked, queue, draining
    cdef object __weakref__

    cdef int acquire_read(self) except -1
    cdef int release_read(self) except -1
    cdef int acquire_turn(self) except -1
    cdef int release_turn(self) except -1
    cdef int acquire_write(self) except -1
    cdef int release_write(self) except -1


cdef int acquire_all(list locks, bint to_write) except -1
cdef int release_all(list locks, bint to_write) except -1
