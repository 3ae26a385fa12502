# Making rows for a batch's absent keys, and setting rows. The table has room for them already.
#
# Uses: arrays, rows/row, index/buckets, index/growth, table, rows/first_values, grouping/group


cdef enum:
    WORDS = 16  # words of Groups.is_new in one task


cdef struct Write:
    Table* table
    Groups* groups
    Matrix values  # a row for each key, or no data: then new rows get their first values
    uint8_t* is_new  # output, or NULL


cdef void add_new_keys(Write* job) noexcept nogil:
    """Give the absent keys slots in order of first appearance, rows and index entries."""
    cdef Groups* groups = job.groups
    cdef Py_ssize_t p, i, slot
    cdef Partition* part
    if not groups.absent:
        return
    keep_moving(&job.table.index, MOVES_PER_INSERT * groups.absent)
    run(new_rows_task, job, pieces(groups.n, 64 * WORDS), groups.threads)
    run(new_entries_task, job, groups.parts, groups.threads)
    for p in range(groups.parts):
        part = &groups.part[p]
        for i in range(part.spilled):
            slot = part.spills[i]
            place(&job.table.index, hash_of(groups.seed, keys_of(job.table)[slot]), slot)
    job.table.size += groups.absent
    # Making room may have changed the seed, and with it the batch's hashes.
    job.table.index.jammed |= job.table.index.seed != groups.seed
    unjam(&job.table.index, keys_of(job.table), job.table.size)


cdef void new_rows_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Write* job = <Write*>context
    cdef const Groups* groups = job.groups
    cdef const Table* table = job.table
    cdef Py_ssize_t i, k, word, start = table.size + groups.new_before[task * WORDS], slot = start
    cdef char* rows = cell(table, VALUES, start)
    cdef uint64_t bits
    for word in range(task * WORDS, min((task + 1) * WORDS, pieces(groups.n, 64))):
        bits = groups.is_new[word]
        while bits:
            i = 64 * word + lowest_bit(bits)
            bits &= bits - 1
            keys_of(table)[slot] = key_of(groups.seed, groups.hashes[i])
            if job.values.data:
                copy_row(cell(table, VALUES, slot), row_at(job.values, i), table.row.nbytes)
            if job.is_new:
                job.is_new[i] = True
            slot += 1
    if table.learns and not job.values.data:
        first_rows(table, keys_of(table) + start, NULL, slot - start, rows, False)
    elif not job.values.data:
        memset(rows, 0, (slot - start) * table.row.nbytes)
    for k in range(2):
        first_state(table, k, cell(table, STATE + k, start), slot - start)
    if table.columns[USAGE].stride:
        memset(cell(table, USAGE, start), 0, (slot - start) * sizeof(uint64_t))


cdef void new_entries_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    """Each partition fills its own segment of the index. `add_new_keys` adds what spills out."""
    cdef Write* job = <Write*>context
    cdef const Groups* groups = job.groups
    cdef Partition part = groups.part[p]
    cdef Index index = job.table.index
    cdef Bucket* end = last_bucket(&index)
    cdef Entries entries
    cdef uint32_t absent[CHUNK]
    cdef Py_ssize_t g, i, n, chunk
    if p + 1 < groups.parts:
        end = home(&index, <uint64_t>(p + 1) << (64 - groups.bits))
    for chunk in range(pieces(part.groups, CHUNK) if part.absent else 0):
        n = 0
        for g in range(chunk * CHUNK, min((chunk + 1) * CHUNK, part.groups)):
            absent[n] = g
            n += part.slots[g] < 0
        for i in range(n):
            g = absent[i]
            part.slots[g] = job.table.size + new_rank(groups, part.first[g])
            entries.hashes[i], entries.slots[i] = part.hashes[g], part.slots[g]
        find_homes(index, entries.hashes, n, entries.at)
        part.spilled += place_many(&entries, n, end, part.spills + part.spilled, False)
    groups.part[p].spilled = part.spilled


cdef void set_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    """Record the writes, and copy in each key's last row unless `new_rows_task` already did."""
    cdef Write* job = <Write*>context
    cdef const Table* table = job.table
    cdef Partition part = job.groups.part[p]
    cdef Matrix values = table.columns[VALUES]
    cdef Py_ssize_t g, n = 0, nbytes = table.row.nbytes, ahead = rows_ahead(2 * nbytes)
    cdef Py_ssize_t old_size = table.size - job.groups.absent
    if table.columns[USAGE].stride or table.columns[CHANGED].stride:
        for g in range(part.groups):
            prefetch_to_write(cell(table, USAGE, part.slots[min(g + AHEAD, part.groups - 1)]))
            record_write(table, part.slots[g], part.counts[g])
    if not job.values.data:
        return
    cdef const uint32_t* last = last_positions(&part)
    # List the n copies to make, over the front of two arrays that are not needed again.
    cdef int64_t* targets = part.slots
    cdef uint32_t* sources = part.first
    cdef bint is_needed
    for g in range(part.groups):
        is_needed = (part.slots[g] < old_size) | (last[g] != part.first[g])
        targets[n], sources[n] = part.slots[g], last[g]
        n += is_needed
    for g in range(n):
        if g + ahead < n:
            prefetch_row(row_at(values, targets[g + ahead]), nbytes, WRITE)
            prefetch_row(row_at(job.values, sources[g + ahead]), nbytes, READ)
        copy_row(row_at(values, targets[g]), row_at(job.values, sources[g]), nbytes)
