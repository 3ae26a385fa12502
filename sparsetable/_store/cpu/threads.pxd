from cpython.pystate cimport PyThreadState

# Does task number `task` of a job. `thread` is below the thread count, and picks scratch memory.
ctypedef void (*Task)(void* job, Py_ssize_t task, int thread) noexcept nogil

cdef int threads_for(Py_ssize_t work) noexcept nogil
cdef void run(Task task, void* job, Py_ssize_t tasks, int threads) noexcept nogil
cdef PyThreadState* release_gil(Py_ssize_t work) noexcept
cdef void restore_gil(PyThreadState* state) noexcept nogil
