# Erasing rows. The last rows move into the holes, so slots stay dense.

from libc.stdint cimport int64_t, uint32_t, uint64_t


cdef struct Erase:
    Table* table
    Py_ssize_t erased, moves
    int64_t* keys  # output: the keys that went
    # Working memory, an entry for each key that is asked for.
    uint32_t* holes
    uint32_t* movers  # zeroed


cdef void erase_keys(Erase* job, const int64_t* keys, Py_ssize_t n) noexcept nogil:
    cdef Index index = job.table.index
    cdef Py_ssize_t i, size, moves = 0, erased = 0
    cdef int64_t key, slot
    cdef Bucket* coming
    for i in range(n):
        if i + AHEAD < n:
            coming = home(&index, hash_of(index.seed, keys[i + AHEAD]))
            prefetch(coming)
            prefetch(coming + 1)
        key = keys[i]
        slot = remove(&index, hash_of(index.seed, key))
        if slot >= 0:
            job.keys[erased], job.holes[erased] = key, slot
            erased += 1
    size = job.table.size - erased
    # Of the slots past the new size, mark those that went; then list the others.
    for i in range(erased):
        if job.holes[i] >= size:
            job.movers[job.holes[i] - size] = True
        else:
            job.holes[moves] = job.holes[i]
            moves += 1
    job.erased, job.moves, moves = erased, moves, 0
    for i in range(erased):
        if not job.movers[i]:
            job.movers[moves] = size + i
            moves += 1
    run(move_task, job, pieces(moves, CHUNK), threads_for(work_for(job.table, moves)))
    job.table.size = size


cdef void move_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Erase* job = <Erase*>context
    cdef const Table* table = job.table
    cdef const uint32_t* holes = job.holes + task * CHUNK
    cdef const uint32_t* movers = job.movers + task * CHUNK
    cdef Py_ssize_t i, c, ahead, n = min(<Py_ssize_t>CHUNK, job.moves - task * CHUNK)
    cdef uint64_t hashes[CHUNK]
    cdef Bucket* bucket
    cdef Matrix column
    for i in range(n):
        hashes[i] = hash_of(table.index.seed, keys_of(table)[movers[i]])
    for i in range(n):
        prefetch(home(&table.index, hashes[min(i + AHEAD, n - 1)]))
        bucket = locate(&table.index, hashes[i])
        bucket.slots[lowest_bit(matches(bucket, hashes[i]))] = holes[i]
    for c in range(COLUMNS):
        column = table.columns[c]
        ahead = rows_ahead(column.stride)
        for i in range(n if column.stride else 0):
            prefetch_row(row_at(column, holes[min(i + ahead, n - 1)]), column.stride, True)
            copy_row(row_at(column, holes[i]), row_at(column, movers[i]), column.stride)
