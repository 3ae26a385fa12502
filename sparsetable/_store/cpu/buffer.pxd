cimport cython


cdef enum:
    HUGE_PAGE = 2 << 20


@cython.final
cdef class Buffer:
    cdef char* data
    cdef Py_ssize_t size, room, huge_from, views
    cdef bint mapped
    cdef object lender

    cdef Buffer resized(self, Py_ssize_t size)
    cdef bint make_room(self, Py_ssize_t room) noexcept
    cdef void trim(self, Py_ssize_t size) noexcept


cdef Buffer new_buffer(Py_ssize_t size, Py_ssize_t huge_from)
cdef Buffer borrow(array)
