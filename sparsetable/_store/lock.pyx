"""A fair readers-writer lock that survives fork.

The GIL guards its counters, so taking it costs a few nanoseconds unless a thread must wait.
"""

import os
import weakref

cimport cython
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_get_thread_ident as this_thread, PyThread_release_lock, PyThread_type_lock,
)
from libcpp.algorithm cimport count, find

from sparsetable._store.signals cimport defer, handle_in_wait, resume, yield_in_waits


cdef extern from "pythread.h" nogil:
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int interruptible)


cdef enum Mode:
    READING
    WRITING


# Weak references. A WeakSet would run Python as each lock goes, and lose a KeyboardInterrupt there.
cdef set locks = set()
cdef dict held_for_fork = {}


@cython.final
cdef class Ticket:
    """What a waiting thread sleeps on. Unlike a threading.Lock, it runs no signal handler."""

    cdef PyThread_type_lock event

    def __cinit__(self):
        self.event = PyThread_allocate_lock()
        if not self.event:
            raise MemoryError
        PyThread_acquire_lock(self.event, NOWAIT_LOCK)

    def __dealloc__(self):
        if self.event:
            PyThread_free_lock(self.event)


cdef inline void wake(Ticket ticket) noexcept:
    PyThread_release_lock(ticket.event)


cdef bint wait_in(list waiters, Ticket ticket, Py_ssize_t* place) except -1:
    """Wait for a moment. True if another thread has handed the lock over.

    Handlers run only while this thread is off the list, since one may itself need the lock.
    """
    waiters.insert(place[0], ticket)
    with nogil:  # not for long: some libraries keep signals from ending a wait
        PyThread_acquire_lock_timed(ticket.event, 100_000, True)
    cdef Py_ssize_t at
    for at in range(len(waiters)):
        if waiters[at] is ticket:
            del waiters[at]
            place[0] = at
            handle_in_wait()
            return False
    return True


@cython.final
cdef class Lock:
    """Three ways to hold a table, each a reentrant context manager.

    `reading` runs beside other readers. `frozen` keeps writers out and lets readers go on, however
    many writers wait. `writing` keeps everyone out. Signal handlers wait for the end of `writing`,
    so a change of many statements is never cut short, and of `reading`, so they can save the table.
    A signal does interrupt the wait for any of the three. Compiled callers use the cdef methods.
    """

    def __cinit__(self):
        self.blocked, self.queue, self.draining = [], [], []
        locks.add(weakref.ref(self, locks.discard))

    @property
    def host(self):
        return self

    @property
    def reading(self):
        return hold(self, READING)

    @property
    def frozen(self):
        return Freeze(self)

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
            wake(self.draining.pop())

    cdef int acquire_turn(self) except -1:
        if own_reads(self):
            raise RuntimeError("this thread is in the middle of reading the table")
        if self.turns and self.owner != <unsigned long>this_thread():
            wait_for_turn(self)
        else:
            self.turns += 1
        self.owner = this_thread()

    cdef int release_turn(self) except -1:
        self.turns -= 1
        if not self.turns and self.queue:
            self.turns, self.owner = 1, 0
            wake(self.queue.pop(0))

    cdef int acquire_write(self) except -1:
        self.acquire_turn()
        self.exclusions += 1
        if self.readers:
            try:
                wait_for_readers(self)
            except BaseException:
                self.release_write()
                raise

    cdef int release_write(self) except -1:
        self.exclusions -= 1
        # Those who waited are counted in now, so the next writer cannot overtake them.
        while not self.exclusions and self.blocked:
            self.readers += 1
            wake(self.blocked.pop())
        self.release_turn()


cdef inline Py_ssize_t own_reads(Lock lock) noexcept:
    return count(lock.holders.begin(), lock.holders.end(), <unsigned long>this_thread())


cdef inline bint is_free(Lock lock, bint to_write) noexcept:
    if lock.turns and lock.owner == <unsigned long>this_thread():
        return not (to_write and lock.readers)
    return not (lock.turns or lock.readers) if to_write else not lock.exclusions or own_reads(lock)


cdef inline int acquire(Lock lock, bint to_write) except -1:
    return lock.acquire_write() if to_write else lock.acquire_read()


cdef inline int release(Lock lock, bint to_write) except -1:
    return lock.release_write() if to_write else lock.release_read()


cdef int acquire_all(list locks, bint to_write) except -1:
    """It holds none while it waits for one, so it cannot deadlock in whatever order others go."""
    cdef Lock lock, awaited = None, busy
    while True:
        busy = None
        for lock in locks:
            if lock is not awaited and not is_free(lock, to_write):
                busy = lock
                break
        if busy is None:
            break
        if awaited is not None:
            release(awaited, to_write)
        acquire(awaited := busy, to_write)
    for lock in locks:
        if lock is not awaited:
            acquire(lock, to_write)


cdef int release_all(list locks, bint to_write) except -1:
    for lock in locks:
        release(<Lock>lock, to_write)


# Making a ticket can run the garbage collector, and so other threads: look at the lock afterwards.

cdef int wait_to_read(Lock lock) except -1:
    cdef Py_ssize_t place = PY_SSIZE_T_MAX
    ticket = Ticket()
    while lock.exclusions:
        if wait_in(lock.blocked, ticket, &place):
            return 0
    lock.readers += 1


cdef int wait_for_turn(Lock lock) except -1:
    cdef Py_ssize_t place = PY_SSIZE_T_MAX
    ticket = Ticket()
    while lock.turns:
        if wait_in(lock.queue, ticket, &place):
            return 0
    lock.turns = 1


cdef int wait_for_readers(Lock lock) except -1:
    cdef Py_ssize_t place = PY_SSIZE_T_MAX
    ticket = Ticket()
    while lock.readers:
        if wait_in(lock.draining, ticket, &place):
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

    def __enter__(self):
        defer()
        yield_in_waits(1)
        try:
            self.acquire()
        except BaseException:
            yield_in_waits(-1)
            resume()
            raise
        yield_in_waits(-1)

    cdef int acquire(self) except -1:
        if self.mode == WRITING:
            return self.lock.acquire_write()
        self.lock.acquire_read()
        try:
            self.lock.holders.push_back(this_thread())
        except MemoryError:
            self.lock.release_read()
            raise

    def __exit__(self, kind, error, traceback):
        cdef Lock lock = self.lock
        if self.mode == WRITING:
            lock.release_write()
        else:
            own = find(lock.holders.begin(), lock.holders.end(), <unsigned long>this_thread())
            if own == lock.holders.end():
                raise RuntimeError("this thread is not reading the table")
            lock.holders.erase(own)
            lock.release_read()
        resume()


@cython.final
@cython.no_gc
cdef class Freeze:
    cdef Lock lock
    cdef bint is_held

    def __cinit__(self, Lock lock):
        self.lock = lock

    def __dealloc__(self):
        # Python 3.14 skips __exit__ if a handler raises just after __enter__.
        if self.is_held:
            self.lock.release_turn()

    def __enter__(self):
        self.lock.acquire_turn()
        self.is_held = True

    def __exit__(self, kind, error, traceback):
        self.is_held = False
        self.lock.release_turn()


@cython.final
cdef class writing_all:
    """`writing` for each of some locks."""

    cdef list locks

    def __cinit__(self, list locks not None):
        self.locks = locks

    def __enter__(self):
        defer()
        try:
            acquire_all(self.locks, True)
        except BaseException:
            resume()
            raise

    def __exit__(self, kind, error, traceback):
        release_all(self.locks, True)
        resume()


@cython.final
cdef class writing_if_free:
    """`writing`, unless the lock is frozen or has a writer, or this thread reads. It says which."""

    cdef Lock lock
    cdef bint is_held

    def __cinit__(self, Lock lock not None):
        self.lock = lock

    def __enter__(self):
        defer()
        try:
            if not (self.lock.turns or own_reads(self.lock)):
                self.lock.acquire_write()
                self.is_held = True
        except BaseException:
            resume()
            raise
        return self.is_held

    def __exit__(self, kind, error, traceback):
        if self.is_held:
            self.is_held = False
            self.lock.release_write()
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
