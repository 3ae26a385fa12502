# The gradient of a pooled matrix, summed by key for each table.
#
# One thread takes a table, and reads its columns of the gradient where they are. That needs neither
# partitions nor a copy of the terms, and leaves the step only the distinct keys.
#
# Uses: arrays, rows/row, rows/magnitude, index/buckets, reading/pool, grouping/group,
#   joint/features


cdef struct TableSums:
    Py_ssize_t first, stop  # features
    Py_ssize_t start, count  # keys; none, if the caller is left to sum them
    Py_ssize_t groups
    bint is_left
    double largest
    # For each group.
    int64_t* keys
    int64_t* counts
    char* rows


cdef struct Sums:
    const FeatureBags* bags
    Matrix grad
    TableSums* tables
    uint32_t* group  # for each key
    uint64_t* hashes  # for each group, from its table's `start` on
    Scratch seen, terms


cdef void number_task(void* context, Py_ssize_t t, int thread) noexcept nogil:
    cdef Sums* job = <Sums*>context
    cdef TableSums table = job.tables[t]
    cdef const int64_t* keys = job.bags.keys + table.start
    cdef uint64_t* hashes = job.hashes + table.start
    cdef uint32_t* seen = <uint32_t*>share_of(job.seen, thread)
    cdef uint64_t seed = PROCESS_SEED
    cdef Py_ssize_t i, n, expected, done = 0, groups = 0, size = 0
    while done < table.count:
        n = min(<Py_ssize_t>CHUNK, table.count - done)
        if size < 3 * (groups + n):  # most keys may be repeats, so the table starts small
            expected = max(groups * table.count // max(done, 1), 2 * groups) + n
            size = hash_table_size(min(expected, table.count))
            memset(seen, 0xFF, size * sizeof(uint32_t))
            number_groups(hashes, 0, groups, seen, size, NULL)
        for i in range(n):
            hashes[groups + i] = hash_of(seed, keys[done + i])
        groups = number_groups(hashes, groups, n, seen, size, job.group + table.start + done)
        done += n
    job.tables[t].groups = groups


cdef inline void take_mean(
    const FeatureBags* bags, Py_ssize_t f, Py_ssize_t bag, real* term
) noexcept nogil:
    cdef const Feature* feature = &bags.features[f]
    cdef const int64_t* offsets = offsets_of(bags, f)
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(offsets[bag], offsets[bag + 1]):
        if not (feature.has_padding and bags.keys[i] == feature.padding_key):
            total += (<real*>bags.weights)[i] if bags.weights else 1
    for i in range(feature.width):
        term[i] /= <real>total or <real>INFINITY  # which keeps a NaN, for the step to refuse


cdef inline void add_bags(
    const Sums* job, TableSums table, Py_ssize_t f, real* mean, Py_ssize_t width
) noexcept nogil:
    cdef const int64_t* offsets = offsets_of(job.bags, f)
    cdef const real* weights = <const real*>job.bags.weights
    cdef const uint32_t* group = job.group
    cdef bint is_mean = job.bags.features[f].pooling == MEAN
    cdef Matrix grad = job.grad
    cdef Py_ssize_t bag, i, samples = job.bags.samples
    cdef real* sums = <real*>table.rows
    cdef real* term
    grad.data += job.bags.features[f].column * sizeof(real)
    for bag in range(samples):
        prefetch_row(row_at(grad, min(bag + 24, samples - 1)), width * sizeof(real), FAR)
        term = <real*>row_at(grad, bag)
        if is_mean:
            copy_row(mean, term, width * sizeof(real))
            take_mean(job.bags, f, bag, term := mean)
        for i in range(offsets[bag], offsets[bag + 1]):
            add_row(sums + group[i] * width, term, weights[i] if weights else <real>1, width)
            table.counts[group[i]] += 1


cdef void sum_task(void* context, Py_ssize_t t, int thread) noexcept nogil:
    cdef const Sums* job = <Sums*>context
    cdef TableSums table = job.tables[t]
    cdef Py_ssize_t f, g, width = job.bags.features[table.first].width
    cdef Element element = FLOAT32 if job.bags.itemsize == 4 else FLOAT64
    cdef const uint64_t* hashes = job.hashes + table.start
    cdef float* mean = <float*>share_of(job.terms, thread)
    cdef uint64_t seed = PROCESS_SEED
    for g in range(table.groups):
        table.keys[g], table.counts[g] = key_of(seed, hashes[g]), 0
    memset(table.rows, 0, table.groups * width * job.bags.itemsize)
    for f in range(table.first, table.stop if table.count else 0):
        if element == FLOAT64:
            add_bags(job, table, f, <double*>mean, width)
        elif width == 8:  # as in `gather_rows`
            add_bags(job, table, f, mean, 8)
        elif width == 16:
            add_bags(job, table, f, mean, 16)
        elif width == 32:
            add_bags(job, table, f, mean, 32)
        else:
            add_bags(job, table, f, mean, width)
    job.tables[t].largest = magnitude(table.rows, table.groups * width, element)


cdef Py_ssize_t list_tables(Sums* job, int threads) noexcept:
    """Returns the most keys that a table has."""
    cdef const FeatureBags* bags = job.bags
    cdef TableSums* table
    cdef Py_ssize_t f, most = 0
    for f in range(bags.n):
        table = &job.tables[bags.features[f].table]
        if f == 0 or bags.features[f].table != bags.features[f - 1].table:
            table.first, table.start, table.is_left = f, offsets_of(bags, f)[0], False
        table.stop, table.count = f + 1, offsets_of(bags, f)[bags.samples] - table.start
        # A step that threads share takes about three times the work.
        table.is_left |= bags.features[f].pooling == MAX or table.count * threads > 3 * bags.total
        table.is_left |= table.count > MAX_BATCH
    for f in range(bags.features[bags.n - 1].table + 1):
        job.tables[f].count *= not job.tables[f].is_left
        most = max(most, job.tables[f].count)
    return most


def sum_by_table(Features features not None, cnp.ndarray grad not None):
    """For each table, a summed Gradient.

    It is None where a feature takes a maximum, or the table has too many keys for one thread.
    """
    cdef const FeatureBags* bags = &features.bags
    cdef Py_ssize_t t, width, nbytes = 0, n = bags.features[bags.n - 1].table + 1
    cdef Py_ssize_t keys = len(features.keep()), row = cnp.PyArray_DIM(grad, 1)
    cdef Py_ssize_t work = keys * (LINE + row * bags.itemsize // bags.n)
    cdef int threads = threads_for(work)
    cdef Sums job
    cdef Scratch arrays
    cdef TableSums* table
    grad = as_matrix(grad)
    _memory = new_scratch(&arrays, n * sizeof(TableSums) + 12 * keys + 3 * LINE, 1)
    job.bags, job.grad = bags, matrix_of(grad)
    job.tables = <TableSums*>bump_allocate(&arrays.data, n * sizeof(TableSums))
    job.group = <uint32_t*>bump_allocate(&arrays.data, 4 * keys)
    job.hashes = <uint64_t*>bump_allocate(&arrays.data, 8 * keys)
    _seen = new_scratch(&job.seen, 4 * hash_table_size(list_tables(&job, threads)), threads)
    _terms = new_scratch(&job.terms, row * bags.itemsize, threads)
    run_without_gil(number_task, &job, n, threads, work)
    for t in range(n):
        width = bags.features[job.tables[t].first].width
        nbytes += job.tables[t].groups * (16 + width * bags.itemsize) + 2 * LINE
    memory = new_scratch(&arrays, nbytes, 1)
    for t in range(n):
        table, width = &job.tables[t], bags.features[job.tables[t].first].width
        table.rows = <char*>bump_allocate(&arrays.data, table.groups * width * bags.itemsize)
        table.keys = <int64_t*>bump_allocate(&arrays.data, 16 * table.groups)
        table.counts = table.keys + table.groups
    run_without_gil(sum_task, &job, n, threads, work)
    return [as_gradient(&job.tables[t], features, memory) for t in range(n)]


cdef as_gradient(const TableSums* table, Features features, memory):
    if table.is_left:
        return None
    cdef Py_ssize_t width = features.bags.features[table.first].width
    keys = view_of(memory, table.keys, table.groups, -1, INT64)
    counts = view_of(memory, table.counts, table.groups, -1, INT64)
    rows = view_of(memory, table.rows, table.groups, width, features.dtype)
    return new_tuple(Gradient, (keys, rows, None, None, counts, table.largest, True))
