# Building an index at once, for keys that are already in their slots.
#
# Each thread owns a stretch of the buckets. It hashes all the keys, which costs little beside a
# cache miss, and places those whose homes are in its stretch.

from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t, uint32_t, uint64_t

from sparsetable._store.cpu.threads cimport release_gil, restore_gil, run, threads_for


cdef enum:
    MAX_BUILDERS = 8
    PAGE_BUCKETS = 64


cdef struct Stretch:
    bint repeats  # some key is in two slots
    Py_ssize_t spilled
    uint32_t spills[LONGEST_RUN * ENTRIES + CHUNK]  # the slots that found no room before its end


cdef struct Build:
    Index index
    const int64_t* keys
    Py_ssize_t n, tasks
    Scratch stretches


cdef void build_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Build job = (<Build*>context)[0]
    cdef Stretch* stretch = <Stretch*>share_of(job.stretches, task)
    cdef Bucket* first = job.index.buckets + job.index.size * task // job.tasks
    cdef Bucket* end = job.index.buckets + job.index.size * (task + 1) // job.tasks
    cdef Entries entries
    cdef Bucket* bucket
    cdef Py_ssize_t i, n, own, chunk, left
    stretch.repeats, stretch.spilled = False, 0
    for i in range(pieces(end - first, PAGE_BUCKETS)):
        claim(first + i * PAGE_BUCKETS)
    for chunk in range(pieces(job.n, CHUNK)):
        n, own = min(<Py_ssize_t>CHUNK, job.n - chunk * CHUNK), 0
        for i in range(n):
            entries.hashes[i] = hash_of(job.index.seed, job.keys[chunk * CHUNK + i])
        find_homes(job.index, entries.hashes, n, entries.at)
        for i in range(n):
            bucket = entries.at[i]
            entries.hashes[own], entries.at[own] = entries.hashes[i], bucket
            entries.slots[own] = chunk * CHUNK + i
            own += <size_t>(bucket - first) < <size_t>(end - first)
        left = place_many(&entries, own, end, stretch.spills + stretch.spilled, True)
        stretch.spilled += left
        # Only repeats can fill the list.
        if left < 0 or stretch.spilled > LONGEST_RUN * ENTRIES:
            stretch.repeats = True
            return


cdef bint build_index(Index* index, const int64_t* keys, Py_ssize_t n) except -1:
    """Fill an empty index: keys[i] gets slot i. False, and no use, if a key repeats."""
    cdef Build job
    cdef Stretch* stretch
    cdef uint64_t hash
    cdef Py_ssize_t task, i
    job.index, job.keys, job.n = index[0], keys, n
    job.tasks = min(threads_for(n * LINE), <int>MAX_BUILDERS)
    _memory = new_scratch(&job.stretches, sizeof(Stretch), job.tasks)
    cdef PyThreadState* state = release_gil(n * LINE)
    run(build_task, &job, job.tasks, job.tasks)
    restore_gil(state)
    for task in range(job.tasks):
        stretch = <Stretch*>share_of(job.stretches, task)
        if stretch.repeats:
            return False
        for i in range(stretch.spilled):
            hash = hash_of(index.seed, keys[stretch.spills[i]])
            if matches(locate(index, hash), hash):
                return False
            place(index, hash, stretch.spills[i])
    unjam(index, keys, n)
    return True
