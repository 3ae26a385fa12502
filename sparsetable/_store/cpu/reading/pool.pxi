# Reducing each bag of keys to one row, with no array of the rows in between.
#
# Uses: arrays, rows/row, index/buckets, table, reading/read


cdef enum Pooling:
    SUM
    MEAN
    MAX


cdef dict POOLINGS = {"sum": SUM, "mean": MEAN, "max": MAX}


cdef struct Pool:
    Read read
    Matrix out  # a row for each bag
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
    pool_range(job, start, stop, share_of(job.scratch, thread))


cdef void pool_range(Pool* job, Py_ssize_t start, Py_ssize_t stop, char* spare) noexcept nogil:
    cdef Row row = job.read.table.row
    if row.element == FLOAT64:
        pool_bags(job, start, stop, <double*>spare, <double*>NULL, row.width, False)
    elif row.element == QINT8 and job.pooling != MAX:
        pool_floats(job, start, stop, <float*>spare, <Codes8*>NULL)
    elif row.element == QINT4 and job.pooling != MAX:
        pool_floats(job, start, stop, <float*>spare, <Codes4*>NULL)
    else:
        pool_floats(job, start, stop, <float*>spare, <float*>NULL)


cdef inline void pool_floats(
    Pool* job, Py_ssize_t start, Py_ssize_t stop, float* spare, Stored* form
) noexcept nogil:
    cdef const Table* table = job.read.table
    cdef Py_ssize_t width = table.row.width
    # Plain sums of the usual widths are compiled for them, and so stay in registers.
    cdef Py_ssize_t usual = 0 if job.pooling == MAX or job.weights or table.has_padding else width
    if usual == 1:
        pool_bags(job, start, stop, spare, form, 1, True)
    elif usual == 2:
        pool_bags(job, start, stop, spare, form, 2, True)
    elif usual == 4:
        pool_bags(job, start, stop, spare, form, 4, True)
    elif usual == 8:
        pool_bags(job, start, stop, spare, form, 8, True)
    elif usual == 16:
        pool_bags(job, start, stop, spare, form, 16, True)
    elif usual == 32:
        pool_bags(job, start, stop, spare, form, 32, True)
    elif usual == 64:
        pool_bags(job, start, stop, spare, form, 64, True)
    elif usual == 128:
        pool_bags(job, start, stop, spare, form, 128, True)
    elif usual == 256:
        pool_bags(job, start, stop, spare, form, 256, True)
    else:
        pool_bags(job, start, stop, spare, form, width, False)


cdef void find_rows(
    Read* job, const int64_t* keys, Py_ssize_t n, bint in_place, char* spare, char** rows
) noexcept nogil:
    """Point at each key's row: in the table, or as it is read in `spare`. Padding gets NULL."""
    cdef const Table* table = job.table
    cdef Matrix values = table.columns[VALUES]
    cdef int64_t slots[CHUNK]
    cdef Py_ssize_t i, nbytes = read_row(table).nbytes
    find_keys(&table.index, keys, n, table.size, slots)
    if in_place:
        read_absent(job, keys, slots, n, spare)
    else:
        read_rows(job, keys, slots, n, spare)
    for i in range(n):
        rows[i] = row_at(values, slots[i]) if in_place & (slots[i] >= 0) else spare + i * nbytes
    for i in range(n if table.has_padding else 0):
        rows[i] = <char*>NULL if is_padding(table, keys[i]) else rows[i]


cdef Py_ssize_t start_chunk(
    Pool* job, Py_ssize_t first, Py_ssize_t end, Py_ssize_t nbytes, char* spare, char** rows
) noexcept nogil:
    """Find the rows of the keys from `first` on, and prefetch the first. Returns how many.

    Rows stay in place if the caller takes their form, which is so if they have its `nbytes`.
    """
    cdef Py_ssize_t i, n = min(job.read.chunk, end - first)
    cdef bint in_place = nbytes == job.read.table.row.nbytes
    find_rows(&job.read, job.read.keys + first, n, in_place, spare, rows)
    for i in range(rows_ahead(nbytes)):
        rows[n + i] = spare
    for i in range(min(n, rows_ahead(nbytes))):
        prefetch_row(rows[i], nbytes, FAR)
    return n


cdef inline void pool_bags(
    Pool* job, Py_ssize_t start, Py_ssize_t stop, real* spare, Stored* form, Py_ssize_t width,
    bint is_plain,
) noexcept nogil:
    """Only the type of `form` matters."""
    cdef const real* weights = <const real*>job.weights
    cdef const int64_t* offsets = job.offsets
    cdef Pooling pooling = job.pooling
    cdef Matrix out = job.out
    cdef char* rows[CHUNK + AHEAD]
    cdef Py_ssize_t bag, i, begin, nbytes = width * sizeof(real)
    cdef Py_ssize_t stored = stored_bytes(form, width), ahead = rows_ahead(stored)
    cdef Py_ssize_t done = offsets[start], first = done, known = done  # `rows` are first to known
    cdef real own[256]
    cdef real* to = own
    cdef real* source
    cdef real weight
    cdef double total
    for bag in range(start, stop):
        prefetch_row(row_at(out, min(bag + 16, stop - 1)), nbytes, FAR)
        if not is_plain:
            to = <real*>row_at(out, bag)
        zero_row(to, width)
        total = offsets[bag + 1] - offsets[bag] if is_plain else 0
        while done < offsets[bag + 1]:
            if done == known:
                first = done
                known += start_chunk(job, first, offsets[stop], stored, <char*>spare, rows)
            begin, done = done, min(known, offsets[bag + 1])
            for i in range(begin, done):
                prefetch_row(rows[i - first + ahead], stored, FAR if Stored is real else READ)
                source = <real*>rows[i - first]
                if not is_plain and not source:
                    continue
                weight = weights[i] if not is_plain and weights else 1
                if not is_plain and pooling == MAX:
                    keep_larger(job, bag, i, to, source, total == 0)
                elif Stored is real or source == spare + (i - first) * width:
                    add_row(to, source, weight, width)
                else:
                    accumulate(to, <Stored*>source, weight, width)
                if not is_plain:
                    total += weight
        if is_plain:
            copy_row(row_at(out, bag), to, nbytes)
        if pooling == MEAN:
            divide(<real*>row_at(out, bag), <real>total, width)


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
