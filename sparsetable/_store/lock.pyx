"""A fair readers-writer lock that survives fork.

The GIL guards its counters, so taking it costs a few nanoseconds unless a thread must wait.
"""

import os
import weakref

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_get_thread_ident as this_thread, PyThread_release_lock, PyThread_type_lock,
)
from libcpp.algorithm cimport count, find

from sparsetable._store.signals cimport defer, resume


cdef extern from "pythread.h" nogil:
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int interruptible)


cdef enum Mode:
    READING
    FROZEN
    WRITING


# Weak references. A WeakSet would run Python as each lock goes, and lose a KeyboardInterrupt there.
cdef set locks = set()
cdef dict held_for_fork = {}


@cython.final
cdef class Ticket:
    """What a waiting thread sleeps on. Unlike a threading.Lock, it runs no signal handler."""

    cdef PyThread_type_lock bell

    def __cinit__(self):
        self.bell = PyThread_allocate_lock()
        if not self.bell:
            raise MemoryError
        PyThread_acquire_lock(self.bell, NOWAIT_LOCK)

    def __dealloc__(self):
        if self.bell:
            PyThread_free_lock(self.bell)


cdef inline void call_up(Ticket ticket) noexcept:
    PyThread_release_lock(ticket.bell)


cdef bint stand_in(list line, Ticket ticket, Py_ssize_t* place) except -1:
    """Wait for a moment. True if another thread has handed the lock over.

    Handlers run only while this thread is out of the line, since one may itself need the lock.
    """
    line.insert(place[0], ticket)
    with nogil:  # not for long: some libraries keep signals from ending a wait
        PyThread_acquire_lock_timed(ticket.bell, 100_000, True)
    cdef Py_ssize_t at
    for at in range(len(line)):
        if line[at] is ticket:
            del line[at]
            place[0] = at
            PyErr_CheckSignals()
            return False
    return True


@cython.final
cdef class Lock:
    """Three ways to hold a table, each a reentrant context manager.

    `reading` runs beside other readers. `frozen` keeps writers out and lets readers go on, however
    many writers wait. `writing` keeps everyone out. Signal handlers wait for the end of `writing`,
    so a change of many statements is never cut short, and of `reading`, so they can save the table.
    A signal does interrupt the wait for any of the three, and whatever is `signals.interruptible`.
    """

    def __cinit__(self):
        self.blocked, self.queue, self.draining = [], [], []
        locks.add(weakref.ref(self, locks.discard))

    @property
    def reading(self):
        return hold(self, READING)

    @property
    def frozen(self):
        return hold(self, FROZEN)

    @property
    def writing(self):
        return hold(self, WRITING)

    cdef int acquire_read(self) except -1:
        if self.exclusions and self.owner != <unsigned long>this_thread() and not own_reads(self):
            return wait_to_read(self)
        self.readers += 1

    cdef int release_read(self) except -1:
        self.readers -= 1
        if not self.readers and self.draining:
            call_up(self.draining.pop())

    cdef int acquire_turn(self) except -1:
        if self.turns and self.owner != <unsigned long>this_thread():
            wait_for_turn(self)
        else:
            self.turns += 1
        self.owner = this_thread()

    cdef int release_turn(self) except -1:
        self.turns -= 1
        if not self.turns and self.queue:
            self.turns, self.owner = 1, 0
            call_up(self.queue.pop(0))

    cdef int exclude_readers(self) except -1:
        self.exclusions += 1
        if self.readers:
            try:
                wait_for_readers(self)
            except BaseException:
                self.admit_readers()
                raise

    cdef int admit_readers(self) except -1:
        self.exclusions -= 1
        # Those who waited are counted in now, so the next writer cannot overtake them.
        while not self.exclusions and self.blocked:
            self.readers += 1
            call_up(self.blocked.pop())


cdef inline Py_ssize_t own_reads(Lock lock) noexcept:
    return count(lock.holders.begin(), lock.holders.end(), <unsigned long>this_thread())


# Making a ticket can run the garbage collector, and so other threads: look at the lock afterwards.

cdef int wait_to_read(Lock lock) except -1:
    cdef Py_ssize_t place = PY_SSIZE_T_MAX
    ticket = Ticket()
    while lock.exclusions:
        if stand_in(lock.blocked, ticket, &place):
            return 0
    lock.readers += 1


cdef int wait_for_turn(Lock lock) except -1:
    cdef Py_ssize_t place = PY_SSIZE_T_MAX
    ticket = Ticket()
    while lock.turns:
        if stand_in(lock.queue, ticket, &place):
            return 0
    lock.turns = 1


cdef int wait_for_readers(Lock lock) except -1:
    cdef Py_ssize_t place = PY_SSIZE_T_MAX
    ticket = Ticket()
    while lock.readers:
        if stand_in(lock.draining, ticket, &place):
            return 0


cdef Hold hold(Lock lock, Mode mode):
    cdef Hold result = Hold.__new__(Hold)
    result.lock, result.mode = lock, mode
    return result


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Hold:
    cdef Lock lock
    cdef Mode mode
    cdef bint freezes

    def __dealloc__(self):
        # Python 3.14 skips __exit__ if a handler raises just after __enter__. Only `frozen` lets
        # handlers run.
        if self.freezes:
            self.lock.release_turn()

    def __enter__(self):
        cdef Lock lock = self.lock
        if self.mode == READING:
            lock.acquire_read()
            try:
                lock.holders.push_back(this_thread())
            except MemoryError:
                lock.release_read()
                raise
            defer()
            return
        if own_reads(lock):
            raise RuntimeError("this thread is in the middle of reading the table")
        lock.acquire_turn()
        self.freezes = self.mode == FROZEN
        if self.mode == WRITING:
            try:
                lock.exclude_readers()
            except BaseException:
                lock.release_turn()
                raise
            defer()

    def __exit__(self, kind, error, traceback):
        # This allocates nothing, so that it works when memory has run out.
        cdef Lock lock = self.lock
        cdef unsigned long me = this_thread()
        if self.mode == READING:
            own = find(lock.holders.begin(), lock.holders.end(), me)
            if own == lock.holders.end():
                raise RuntimeError("this thread is not reading the table")
            lock.holders.erase(own)
            lock.release_read()
            resume()
        elif self.mode == FROZEN:
            self.freezes = False
            lock.release_turn()
        else:
            lock.admit_readers()
            lock.release_turn()
            resume()


cdef set live_locks():
    return {reference() for reference in locks.copy()} - {None}


def before_fork():
    """Wait out the writes in progress and hold new ones back, so the child gets whole tables."""
    held = held_for_fork[<unsigned long>this_thread()] = set()
    defer()  # Python would fork in spite of a handler's error
    while rest := live_locks() - held:
        for lock in rest:
            lock.reading.__enter__()
            held.add(lock)


def after_fork():
    for lock in held_for_fork.pop(<unsigned long>this_thread(), ()):
        lock.reading.__exit__(None, None, None)
    resume()  # here, where an error does not cut another library's hook short


def after_fork_in_child():
    """Forget the other threads, which the child does not have."""
    cdef Lock lock
    cdef unsigned long me = this_thread()
    for lock in live_locks():
        lock.readers = own_reads(lock)
        lock.holders.assign(<size_t>lock.readers, me)
        lock.blocked, lock.queue, lock.draining = [], [], []
        if lock.owner != me:
            lock.turns = lock.exclusions = 0
    after_fork()


os.register_at_fork(
    before=before_fork, after_in_parent=after_fork, after_in_child=after_fork_in_child
)
