"""Runs a job's tasks on OpenMP's threads. `work` is about the bytes that a job touches."""

from cpython.pystate cimport PyThreadState
from cython.parallel cimport prange, threadid
from libc.stdint cimport uint64_t

from sparsetable._store.cpu.intrinsics cimport (
    float_mode, ieee_mode, instruction_level, set_float_mode
)


cdef extern from "Python.h" nogil:
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)


cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define HAS_OPENMP 1
    #else
    #define omp_get_max_threads() 1
    #define HAS_OPENMP 0
    #endif
    """
    const bint HAS_OPENMP
    int omp_get_max_threads()


cdef enum:
    WORK_PER_THREAD = 96 << 10  # less than this does not repay waking a thread

cdef int chosen = 0, allowed = 1
cdef bint serial = not HAS_OPENMP


cdef int thread_count() noexcept nogil:
    if serial:
        return 1
    return chosen if chosen else min(omp_get_max_threads(), allowed)


def get_count():
    return thread_count()


def set_count(int count):
    global chosen
    chosen = count


def set_allowed(int cpus):
    global allowed
    allowed = cpus


def stay_serial():
    global serial
    serial = True


def best_instruction_set():
    return ("baseline", "avx2", "avx512")[instruction_level()]


cdef int threads_for(Py_ssize_t work) noexcept nogil:
    if work < 2 * WORK_PER_THREAD:
        return 1
    return min(thread_count(), work // WORK_PER_THREAD)


cdef void run(Task task, void* job, Py_ssize_t tasks, int threads) noexcept nogil:
    cdef Py_ssize_t i
    if threads == 1 or tasks <= 1:
        for i in range(tasks):
            run_one(task, job, i, 0)
    else:
        for i in prange(tasks, num_threads=threads, schedule="guided"):
            run_one(task, job, i, threadid())


cdef inline void run_one(Task task, void* job, Py_ssize_t i, int thread) noexcept nogil:
    # Every thread rounds alike, or the bits would depend on which one got the task.
    cdef uint64_t mode = float_mode()
    if mode != ieee_mode(mode):
        set_float_mode(ieee_mode(mode))
    task(job, i, thread)
    if mode != ieee_mode(mode):
        set_float_mode(mode)


cdef PyThreadState* release_gil(Py_ssize_t work) noexcept:
    # A small job keeps the GIL: winning it back can take far longer than the job.
    return PyEval_SaveThread() if work >= 2 * WORK_PER_THREAD else NULL


cdef void restore_gil(PyThreadState* state) noexcept nogil:
    if state:
        PyEval_RestoreThread(state)
