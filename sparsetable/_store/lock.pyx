"""A fair readers-writer lock that survives fork.

The GIL guards its counters, so taking it costs a few nanoseconds unless a thread must wait.
"""

import os
import weakref
from threading import Lock as Ticket

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident as this_thread
from libcpp.algorithm cimport count, find

from sparsetable._store.signals cimport defer, resume

from sparsetable._store.signals import uninterrupted


cdef enum Mode:
    READING
    FROZEN
    WRITING


# Weak references. A WeakSet would run Python as each lock goes, and lose a KeyboardInterrupt there.
cdef set locks = set()
cdef dict held_for_fork = {}


cdef object new_ticket():
    # Making one can run the garbage collector, and so other threads: look at the lock afterwards.
    ticket = Ticket()
    ticket.acquire()
    return ticket


cdef int wait(list line, ticket, give_back) except -1:
    """Stand in `line` until another thread hands the lock over."""
    line.append(ticket)
    try:
        ticket.acquire()
    except BaseException:
        if ticket in line:
            line.remove(ticket)
        else:
            give_back()
        raise


@cython.final
cdef class Lock:
    """Three ways to hold a table, each a reentrant context manager.

    `reading` runs beside other readers. `frozen` keeps writers out and lets readers go on, however
    many writers wait. `writing` keeps everyone out, signal handlers too: they run when it ends, so
    a change of many statements is never cut short. A signal does interrupt the wait for any of the
    three, and a wait inside `writing` that is under `signals.interruptible`.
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
            self.draining.pop().release()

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
            self.queue.pop(0).release()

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
            self.blocked.pop().release()


cdef inline Py_ssize_t own_reads(Lock lock) noexcept:
    return count(lock.holders.begin(), lock.holders.end(), <unsigned long>this_thread())


cdef int wait_to_read(Lock lock) except -1:
    ticket, give_back = new_ticket(), lambda: lock.release_read()
    if lock.exclusions:
        return wait(lock.blocked, ticket, give_back)
    lock.readers += 1


cdef int wait_for_turn(Lock lock) except -1:
    ticket, give_back = new_ticket(), lambda: lock.release_turn()
    if lock.turns:
        return wait(lock.queue, ticket, give_back)
    lock.turns = 1


cdef int wait_for_readers(Lock lock) except -1:
    ticket, give_back = new_ticket(), lambda: None
    if lock.readers:
        wait(lock.draining, ticket, give_back)


cdef Hold hold(Lock lock, Mode mode):
    cdef Hold result = Hold.__new__(Hold)
    result.lock, result.mode = lock, mode
    return result


@cython.final
@cython.freelist(8)
cdef class Hold:
    cdef Lock lock
    cdef Mode mode

    def __enter__(self):
        cdef Lock lock = self.lock
        if self.mode == READING:
            lock.acquire_read()
            try:
                lock.holders.push_back(this_thread())
            except MemoryError:
                lock.release_read()
                raise
            return
        if own_reads(lock):
            raise RuntimeError("this thread is in the middle of reading the table")
        lock.acquire_turn()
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
        elif self.mode == FROZEN:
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
    with uninterrupted():  # Python would fork in spite of the error
        while rest := live_locks() - held:
            for lock in rest:
                lock.reading.__enter__()
                held.add(lock)


def after_fork():
    for lock in held_for_fork.pop(<unsigned long>this_thread(), ()):
        lock.reading.__exit__(None, None, None)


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
