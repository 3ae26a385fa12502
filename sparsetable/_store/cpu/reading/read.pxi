# Finding keys and copying their rows out.
#
# Uses: arrays, rows/row, index/buckets, table, rows/first_values


cdef enum Missing:
    FIRST_VALUE
    ZEROS
    KEEP  # leave the output as it is
    ERROR  # the same, and the caller raises


cdef dict MISSING = {"init": FIRST_VALUE, "zeros": ZEROS, "keep": KEEP, "error": ERROR}


cdef struct Read:
    const Table* table
    const int64_t* keys
    Py_ssize_t n, chunk
    Missing missing
    # Outputs. Each pointer may be NULL.
    int64_t* slots
    uint8_t* found
    char* rows
    bint lacking


cdef inline Row read_row(const Table* table) noexcept nogil:
    return table.row if is_half(table.row.element) and not table.learns else widened(table.row)


cdef void find_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Read* job = <Read*>context
    cdef int64_t local_slots[CHUNK]
    cdef Py_ssize_t i, start = task * job.chunk, n = min(job.chunk, job.n - start)
    cdef int64_t* slots = job.slots + start if job.slots else &local_slots[0]
    cdef uint8_t* found = job.found
    find_keys(&job.table.index, job.keys + start, n, job.table.size, slots)
    if found:
        for i in range(n):
            found[start + i] = slots[i] >= 0
    if job.rows:
        read_rows(job, job.keys + start, slots, n, job.rows + start * read_row(job.table).nbytes)


cdef inline void read_rows(
    Read* job, const int64_t* keys, const int64_t* slots, Py_ssize_t n, char* to
) noexcept nogil:
    cdef Matrix values = job.table.columns[VALUES]
    cdef Row row = job.table.row
    cdef Py_ssize_t i, nbytes = read_row(job.table).nbytes, ahead = rows_ahead(row.nbytes)
    read_absent(job, keys, slots, n, to)
    if read_row(job.table).element == row.element:
        gather_rows(Matrix(to, nbytes), values, job.table.size, slots, n, nbytes)
        return
    for i in range(-min(n, ahead), n):
        prefetch_row(row_at(values, max(slots[min(i + ahead, n - 1)], 0)), row.nbytes, READ)
        if i >= 0 and slots[i] >= 0:
            load_row(to + i * nbytes, row_at(values, slots[i]), row)


cdef void read_absent(
    Read* job, const int64_t* keys, const int64_t* slots, Py_ssize_t n, char* to
) noexcept nogil:
    """Write row i of `to` wherever keys[i] has no slot."""
    cdef const Table* table = job.table
    cdef int64_t unseen[CHUNK]
    cdef uint32_t places[CHUNK]
    cdef Py_ssize_t i, position, absent = 0, count = 0, nbytes = read_row(table).nbytes
    cdef int64_t signs = 0
    for i in range(n):
        signs |= slots[i]
    for i in range(n if signs < 0 else 0):
        places[absent] = i
        absent += slots[i] < 0
    for i in range(absent):
        position = places[i]
        if job.missing == ZEROS or is_padding(table, keys[position]):
            memset(to + position * nbytes, 0, nbytes)
        else:
            unseen[count], places[count] = keys[position], position
            count += 1
    if count and job.missing == FIRST_VALUE:
        first_rows(table, unseen, places, count, to, True)
    elif count and not job.lacking:
        job.lacking = True
