# Erasing rows. The last rows move into the holes, so slots stay dense.
#
# Uses: arrays, rows/row, index/buckets, table, grouping/group


cdef struct Erase:
    Table* table
    const Groups* groups
    int parity
    Py_ssize_t erased, moves
    int64_t* keys  # output: the keys that were erased
    # Working memory, zeroed, with an entry for each key of the batch.
    uint32_t* holes  # the freed slots below the new size
    uint32_t* movers  # the slots above it whose rows fill them


cdef void remove_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Erase* job = <Erase*>context
    cdef Index index = job.table.index
    cdef Py_ssize_t g, p = 2 * task + job.parity
    cdef Partition part = job.groups.part[p]
    cdef Bucket* upcoming
    for g in range(-min(<Py_ssize_t>AHEAD // 4, part.groups), part.groups):
        upcoming = home(&index, part.hashes[min(g + AHEAD // 4, part.groups - 1)])
        prefetch_to_write(upcoming)
        prefetch(upcoming + 1)
        prefetch(upcoming + 2)
        if g >= 0 and part.slots[g] >= 0:
            remove(&index, part.hashes[g])
    if index.jammed:
        job.table.index.jammed = True


cdef void erase_keys(Erase* job) noexcept nogil:
    cdef const Groups* groups = job.groups
    cdef Py_ssize_t i, g, size, moves = 0, erased = 0
    cdef uint32_t slot, was_erased
    cdef Partition part
    # A removal may change the next partition's segment of the index, so the even ones go first.
    cdef bint independent = job.table.index.old_size > <uint64_t>groups.parts * (LONGEST_RUN + 4)
    for i in range(2):
        job.parity = i
        run(remove_task, job, (groups.parts + 1 - i) // 2, groups.threads if independent else 1)
    # List the holes in batch order, which unlike the partitions is the same in every process.
    for i in range(groups.parts):
        part = groups.part[i]
        for g in range(part.groups):
            job.holes[part.first[g]] = part.slots[g] + 1
    for i in range(groups.n):
        slot = job.holes[i]
        job.keys[erased], job.holes[erased] = key_of(groups.seed, groups.hashes[i]), slot - 1
        erased += slot > 0
    size = job.table.size - erased
    # Of the slots past the new size, mark the erased ones; then list the others.
    for i in range(erased):
        if job.holes[i] >= size:
            job.movers[job.holes[i] - size] = True
        else:
            job.holes[moves] = job.holes[i]
            moves += 1
    job.erased, job.moves, moves = erased, moves, 0
    for i in range(erased):
        was_erased, job.movers[moves] = job.movers[i], size + i
        moves += not was_erased
    run(move_task, job, pieces(moves, CHUNK), threads_for(work_for(job.table, moves)))
    job.table.size = size
    unjam(&job.table.index, keys_of(job.table), size)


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
    for i in range(-min(<Py_ssize_t>AHEAD // 2, n), n):
        bucket = home(&table.index, hashes[min(i + AHEAD // 2, n - 1)])
        prefetch_to_write(bucket)
        prefetch(bucket + 1)
        if i >= 0 and not table.index.jammed:
            bucket = locate(&table.index, hashes[i])
            bucket.slots[lowest_bit(matches(bucket, hashes[i]))] = holes[i]
    for c in range(COLUMNS):
        column = table.columns[c]
        ahead = rows_ahead(column.stride)
        for i in range(n if column.stride else 0):
            prefetch_row(row_at(column, holes[min(i + ahead, n - 1)]), column.stride, WRITE)
            copy_row(row_at(column, holes[i]), row_at(column, movers[i]), column.stride)
