cdef int defer() except -1
cdef int resume() except -1
cdef void yield_in_waits(int change) noexcept
cdef int handle_in_wait() except -1
cpdef int handle_signals() except -1
