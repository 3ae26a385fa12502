# Growing the index in place, a little with each insert, so that no call pays for all of it.
#
# In a larger size every home lies higher. So entries move from the top down, and the cursor with
# them; the buckets that they leave are a widening gap into which the next ones move.
#
# Uses: index/buckets


cdef enum:
    MOVES_PER_INSERT = 4  # buckets moved for each key that is added
    MOVE_SIZE = 128  # buckets emptied at a time
    # `move_buckets` holds a run at each end on its stack, which may be only 128 KiB. A longer run
    # jams the index. By chance alone, fewer than 1 in 1e20 buckets start one.
    LONGEST_MOVED_RUN = 256
    SEGMENT = 3 * LONGEST_RUN  # buckets in one task
    MAX_SEGMENTS = 512


cdef inline bint is_crowded(uint64_t size, Py_ssize_t rows) noexcept nogil:
    return 4 * <uint64_t>rows > 15 * size


cdef uint64_t size_for(Py_ssize_t rows) noexcept nogil:
    """Buckets for three rows each, which is 21 bytes a row. A small index has half that load."""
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


cdef inline int64_t unmoved_end(const Index* index) noexcept nogil:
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
    cdef uint64_t hashes[(MOVE_SIZE + 2 * LONGEST_MOVED_RUN) * ENTRIES]
    cdef uint32_t slots[(MOVE_SIZE + 2 * LONGEST_MOVED_RUN) * ENTRIES]
    cdef Bucket* bucket
    cdef Py_ssize_t i, n = 0
    for i in range(start, stop):
        bucket = index.buckets + i
        prefetch(bucket + MOVE_SIZE)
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
    int64_t edges[MAX_SEGMENTS + 1]
    int parity


cdef void segment_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Move* job = <Move*>context
    cdef Py_ssize_t segment = 2 * task + job.parity
    cdef int64_t start = job.edges[segment], stop = job.edges[segment + 1]
    while start < stop:
        move_buckets(job.index, start, min(start + MOVE_SIZE, stop))
        start += MOVE_SIZE


cdef void keep_moving(Index* index, Py_ssize_t buckets) noexcept nogil:
    """Move the entries of about this many more buckets."""
    cdef Move job
    cdef int64_t i, next, start, stop, gap, segments, goal
    while buckets > 0 and index.old_size != index.size and not index.jammed:
        next, stop = multiply_high(index.cursor, index.old_size), unmoved_end(index)
        # How many buckets have all their new homes above `stop`, less what run_start may add.
        gap = stop - <int64_t>(<uint64_t>stop * index.old_size // index.size) - LONGEST_RUN - 2
        segments = min(min(buckets, gap) // SEGMENT, <int64_t>MAX_SEGMENTS)
        goal = next - MOVE_SIZE if segments < 2 else stop - segments * SEGMENT
        start = run_start(index, goal)
        if max(stop - next, goal - start) > LONGEST_MOVED_RUN:
            index.jammed = True
            return
        lower_cursor(index, start)
        if segments < 2:
            move_buckets(index, start, stop)
        else:
            # Neighbouring segments may land in the same buckets: the even ones go first.
            job.index = index
            for i in range(segments + 1):
                job.edges[i] = start + (stop - start) * i // segments
            for i in range(2):
                job.parity = i
                run(segment_task, &job, (segments + 1 - i) // 2, threads_for(segments << 17))
        buckets -= stop - start
