"""Keeps signal handlers, such as the one that raises KeyboardInterrupt, out of a change's midst.

Python notes a signal at once, but runs its handler only on the thread whose id it keeps as the main
one. While that id is zero, handlers wait. The id is private to CPython, yet no public way will do:
a blocked signal goes to another thread and is handled all the same, and `signal.signal` takes
longer than a small write, and drops the handlers that other libraries installed in C.
"""

import os

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident as this_thread


cdef extern from *:
    """
    #define Py_BUILD_CORE 1
    #undef HAVE_STD_ATOMIC  /* C++17 has no <stdatomic.h> */
    #undef _PyGC_FINALIZED  /* the next header defines it again */
    #include "internal/pycore_runtime.h"
    """
    unsigned long main_thread "_PyRuntime.main_thread"
    int Py_AddPendingCall(int (*call)(void*) except -1, void* argument)


cdef unsigned long deferrer = 0  # the main thread, while its handlers wait
cdef Py_ssize_t depth = 0


cdef void defer() noexcept:
    global main_thread, deferrer, depth
    cdef unsigned long me = this_thread()
    if main_thread == me:
        main_thread, deferrer = 0, me
    depth += deferrer == me


cdef int run_handlers(void* unused) except -1:
    try:
        return PyErr_CheckSignals()
    except BaseException:
        Py_AddPendingCall(run_handlers, NULL)  # another signal may have come too
        raise


cdef int resume() except -1:
    """Undo one `defer`. The last runs the handlers that waited, and raises what they raise."""
    global main_thread, deferrer, depth
    if deferrer != <unsigned long>this_thread():
        return 0
    depth -= 1
    if not depth:
        main_thread, deferrer = deferrer, 0
        return run_handlers(NULL)


@cython.final
cdef class uninterrupted:
    """A block whose signals are handled when it ends. Holding a lock may be one too. They nest."""

    def __enter__(self):
        defer()

    def __exit__(self, kind, error, traceback):
        resume()


@cython.final
cdef class interruptible:
    """Inside `uninterrupted`, a wait or long work that may stop anywhere: handlers run again.

    The code around it, which takes locks and cleans up, still runs whole.
    """

    cdef Py_ssize_t outer

    def __enter__(self):
        global depth
        if deferrer == <unsigned long>this_thread():
            self.outer, depth = depth, 1
            try:
                resume()
            except BaseException:
                self.defer_again()
                raise

    def __exit__(self, kind, error, traceback):
        self.defer_again()

    cdef void defer_again(self) noexcept:
        for _ in range(self.outer):
            defer()


@cython.final
cdef class nested:
    """`with outer, inner`, but no handler runs while `inner`, which is Python, starts or ends."""

    cdef object outer, inner

    def __init__(self, outer, inner):
        self.outer, self.inner = outer, inner

    def __enter__(self):
        entered = self.outer
        self.outer.__enter__()
        try:
            with uninterrupted():
                self.inner.__enter__()
                entered = self
        except BaseException:
            entered.__exit__(None, None, None)
            raise

    def __exit__(self, kind, error, traceback):
        with uninterrupted():
            try:
                self.inner.__exit__(kind, error, traceback)
            finally:
                self.outer.__exit__(kind, error, traceback)


def after_fork_in_child():
    """Python has made the thread that forked the main one."""
    global deferrer, depth
    deferrer = depth = 0


os.register_at_fork(after_in_child=after_fork_in_child)
