"""Runs a job's tasks on OpenMP's threads. `work` is about the bytes that a job touches.

A job ends only when every thread of its team has had a turn on a core, which on a busy machine can
take far longer than the job. So the time that the team saves and wastes is counted, and while it
wastes more, it is made smaller.
"""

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

cdef double MOST_CREDIT = 0.02  # seconds; a quiet machine's rare stalls cost less
cdef double FIRST_CREDIT = 0.003  # for a new team, whose threads must first wake
cdef double PAUSE = 20  # times a loss: how long a team stays smaller
cdef double LONGEST_PAUSE = 2  # seconds, for the process may have been stopped

MAX_THREADS, OPENMP = THREAD_LIMIT, HAS_OPENMP

cdef int chosen = 0, allowed = 1
cdef bint serial = not HAS_OPENMP
cdef double shared_seconds = 0
# Callers race for these without a lock. They decide only how many threads are used.
cdef int team_limit = THREAD_LIMIT
cdef double credit = MOST_CREDIT, limited_until = 0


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
    global team_limit
    if work < 2 * WORK_PER_THREAD:
        return 1
    if team_limit < THREAD_LIMIT and omp_get_wtime() > limited_until:
        team_limit = THREAD_LIMIT
    return min(thread_count(), team_limit, work // WORK_PER_THREAD)


cdef void judge_team(int threads, double saved, double now) noexcept nogil:
    global credit, team_limit, limited_until
    cdef double pause
    credit = min(credit + saved, MOST_CREDIT)
    if credit < 0:
        pause = min(PAUSE * (FIRST_CREDIT - credit), LONGEST_PAUSE)
        limited_until = max(limited_until, now) + pause
        credit, team_limit = FIRST_CREDIT, threads // 2


cdef struct Queue:
    int64_t next, stop
    int64_t done  # by its thread, from any queue
    double seconds  # that those took
    char padding[96]  # keeps each on cache lines of its own


cdef void run(Task task, void* job, Py_ssize_t tasks, int threads) noexcept nogil:
    """Each thread starts on a segment of the tasks, the same in every pass, then helps the others.

    So what one pass leaves in a core's cache is mostly there for the next.
    """
    global shared_seconds
    cdef Queue* queues = <Queue*>__builtin_alloca(threads * sizeof(Queue))  # the stack may be small
    cdef double start, stop
    cdef int thread
    threads = min(threads, team_limit) if tasks > 1 else 1
    for thread in range(threads):
        queues[thread].next = tasks * thread // threads
        queues[thread].stop = tasks * (thread + 1) // threads
    if threads == 1:
        serve(task, job, queues, 1, 0)
        return
    start = omp_get_wtime()
    for thread in prange(threads, num_threads=threads, schedule="static"):
        serve_timed(task, job, queues, threads, thread)
    stop = omp_get_wtime()
    shared_seconds += stop - start
    judge_team(threads, serial_seconds(queues, threads, tasks) - (stop - start), stop)


cdef double serial_seconds(const Queue* queues, int threads, Py_ssize_t tasks) noexcept nogil:
    """How long the caller would have taken alone.

    A thread that loses its core makes one of the two estimates too long, so this is the lesser.
    """
    cdef double total = 0
    cdef int thread
    for thread in range(threads):
        total += queues[thread].seconds
    return min(total, queues[0].seconds * tasks / queues[0].done) if queues[0].done else total


cdef void serve_timed(Task task, void* job, Queue* queues, int threads, int thread) noexcept nogil:
    cdef double start = omp_get_wtime()
    queues[thread].done = serve(task, job, queues, threads, thread)
    queues[thread].seconds = omp_get_wtime() - start


cdef int64_t serve(Task task, void* job, Queue* queues, int threads, int thread) noexcept nogil:
    # Every thread rounds alike, or the bits would depend on which one got a task.
    cdef FloatMode mode = use_ieee_mode()
    cdef Queue* queue
    cdef int64_t i, turn, done = 0
    for turn in range(min(threads, 8)):
        queue = &queues[(thread + turn) % threads]
        while queue.next < queue.stop:
            i = take_next(&queue.next)
            if i < queue.stop:
                task(job, i, thread)
                done += 1
    restore_mode(mode)
    return done


cdef PyThreadState* release_gil(Py_ssize_t work) noexcept:
    # A small job keeps the GIL: winning it back can take far longer than the job.
    return PyEval_SaveThread() if work >= 2 * WORK_PER_THREAD else NULL


cdef void restore_gil(PyThreadState* state) noexcept nogil:
    if state:
        PyEval_RestoreThread(state)
