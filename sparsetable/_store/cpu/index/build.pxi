# Building an index at once, for keys that are already in their slots.
#
# Each thread owns a segment of the buckets. It hashes all the keys, which costs little beside a
# cache miss, and places those whose homes are in its segment.
#
# Uses: arrays, index/buckets


cdef enum:
    MAX_BUILDERS = 8
    PAGE_BUCKETS = 64


cdef struct Segment:
    bint repeats  # some key is in two slots
    Py_ssize_t spilled
    uint32_t spills[LONGEST_RUN * ENTRIES + CHUNK]  # the slots that found no room before its end


cdef struct Build:
    Index index
    const int64_t* keys
    Py_ssize_t n, tasks
    Scratch segments


cdef void build_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Build job = (<Build*>context)[0]
    cdef Segment* segment = <Segment*>share_of(job.segments, task)
    cdef Bucket* first = job.index.buckets + job.index.size * task // job.tasks
    cdef Bucket* end = job.index.buckets + job.index.size * (task + 1) // job.tasks
    cdef Entries entries
    cdef Bucket* bucket
    cdef Py_ssize_t i, n, kept, chunk, unplaced
    segment.repeats, segment.spilled = False, 0
    for i in range(pieces(end - first, PAGE_BUCKETS)):
        touch_page(first + i * PAGE_BUCKETS)
    for chunk in range(pieces(job.n, CHUNK)):
        n, kept = min(<Py_ssize_t>CHUNK, job.n - chunk * CHUNK), 0
        for i in range(n):
            entries.hashes[i] = hash_of(job.index.seed, job.keys[chunk * CHUNK + i])
        find_homes(job.index, entries.hashes, n, entries.at)
        for i in range(n):
            bucket = entries.at[i]
            entries.hashes[kept], entries.at[kept] = entries.hashes[i], bucket
            entries.slots[kept] = chunk * CHUNK + i
            kept += <size_t>(bucket - first) < <size_t>(end - first)
        unplaced = place_many(&entries, kept, end, segment.spills + segment.spilled, True)
        segment.spilled += unplaced
        # Only repeats can fill the list.
        if unplaced < 0 or segment.spilled > LONGEST_RUN * ENTRIES:
            segment.repeats = True
            return


cdef bint build_index(Index* index, const int64_t* keys, Py_ssize_t n) except -1:
    """Fill an empty index: keys[i] gets slot i. If a key repeats, it fails and returns False."""
    cdef Build job
    cdef Segment* segment
    cdef uint64_t hash
    cdef Py_ssize_t task, i
    job.index, job.keys, job.n = index[0], keys, n
    job.tasks = min(threads_for(n * LINE), <int>MAX_BUILDERS)
    _memory = new_scratch(&job.segments, sizeof(Segment), job.tasks)
    cdef PyThreadState* state = release_gil(n * LINE)
    run(build_task, &job, job.tasks, job.tasks)
    restore_gil(state)
    for task in range(job.tasks):
        segment = <Segment*>share_of(job.segments, task)
        if segment.repeats:
            return False
        for i in range(segment.spilled):
            hash = hash_of(index.seed, keys[segment.spills[i]])
            if matches(locate(index, hash), hash):
                return False
            place(index, hash, segment.spills[i])
    unjam(index, keys, n)
    return True
