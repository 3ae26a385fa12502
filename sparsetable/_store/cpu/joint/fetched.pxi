# Pooling many features whose rows other ranks hold.
#
# The keys are numbered once, for the forward pass and the backward pass alike. Only the distinct
# ones are divided among their owners, and the bags are summed by number from the rows that come.
#
# Uses: arrays, rows/row, table, reading/pool, reading/plain_sums, grouping/route, joint/bags,
#   joint/numbering, joint/pool, joint/features


cdef struct FetchedTable:
    Table form  # of its rows
    int64_t* groups  # the number of each key that was sent, owner by owner
    int64_t* counts  # for each owner
    char** rows  # from each owner


cdef struct PoolFetched:
    Numbering numbering
    FetchedTable* tables
    Pool* pools  # for each feature
    Py_ssize_t owners
    bint streams
    Scratch rows


cdef void pool_fetched_task(void* context, Py_ssize_t t, int thread) noexcept nogil:
    cdef const PoolFetched* job = <PoolFetched*>context
    cdef const FetchedTable* table = &job.tables[t]
    cdef const int64_t* groups = table.groups
    cdef char* rows = share_of(job.rows, thread)
    cdef Py_ssize_t i, owner, nbytes = table.form.row.nbytes
    for owner in range(job.owners):
        for i in range(table.counts[owner]):
            copy_row(rows + groups[i] * nbytes, table.rows[owner] + i * nbytes, nbytes)
        groups += table.counts[owner]
    for i in range(job.numbering.tables[t].first, job.numbering.tables[t].stop):
        pool_spans(&job.pools[i], 0, job.pools[i].bags, rows, job.numbering.numbers, job.streams)
    if job.streams:
        end_streams()


@cython.final
cdef class RoutedFeatures:
    """`keys` has each table's distinct ones, owner by owner.

    It is None unless every feature is a plain sum, and every table is numbered.
    """

    cdef PoolFetched job
    cdef list memory  # what that points into
    cdef readonly list keys

    def __cinit__(self, Features features not None, uint32_t owners):
        cdef const FeatureBags* bags = &features.bags
        cdef Py_ssize_t t, n = table_count(bags), groups = 0
        cdef Scratch arrays
        self.memory = [features, np.zeros(n * sizeof(FetchedTable) + bags.n * sizeof(Pool), BYTE)]
        self.job.tables, self.job.owners = <FetchedTable*>data_of(self.memory[1]), owners
        self.job.pools = <Pool*>(self.job.tables + n)
        if not self.are_plain_sums(bags, features.dtype):
            return
        features.number()
        self.job.numbering = features.numbering
        for t in range(n):
            if self.job.numbering.tables[t].is_left:
                return
            groups += self.job.numbering.tables[t].groups
        self.memory.append(new_scratch(&arrays, 8 * groups + n * (16 * owners + 3 * LINE), 1))
        self.keys = [self.route(t, &arrays.data) for t in range(n)]

    cdef bint are_plain_sums(self, const FeatureBags* bags, cnp.dtype dtype) except -1:
        cdef Feature feature
        cdef Table* form
        cdef Pool* pool
        cdef Py_ssize_t f
        for f in range(bags.n):
            feature, pool = bags.features[f], &self.job.pools[f]
            form = &self.job.tables[feature.table].form
            form.row, form.has_padding = row_of(dtype, feature.width), feature.has_padding
            pool.read.table, pool.read.chunk, pool.pooling = form, CHUNK, <Pooling>feature.pooling
            pool.bags, pool.offsets, pool.weights = bags.samples, offsets_of(bags, f), bags.weights
            if not is_plain_sum(pool):
                return False
        return True

    cdef list route(self, Py_ssize_t t, char** memory):
        cdef FetchedTable* table = &self.job.tables[t]
        cdef const int64_t* keys = self.job.numbering.keys + self.job.numbering.tables[t].start
        cdef Py_ssize_t i, n = self.job.numbering.tables[t].groups, owners = self.job.owners
        cdef cnp.ndarray sent = new_rows(n, (), INT64)
        cdef int64_t* to = integers_of(sent)
        table.groups = <int64_t*>bump_allocate(memory, 8 * n)
        table.counts = <int64_t*>bump_allocate(memory, 8 * owners)
        table.rows = <char**>bump_allocate(memory, 8 * owners)
        ends = sort_by_owner(keys, n, owners, to)
        for i in range(n):
            table.groups[to[i]] = i
        for i in range(n):
            to[i] = keys[table.groups[i]]
        for i in range(owners):
            table.counts[i] = integers_of(ends)[i] - (integers_of(ends)[i - 1] if i else 0)
        return by_shard(sent, ends)

    def pool(self, answers, Py_ssize_t width):
        """As `Features.pool`. `answers` has each owner's contiguous rows, table by table."""
        cdef PoolFetched job = self.job
        cdef const FeatureBags* bags = job.numbering.bags
        cdef cnp.ndarray rows, out = new_rows(bags.samples, (width,), np.dtype(np.float32))
        cdef Py_ssize_t t, f, owner, nbytes, most = 0, n = len(self.keys)
        for t in range(n):
            nbytes = job.tables[t].form.row.nbytes
            most = max(most, job.numbering.tables[t].groups * nbytes)
            for owner in range(job.owners):
                rows = answers[owner][t]
                if cnp.PyArray_NBYTES(rows) != job.tables[t].counts[owner] * nbytes:
                    raise ValueError(f"rank {owner} sent rows of the wrong shape")
                job.tables[t].rows[owner] = cnp.PyArray_BYTES(rows)
        for f in range(bags.n):
            job.pools[f].out = matrix_of(out)
            job.pools[f].out.data += bags.features[f].column * sizeof(float)
        cdef Py_ssize_t work = cnp.PyArray_NBYTES(out) + bags.total * LINE
        cdef int threads = threads_for(work)
        job.streams = cnp.PyArray_NBYTES(out) >= STREAMED_BYTES
        _rows = new_scratch(&job.rows, most, threads)
        run_without_gil(pool_fetched_task, &job, n, threads, work)
        return out
