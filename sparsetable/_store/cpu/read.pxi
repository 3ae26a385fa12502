# Finding keys and copying their rows out.

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset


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


cdef inline Py_ssize_t chunk_for(Py_ssize_t nbytes) noexcept nogil:
    """Keys in one task: fewer if rows are long, so that a small batch of them is still shared."""
    return CHUNK if nbytes <= 256 else max(4, CHUNK * 256 // nbytes)


cdef inline Row read_row(const Table* table) noexcept nogil:
    return widened(table.row) if table.learns else table.row


cdef void find_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Read* job = <Read*>context
    cdef int64_t own[CHUNK]
    cdef Py_ssize_t i, start = task * job.chunk, n = min(job.chunk, job.n - start)
    cdef int64_t* slots = job.slots + start if job.slots else &own[0]
    cdef uint8_t* found = job.found
    find_keys(&job.table.index, job.keys + start, n, job.table.size, slots)
    if found:
        for i in range(n):
            found[start + i] = slots[i] >= 0
    if job.rows:
        read_rows(job, start, slots, n)


cdef inline void read_rows(
    Read* job, Py_ssize_t start, const int64_t* slots, Py_ssize_t n
) noexcept nogil:
    cdef const Table* table = job.table
    cdef Matrix values = table.columns[VALUES]
    cdef Row row = table.row
    cdef Py_ssize_t i, nbytes = read_row(table).nbytes, ahead = rows_ahead(row.nbytes)
    cdef char* to = job.rows + start * nbytes
    for i in range(min(n, ahead)):
        prefetch_row(row_at(values, max(slots[i], 0)), row.nbytes, False)
    for i in range(n):
        if i + ahead < n:
            prefetch_row(row_at(values, max(slots[i + ahead], 0)), row.nbytes, False)
        if slots[i] < 0:
            read_absent(job, job.keys[start + i], to, nbytes)
        elif nbytes == row.nbytes:
            copy_row(to, row_at(values, slots[i]), nbytes)
        else:
            load_row(to, row_at(values, slots[i]), row)
        to += nbytes


cdef void read_absent(Read* job, int64_t key, char* to, Py_ssize_t nbytes) noexcept nogil:
    if job.missing == ZEROS or is_padding(job.table, key):
        memset(to, 0, nbytes)
    elif job.missing == FIRST_VALUE:
        first_row(job.table, key, to, job.table.learns)
    elif not job.lacking:
        job.lacking = True
