# Reducing each bag of keys to one row, with no array of the rows in between.
#
# Uses: arrays, rows/row, index/buckets, table, reading/read


cdef enum Pooling:
    SUM
    MEAN
    MAX


cdef dict POOLINGS = {"sum": SUM, "mean": MEAN, "max": MAX}


cdef struct Pool:
    Read read  # `rows` has one row for each bag
    const int64_t* offsets
    const void* weights
    Py_ssize_t bags, tasks
    Pooling pooling
    Scratch scratch  # a row for each key of a chunk
    int64_t* winners  # output, or NULL: for each element of a max, its key's position


cdef Py_ssize_t first_bag(const Pool* job, Py_ssize_t task) noexcept nogil:
    """Where a task starts, when each gets an equal share of keys plus bags."""
    cdef Py_ssize_t middle, low = 0, high = job.bags
    while low < high:
        middle = (low + high) // 2
        if job.offsets[middle] + middle < task * job.read.chunk:
            low = middle + 1
        else:
            high = middle
    return low


cdef void pool_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Pool* job = <Pool*>context
    cdef Py_ssize_t start = first_bag(job, task), stop = first_bag(job, task + 1)
    if job.read.table.row.element == FLOAT64:
        pool_bags(job, start, stop, <double*>share_of(job.scratch, thread))
    else:
        pool_bags(job, start, stop, <float*>share_of(job.scratch, thread))


cdef void find_rows(
    Read* job, const int64_t* keys, Py_ssize_t n, char* spare, char** rows
) noexcept nogil:
    """Point at each key's row as it is read, in the table or in `spare`. Padding gets NULL."""
    cdef const Table* table = job.table
    cdef Matrix values = table.columns[VALUES]
    cdef int64_t slots[CHUNK]
    cdef Py_ssize_t i, nbytes = read_row(table).nbytes
    cdef bint in_place = nbytes == table.row.nbytes
    find_keys(&table.index, keys, n, table.size, slots)
    if in_place:
        read_absent(job, keys, slots, n, spare)
    else:
        read_rows(job, keys, slots, n, spare)
    for i in range(n):
        rows[i] = row_at(values, slots[i]) if in_place & (slots[i] >= 0) else spare + i * nbytes
    for i in range(n if table.has_padding else 0):
        rows[i] = <char*>NULL if is_padding(table, keys[i]) else rows[i]


cdef void pool_bags(Pool* job, Py_ssize_t start, Py_ssize_t stop, real* spare) noexcept nogil:
    cdef const real* weights = <const real*>job.weights
    cdef Row row = read_row(job.read.table)
    cdef Pooling pooling = job.pooling
    cdef char* rows[CHUNK + AHEAD]
    cdef Py_ssize_t ahead = rows_ahead(row.nbytes), end = job.offsets[stop]
    cdef Py_ssize_t bag, i, j, at = 0, known = 0
    cdef real* to = <real*>job.read.rows + start * row.width
    cdef real* source
    cdef real weight
    cdef double total
    memset(to, 0, (stop - start) * row.nbytes)
    for bag in range(start, stop):
        total = 0
        for i in range(job.offsets[bag], job.offsets[bag + 1]):
            if at == known:
                at, known = 0, min(job.read.chunk, end - i)
                find_rows(&job.read, job.read.keys + i, known, <char*>spare, rows)
                for j in range(ahead):
                    rows[known + j] = <char*>to
                for j in range(min(known, ahead)):
                    prefetch_row(rows[j], row.nbytes, False)
            prefetch_row(rows[at + ahead], row.nbytes, False)
            source = <real*>rows[at]
            at += 1
            if not source:
                continue
            weight = weights[i] if weights else 1
            if pooling == MAX:
                keep_larger(job, bag, i, to, source, total == 0)
            else:
                add_row(to, source, weight, row.width)
            total += weight
        if pooling == MEAN:
            divide(to, <real>total, row.width)
        to += row.width


cdef inline void keep_larger(
    const Pool* job, Py_ssize_t bag, Py_ssize_t position, real* to, const real* source, bint first
) noexcept nogil:
    """A NaN wins, as in np.max; otherwise the first of equals."""
    cdef Py_ssize_t j, width = job.read.table.row.width
    cdef int64_t* winners = job.winners + bag * width
    if job.winners:
        for j in range(width):
            winners[j] = position if first | beats(source[j], to[j]) else winners[j]
    for j in range(width):
        to[j] = source[j] if first | beats(source[j], to[j]) else to[j]


cdef inline bint beats(real value, real best) noexcept nogil:
    return (not value <= best) & (best == best)


cdef inline void divide(real* row, real total, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width):
        row[j] = row[j] / total if total != 0 else 0


def bag_numbers(cnp.ndarray offsets not None):
    """np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))"""
    cdef const int64_t* bounds = integers_of(offsets)
    cdef Py_ssize_t bag, i, bags = cnp.PyArray_SIZE(offsets) - 1
    cdef cnp.ndarray numbers = new_rows(bounds[bags], (), INT64)
    cdef int64_t* to = integers_of(numbers)
    for bag in range(bags):
        for i in range(bounds[bag], bounds[bag + 1]):
            to[i] = bag
    return numbers
