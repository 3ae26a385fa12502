"""Makes signal handlers, such as the one that raises KeyboardInterrupt, wait until a change ends.

Python runs handlers only on the main thread, between two of its statements. So a change that is
one compiled call needs nothing from here. Around one of several statements, `signal.signal` puts a
wrapper in each handler's place, which notes the signal for later.
"""

import os
# What `signal` wraps. The wrappers are Python, so a handler could interrupt the swap itself, and
# they would make it forty times as slow.
from _signal import getsignal, signal

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyCallable_Check
from cpython.pythread cimport PyThread_get_thread_ident as this_thread
from posix.signal cimport sigaction, sigaction_t


cdef tuple NUMBERS = tuple(range(1, 32))  # the real-time signals would double the time
cdef unsigned long main_thread = 0  # not known until `signal` has worked on it
cdef Py_ssize_t blocks = 0  # that are open on the main thread
cdef Py_ssize_t depth = 0  # of those, the ones that hold handlers back now
cdef Py_ssize_t yielding = 0  # of those, the ones that let handlers run in a wait for a lock
cdef sigaction_t pythons_action  # what `signal` installs for any Python handler, once it has
cdef list wrappers = []
cdef dict pending = {}  # for each signal that came, its wrapper and frame


@cython.final
cdef class Wrapper:
    cdef int number
    cdef object handler

    def __call__(self, number, frame):
        if depth:
            pending[number] = self, frame
        else:
            self.handler(number, frame)


cdef int set_handler(int number, handler) except -1:
    """Unlike `signal`, this keeps a handler or flags that another library has set in C."""
    cdef sigaction_t action
    sigaction(number, NULL, &action)
    signal(number, handler)
    if pythons_action.sa_handler == NULL:
        sigaction(number, NULL, &pythons_action)
    if action.sa_handler != pythons_action.sa_handler or action.sa_flags != pythons_action.sa_flags:
        sigaction(number, &action, NULL)


cdef int wrap_handlers() except -1:
    global main_thread
    cdef Wrapper wrapper
    for number in NUMBERS:
        if PyCallable_Check(handler := getsignal(number)) and type(handler) is not Wrapper:
            wrapper = Wrapper.__new__(Wrapper)
            wrapper.number, wrapper.handler = number, handler
            wrappers.append(wrapper)
            set_handler(number, wrapper)
            main_thread = this_thread()


cdef int unwrap_handlers() except -1:
    cdef Wrapper wrapper
    while wrappers:
        wrapper = wrappers[len(wrappers) - 1]
        if getsignal(wrapper.number) is wrapper:  # or else the block has set a handler
            try:
                set_handler(wrapper.number, wrapper.handler)
            except BaseException:  # `signal` ran a handler that was already back
                unwrap_handlers()
                raise
        if wrappers and wrappers[len(wrappers) - 1] is wrapper:
            wrappers.pop()


cdef int run_pending() except -1:
    cdef Wrapper wrapper
    while pending:
        number = min(pending)
        wrapper, frame = pending.pop(number)
        try:
            wrapper.handler(number, frame)
        except BaseException:
            run_pending()
            raise


cdef inline bint is_deferring() noexcept:
    return blocks and main_thread == <unsigned long>this_thread()


cdef int defer() except -1:
    global blocks, depth
    if main_thread and main_thread != <unsigned long>this_thread():
        return 0
    if not depth:  # the first block, or a handler's own: that may have set another handler
        try:
            wrap_handlers()
        except BaseException as error:
            if not blocks:
                unwrap_handlers()
            if main_thread or not isinstance(error, ValueError):  # which another thread gets
                raise
    if main_thread:
        blocks, depth = blocks + 1, depth + 1


cdef int resume() except -1:
    """Undo one `defer`. The last runs the handlers that waited, and raises what they raise."""
    global blocks, depth
    if not is_deferring():
        return 0
    try:
        if blocks == 1:
            unwrap_handlers()
    finally:
        blocks, depth = blocks - 1, depth - 1
        if not depth:
            run_pending()


cdef void yield_in_waits(int change) noexcept:
    global yielding
    if is_deferring():
        yielding += change


cdef int handle_in_wait() except -1:
    return handle_signals() if depth == yielding else PyErr_CheckSignals()


cpdef int handle_signals() except -1:
    """Run the handlers that wait, at a point where the work may stop."""
    global depth, yielding
    PyErr_CheckSignals()
    if not (pending and is_deferring()):
        return 0
    outer, depth, yielding = (depth, yielding), 0, 0
    try:
        run_pending()
    finally:
        if blocks:  # a handler may have forked
            depth, yielding = outer
            wrap_handlers()  # or have set another handler


@cython.final
cdef class uninterrupted:
    """A block whose signals are handled when it ends, or at `handle_signals`. Blocks nest.

    With `except_waits`, they are also handled while it waits for a lock.
    """

    cdef bint except_waits

    def __cinit__(self, bint except_waits=False):
        self.except_waits = except_waits

    def __enter__(self):
        defer()
        yield_in_waits(self.except_waits)

    def __exit__(self, kind, error, traceback):
        yield_in_waits(-self.except_waits)
        resume()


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
    """The thread that forked is the child's main one, and its parent's signals are not its own."""
    global main_thread, blocks, depth, yielding
    main_thread, blocks, depth, yielding = this_thread(), 0, 0, 0
    pending.clear()
    unwrap_handlers()


os.register_at_fork(after_in_child=after_fork_in_child)
defer()  # which finds the main thread, so that other threads need not try
resume()
