cdef void defer() noexcept
cdef int resume() except -1
