# The gradient of a pooled matrix, summed by key for each table.
#
# One thread takes a table, and reads its columns of the gradient where they are. That needs neither
# partitions nor a copy of the terms, and leaves the step only the distinct keys.
#
# Uses: arrays, rows/row, rows/magnitude, reading/pool, joint/bags, joint/numbering, joint/features


cdef struct TableSums:
    double largest
    # For each group.
    int64_t* keys
    int64_t* counts
    char* rows


cdef struct Sums:
    Numbering numbering
    Matrix grad
    TableSums* tables
    Scratch terms, filled


cdef inline real mean_divisor(
    const Numbering* job, const int64_t* keys, Py_ssize_t f, Py_ssize_t bag, const real* weights
) noexcept nogil:
    """`keys` are the table's distinct ones."""
    cdef const Feature* feature = &job.bags.features[f]
    cdef const int64_t* offsets = offsets_of(job.bags, f)
    cdef double total = 0
    cdef Py_ssize_t i
    if not (weights or feature.has_padding):
        return offsets[bag + 1] - offsets[bag]
    for i in range(offsets[bag], offsets[bag + 1]):
        if not (feature.has_padding and keys[job.numbers[i]] == feature.padding_key):
            total += weights[i] if weights else 1
    return <real>total or <real>INFINITY  # which keeps a NaN, for the step to refuse


cdef inline void add_bags(
    const Sums* job, TableSums table, Py_ssize_t f, int64_t* filled, real* term, Py_ssize_t width,
    bint has_weights,
) noexcept nogil:
    """`filled` is room for a list of the bags that have keys, and `term` for a row."""
    cdef const FeatureBags* bags = job.numbering.bags
    cdef const int64_t* offsets = offsets_of(bags, f)
    cdef const real* weights = <const real*>bags.weights if has_weights else <const real*>NULL
    cdef const uint32_t* numbers = job.numbering.numbers
    cdef bint is_mean = bags.features[f].pooling == MEAN
    cdef Matrix grad = job.grad
    cdef Py_ssize_t bag, at, i, g, n = 0
    cdef Py_ssize_t nbytes = width * sizeof(real), ahead = max(8, rows_ahead(nbytes) // 3)
    cdef real* sums = <real*>table.rows
    cdef real divisor
    grad.data += bags.features[f].column * sizeof(real)
    for bag in range(bags.samples):
        filled[n] = bag
        n += offsets[bag] < offsets[bag + 1]
    for at in range(min(n, ahead)):
        prefetch_row(row_at(grad, filled[at]), nbytes, FAR)
    for at in range(n):
        prefetch_row(row_at(grad, filled[min(at + ahead, n - 1)]), nbytes, FAR)
        bag = filled[at]
        copy_row(term, row_at(grad, bag), nbytes)
        if is_mean:
            divisor = mean_divisor(&job.numbering, table.keys, f, bag, weights)
            for i in range(width):
                term[i] /= divisor
        for i in range(offsets[bag], offsets[bag + 1]):
            g = numbers[i]
            add_row(sums + g * width, term, weights[i] if weights else <real>1, width)
            table.counts[g] += 1


cdef void sum_task(void* context, Py_ssize_t t, int thread) noexcept nogil:
    cdef const Sums* job = <Sums*>context
    cdef const FeatureBags* bags = job.numbering.bags
    cdef TableKeys keys = job.numbering.tables[t]
    cdef TableSums table = job.tables[t]
    cdef Py_ssize_t f, width = bags.features[keys.first].width
    cdef Py_ssize_t usual = 0 if bags.weights else width  # as in `pool_range`
    cdef Element element = FLOAT32 if bags.itemsize == 4 else FLOAT64
    cdef char* term = share_of(job.terms, thread)
    cdef int64_t* filled = <int64_t*>share_of(job.filled, thread)
    cdef float own[64]
    memcpy(table.keys, job.numbering.keys + keys.start, 8 * keys.groups)
    memset(table.counts, 0, 8 * keys.groups)
    memset(table.rows, 0, keys.groups * width * bags.itemsize)
    for f in range(keys.first, keys.stop if keys.count else 0):
        if element == FLOAT64:
            add_bags(job, table, f, filled, <double*>term, width, True)
        elif usual == 1:
            add_bags(job, table, f, filled, <float*>own, 1, False)
        elif usual == 4:
            add_bags(job, table, f, filled, <float*>own, 4, False)
        elif usual == 8:
            add_bags(job, table, f, filled, <float*>own, 8, False)
        elif usual == 16:
            add_bags(job, table, f, filled, <float*>own, 16, False)
        elif usual == 32:
            add_bags(job, table, f, filled, <float*>own, 32, False)
        elif usual == 64:
            add_bags(job, table, f, filled, <float*>own, 64, False)
        else:
            add_bags(job, table, f, filled, <float*>term, width, True)
    job.tables[t].largest = magnitude(table.rows, keys.groups * width, element)


def sum_by_table(Features features not None, cnp.ndarray grad not None):
    """For each table, a summed Gradient.

    It is None where a feature takes a maximum, or the table has too many keys for one thread.
    """
    cdef const FeatureBags* bags = &features.bags
    cdef Py_ssize_t t, width, nbytes = 0, n = table_count(bags), row = cnp.PyArray_DIM(grad, 1)
    cdef Py_ssize_t work = bags.total * (LINE + row * bags.itemsize // bags.n)
    cdef int threads = threads_for(work)
    cdef Sums job
    cdef Scratch arrays
    cdef const TableKeys* keys
    cdef TableSums* table
    features.number()
    grad = as_matrix(grad)
    job.numbering, job.grad, keys = features.numbering, matrix_of(grad), features.numbering.tables
    _terms = new_scratch(&job.terms, row * bags.itemsize, threads)
    _filled = new_scratch(&job.filled, 8 * bags.samples, threads)
    for t in range(n):
        width = bags.features[keys[t].first].width
        nbytes += keys[t].groups * (16 + width * bags.itemsize) + 2 * LINE + sizeof(TableSums)
    memory = new_scratch(&arrays, nbytes + LINE, 1)
    job.tables = <TableSums*>bump_allocate(&arrays.data, n * sizeof(TableSums))
    for t in range(n):
        table, width = &job.tables[t], bags.features[keys[t].first].width
        table.rows = <char*>bump_allocate(&arrays.data, keys[t].groups * width * bags.itemsize)
        table.keys = <int64_t*>bump_allocate(&arrays.data, 16 * keys[t].groups)
        table.counts = table.keys + keys[t].groups
    run_without_gil(sum_task, &job, n, threads, work)
    return [as_gradient(&keys[t], &job.tables[t], features, memory) for t in range(n)]


cdef as_gradient(const TableKeys* table, const TableSums* sums, Features features, memory):
    if table.is_left:
        return None
    cdef Py_ssize_t width = features.bags.features[table.first].width
    keys = view_of(memory, sums.keys, table.groups, -1, INT64)
    counts = view_of(memory, sums.counts, table.groups, -1, INT64)
    rows = view_of(memory, sums.rows, table.groups, width, features.dtype)
    return new_tuple(Gradient, (keys, rows, None, None, counts, sums.largest, True))
