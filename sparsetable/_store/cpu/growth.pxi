# Growing the index in place, a little with each insert, so that no call pays for all of it.
#
# In a larger size every home lies higher. So entries move from the top down, and the cursor with
# them; the buckets that they leave are a widening gap into which the next ones move.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from sparsetable._store.cpu.buffer cimport HUGE_PAGE
from sparsetable._store.cpu.intrinsics cimport divide_high
from sparsetable._store.cpu.threads cimport run, threads_for


cdef enum:
    PACE = 4  # buckets moved for each key that is added
    STRIDE = 128  # buckets emptied at a time
    STRETCH = 3 * LONGEST_RUN  # buckets in one task
    MAX_STRETCHES = 512


cdef inline bint is_crowded(uint64_t size, Py_ssize_t rows) noexcept nogil:
    return 4 * <uint64_t>rows > 15 * size


cdef uint64_t size_for(Py_ssize_t rows) noexcept nogil:
    """Three rows a bucket, 21 bytes each; a small index can afford half that load."""
    cdef uint64_t page = HUGE_PAGE // sizeof(Bucket)
    cdef uint64_t length = max(rows // 3, min(rows * 2 // 3, 1 << 18)) + 1 + SPARE
    if length >= 8 * page:
        length -= length % page
    return length - SPARE


cdef inline int64_t run_start(const Index* index, int64_t bucket) noexcept nogil:
    """The last bucket up to `bucket` into which nothing has spilled."""
    while bucket > 0 and index.buckets[bucket - 1].count == ENTRIES:
        bucket -= 1
    return max(bucket, 0)


cdef inline int64_t unmoved(const Index* index) noexcept nogil:
    """The end of the buckets that hold entries yet to move."""
    cdef int64_t bucket = multiply_high(index.cursor, index.old_size)
    while index.buckets[bucket].count == ENTRIES:
        bucket += 1
    return bucket + 1


cdef inline void lower_cursor(Index* index, int64_t bucket) noexcept nogil:
    """Count every hash whose old home is `bucket` or higher as moved."""
    if bucket:
        index.cursor = divide_high(bucket, index.old_size)
    else:
        index.cursor, index.old_size = 0, index.size


cdef void move_buckets(Index* shared, int64_t start, int64_t stop) noexcept nogil:
    """Empty some buckets, then put their entries where they now belong."""
    cdef Index index = shared[0]
    cdef uint64_t hashes[(STRIDE + 2 * LONGEST_RUN) * ENTRIES]
    cdef uint32_t slots[(STRIDE + 2 * LONGEST_RUN) * ENTRIES]
    cdef Bucket* bucket
    cdef Py_ssize_t i, n = 0
    for i in range(start, stop):
        bucket = index.buckets + i
        prefetch(bucket + STRIDE)
        memcpy(&hashes[n], bucket.hashes, sizeof(bucket.hashes))
        memcpy(&slots[n], bucket.slots, sizeof(bucket.slots))
        n += bucket.count
        memset(bucket, 0, sizeof(Bucket))
    for i in range(n):
        prefetch(home(&index, hashes[i]) + 32)
        place(&index, hashes[i], slots[i])
    if index.jammed:
        shared.jammed = True


cdef struct Move:
    Index* index
    int64_t edges[MAX_STRETCHES + 1]
    int parity


cdef void stretch_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Move* job = <Move*>context
    cdef Py_ssize_t stretch = 2 * task + job.parity
    cdef int64_t start = job.edges[stretch], stop = job.edges[stretch + 1]
    while start < stop:
        move_buckets(job.index, start, min(start + STRIDE, stop))
        start += STRIDE


cdef void keep_moving(Index* index, Py_ssize_t buckets) noexcept nogil:
    """Move the entries of about this many more buckets."""
    cdef Move job
    cdef int64_t i, next, start, stop, gap, stretches, goal
    while buckets > 0 and index.old_size != index.size and not index.jammed:
        next, stop = multiply_high(index.cursor, index.old_size), unmoved(index)
        # How many buckets have all their new homes above `stop`, less what run_start may add.
        gap = stop - <int64_t>(<uint64_t>stop * index.old_size // index.size) - LONGEST_RUN - 2
        stretches = min(min(buckets, gap) // STRETCH, <int64_t>MAX_STRETCHES)
        goal = next - STRIDE if stretches < 2 else stop - stretches * STRETCH
        start = run_start(index, goal)
        if max(stop - next, goal - start) > LONGEST_RUN:
            index.jammed = True
            return
        lower_cursor(index, start)
        if stretches < 2:
            move_buckets(index, start, stop)
        else:
            # Neighbouring stretches may land in the same buckets: the even ones go first.
            job.index = index
            for i in range(stretches + 1):
                job.edges[i] = start + (stop - start) * i // stretches
            for i in range(2):
                job.parity = i
                run(stretch_task, &job, (stretches + 1 - i) // 2, threads_for(stretches << 17))
        buckets -= stop - start
