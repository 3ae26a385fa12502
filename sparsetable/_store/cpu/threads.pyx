"""Runs a job's tasks on OpenMP's threads. `work` is about the bytes that a job touches."""

from cpython.pystate cimport PyThreadState
from cython.parallel cimport prange
from libc.stdint cimport int64_t

from sparsetable._store.cpu.intrinsics cimport (
    FloatMode, instruction_level, restore_mode, take_next, use_ieee_mode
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
    #define omp_get_num_procs() 1
    #define omp_get_wtime() 0.0
    #define HAS_OPENMP 0
    #endif
    """
    const bint HAS_OPENMP
    int omp_get_max_threads()
    int omp_get_num_procs()
    double omp_get_wtime()
    void* __builtin_alloca(size_t size)


cdef enum:
    WORK_PER_THREAD = 96 << 10  # less than this does not repay waking a thread
    THREAD_LIMIT = 256

MAX_THREADS, OPENMP = THREAD_LIMIT, HAS_OPENMP

cdef int chosen = 0, allowed = 1
cdef bint serial = not HAS_OPENMP
cdef double shared_seconds = 0


cdef int thread_count() noexcept nogil:
    if serial:
        return 1
    return chosen if chosen else min(omp_get_max_threads(), allowed, <int>THREAD_LIMIT)


def get_count():
    return thread_count()


def set_count(int count):
    global chosen
    chosen = count


def processors():
    """The CPUs that the process may run on.

    OMP_PROC_BIND pins the main thread to one of them, so that thread's affinity does not tell.
    """
    return omp_get_num_procs()


def set_allowed(int cpus):
    global allowed
    allowed = cpus


def stay_serial():
    global serial
    serial = True


def parallel_seconds():
    """The time spent so far in work that threads share. Benchmarks find the serial rest from it."""
    return shared_seconds


def best_instruction_set():
    return instruction_level()


cdef int threads_for(Py_ssize_t work) noexcept nogil:
    if work < 2 * WORK_PER_THREAD:
        return 1
    return min(thread_count(), work // WORK_PER_THREAD)


cdef struct Queue:
    int64_t next, stop
    char padding[112]  # keeps each on cache lines of its own


cdef void run(Task task, void* job, Py_ssize_t tasks, int threads) noexcept nogil:
    """Each thread starts on a segment of the tasks, the same in every pass, then helps the others.

    So what one pass leaves in a core's cache is mostly there for the next.
    """
    global shared_seconds
    cdef Queue* queues = <Queue*>__builtin_alloca(threads * sizeof(Queue))  # the stack may be small
    cdef double start
    cdef int thread
    if tasks <= 1:
        threads = 1
    for thread in range(threads):
        queues[thread].next = tasks * thread // threads
        queues[thread].stop = tasks * (thread + 1) // threads
    if threads == 1:
        serve(task, job, queues, 1, 0)
    else:
        start = omp_get_wtime()
        for thread in prange(threads, num_threads=threads, schedule="static"):
            serve(task, job, queues, threads, thread)
        shared_seconds += omp_get_wtime() - start


cdef void serve(Task task, void* job, Queue* queues, int threads, int thread) noexcept nogil:
    # Every thread rounds alike, or the bits would depend on which one got a task.
    cdef FloatMode mode = use_ieee_mode()
    cdef Queue* queue
    cdef int64_t i, turn
    for turn in range(min(threads, 8)):
        queue = &queues[(thread + turn) % threads]
        while queue.next < queue.stop:
            i = take_next(&queue.next)
            if i < queue.stop:
                task(job, i, thread)
    restore_mode(mode)


cdef PyThreadState* release_gil(Py_ssize_t work) noexcept:
    # A small job keeps the GIL: winning it back can take far longer than the job.
    return PyEval_SaveThread() if work >= 2 * WORK_PER_THREAD else NULL


cdef void restore_gil(PyThreadState* state) noexcept nogil:
    if state:
        PyEval_RestoreThread(state)
