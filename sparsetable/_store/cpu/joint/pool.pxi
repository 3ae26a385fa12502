# Pooling many features into one matrix.
#
# A task takes one feature of a block of samples, so threads share a large table as they do many.
# But if a table's keys are numbered, one task gathers its distinct rows and pools from those.
#
# Uses: arrays, rows/row, index/buckets, table, reading/read, reading/pool, reading/plain_sums,
#   joint/bags, joint/numbering


cdef enum:
    STREAMED_BYTES = 16 << 20  # a larger result would not stay in cache


cdef struct PoolFeatures:
    const FeatureBags* bags
    Numbering numbering
    Pool* pools  # for each feature
    bint* is_gathered  # for each table
    Py_ssize_t block
    bint streams
    Scratch scratch


cdef Py_ssize_t choose_gathered(PoolFeatures* job, Py_ssize_t most_work) noexcept:
    """Returns the most bytes that a table's distinct rows need."""
    cdef Py_ssize_t t, f, work, most = 0
    cdef const Table* table
    cdef TableKeys keys
    memset(job.is_gathered, 0, table_count(job.bags) * sizeof(bint))
    for t in range(table_count(job.bags) if job.numbering.tables else 0):
        keys = job.numbering.tables[t]
        table = job.pools[keys.first].read.table
        work = work_for(table, keys.count + job.bags.samples * (keys.stop - keys.first))
        job.is_gathered[t] = 2 * keys.groups < keys.count and work <= most_work
        for f in range(keys.first, keys.stop):
            job.is_gathered[t] &= is_plain_sum(&job.pools[f])
        most = max(most, job.is_gathered[t] * keys.groups * read_row(table).nbytes)
    return most


cdef void prefetch_few(const PoolFeatures* job) noexcept nogil:
    """Ask for all the buckets, and then all the rows, so that no feature waits for its own."""
    cdef const Pool* pool
    cdef const Table* table
    cdef Py_ssize_t f, i, turn
    cdef uint64_t hash
    cdef int64_t slot
    for turn in range(2):
        for f in range(job.bags.n):
            pool, table = &job.pools[f], job.pools[f].read.table
            for i in range(pool.offsets[0], pool.offsets[job.bags.samples]):
                hash = hash_of(table.index.seed, pool.read.keys[i])
                if turn == 0:
                    prefetch(home(&table.index, hash))
                else:
                    look(home(&table.index, hash), hash, &slot)
                    prefetch_row(cell(table, VALUES, max(slot, 0)), table.row.nbytes, READ)


cdef void pool_block_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef const PoolFeatures* job = <PoolFeatures*>context
    cdef Py_ssize_t f = task % job.bags.n, start = task // job.bags.n * job.block
    cdef Py_ssize_t t = job.bags.features[f].table, stop = min(start + job.block, job.bags.samples)
    cdef Pool* pool = &job.pools[f]
    cdef char* spare = share_of(job.scratch, thread)
    if job.is_gathered[t]:
        if task == job.numbering.tables[t].first:
            pool_gathered(job, job.numbering.tables[t], spare)
    elif sums_in_place(pool, SPAN // 4):
        pool_spans(pool, start, stop, spare, NULL, job.streams)
    else:
        pool_range(pool, start, stop, spare)
    if job.streams:
        end_streams()


cdef void pool_gathered(const PoolFeatures* job, TableKeys keys, char* rows) noexcept nogil:
    cdef Read read = job.pools[keys.first].read
    cdef Py_ssize_t i
    read.keys, read.n = job.numbering.keys + keys.start, keys.groups
    read.slots, read.found, read.rows = <int64_t*>NULL, <uint8_t*>NULL, rows
    for i in range(pieces(read.n, read.chunk)):
        find_task(&read, i, 0)
    job.pools[keys.first].read.lacking = read.lacking
    for i in range(keys.first, keys.stop):
        pool_spans(&job.pools[i], 0, job.bags.samples, rows, job.numbering.numbers, job.streams)
