# A batch of many features, as Python holds it between a forward pass and its backward pass.
#
# Uses: arrays, rows/row, table, reading/read, reading/pool, grouping/group, core, joint/bags,
#   joint/numbering, joint/pool


@cython.final
cdef class Features:
    """A checked copy of the bags of a batch's features.

    The keys are the caller's until `keep` or `number`.

    `inputs` has (keys, offsets or None, weights or None) for each feature. Or it has one such for
    all, in which feature i has the `blocks[i]`th run of `samples` bags. Without offsets, the last
    axis of the keys is the bag.
    """

    cdef FeatureBags bags
    cdef Pack pack
    cdef Numbering numbering
    cdef list memory  # what those point into
    cdef cnp.dtype dtype
    cdef cnp.ndarray keys
    cdef readonly cnp.ndarray offsets, weights
    cdef readonly Py_ssize_t samples
    cdef readonly object faulty  # the number of a feature whose offsets are wrong, or None

    def __cinit__(
        self, cnp.ndarray layout not None, cnp.dtype dtype not None, list inputs not None,
        cnp.ndarray blocks, Py_ssize_t samples,
    ):
        cdef Py_ssize_t f, size, block = 0, total = 0, n = cnp.PyArray_DIM(layout, 0)
        cdef cnp.ndarray keys, offsets, weights, memory = new_rows(n * sizeof(Source), (), BYTE)
        cdef Source* sources = <Source*>data_of(memory)
        cdef Source* source
        cdef bint has_weights = False
        self.memory, self.dtype, self.samples = [layout, memory, inputs], dtype, samples
        for f in range(n):
            keys, offsets, weights = <tuple>inputs[f if blocks is None else 0]
            source, size = &sources[f], cnp.PyArray_SIZE(keys)
            block = 0 if blocks is None else integers_of(blocks)[f]
            source.keys, source.weights = integers_of(keys), <char*>data_of(weights)
            if offsets is None:
                source.offsets = NULL
                source.length = cnp.PyArray_DIM(keys, cnp.PyArray_NDIM(keys) - 1)
                source.count = samples * source.length
                source.first = block * source.count
            else:
                source.offsets = integers_of(offsets) + block * samples
                source.first = source.offsets[0]
                source.count = <uint64_t>source.offsets[samples] - <uint64_t>source.first
                if integers_of(offsets)[0] or integers_of(offsets)[len(offsets) - 1] != size:
                    source.first = -1
            if not (0 <= source.first <= size and 0 <= source.count <= size - source.first):
                self.faulty = f
                return
            source.start, total = total, total + source.count
            has_weights |= weights is not None
        self.offsets = new_rows(n, (samples + 1,), INT64)
        self.weights = new_rows(total, (), dtype) if has_weights else None
        self.bags = FeatureBags(
            features=<Feature*>data_of(layout), n=n, samples=samples, itemsize=dtype.itemsize,
            total=total, keys=NULL, offsets=integers_of(self.offsets),
            weights=<char*>data_of(self.weights),
        )
        self.pack = Pack(bags=&self.bags, sources=sources, faulty=-1)
        size = n * samples + total * has_weights
        run_without_gil(pack_task, &self.pack, n, threads_for(8 * size), size)
        self.faulty = None if self.pack.faulty < 0 else self.pack.faulty

    def keep(self):
        """All the keys, in a copy that is read from now on."""
        cdef Py_ssize_t total = self.bags.total
        if self.keys is None:
            self.keys = new_rows(total, (), INT64)
            self.bags.keys = integers_of(self.keys)
            run_without_gil(copy_keys_task, &self.pack, self.bags.n, threads_for(8 * total), total)
        return self.keys

    cpdef number(self):
        """Find each table's distinct keys. `sum_by_table` then needs nothing of the caller's."""
        cdef Numbering job
        cdef Scratch arrays
        cdef Py_ssize_t t, n = table_count(&self.bags), total = self.bags.total
        cdef int threads = threads_for(total * LINE)
        if self.numbering.tables:
            return
        self.memory.append(new_scratch(&arrays, n * sizeof(TableKeys) + 12 * total + 3 * LINE, 1))
        job.bags, job.sources = &self.bags, self.pack.sources
        job.tables = <TableKeys*>bump_allocate(&arrays.data, n * sizeof(TableKeys))
        job.numbers = <uint32_t*>bump_allocate(&arrays.data, 4 * total)
        job.keys = <int64_t*>bump_allocate(&arrays.data, 8 * total)
        _seen = new_scratch(&job.seen, 4 * hash_table_size(list_tables(&job, threads)), threads)
        for t in range(n):
            if job.tables[t].is_left:
                self.keep()
        run_without_gil(number_task, &job, n, threads, total * LINE)
        self.numbering = job

    def pool(self, list stores not None, list missing not None, Py_ssize_t width):
        """Each sample's features side by side. `stores` has each table's, and `missing` its rule.

        Returns None if a key is absent where that is an error.
        """
        cdef FeatureBags* bags = &self.bags
        cdef PoolFeatures job
        cdef Feature feature
        cdef Pool* pool
        cdef Py_ssize_t f, count, own, work = 0, most = 0, spare = 0
        cdef cnp.ndarray out = new_rows(bags.samples, (width,), self.dtype)
        cdef cnp.ndarray memory = new_rows(bags.n * (sizeof(Pool) + sizeof(bint)), (), BYTE)
        cdef list locks = [(<Core?>store).lock for store in stores]
        job.pools = <Pool*>data_of(memory)
        job.is_gathered = <bint*>(job.pools + bags.n)
        for f in range(bags.n):
            feature, pool, count = bags.features[f], &job.pools[f], self.pack.sources[f].count
            pool.read.table = &(<Core>stores[feature.table]).table
            pool.read.keys = keys_for(bags, &self.pack.sources[f])
            pool.read.n, pool.bags = count, bags.samples
            pool.offsets, pool.weights = offsets_of(bags, f), bags.weights
            pool.read.chunk = chunk_for(pool.read.table.row.nbytes)
            pool.read.missing, pool.read.lacking = MISSING[missing[feature.table]], False
            pool.pooling = <Pooling>feature.pooling
            pool.winners = NULL
            pool.out = matrix_of(out)
            pool.out.data += feature.column * bags.itemsize
            own = work_for(pool.read.table, count + bags.samples)
            work, most = work + own, max(most, own)
            spare = max(spare, min(pool.read.chunk, count) * feature.width * bags.itemsize)
        cdef int threads = threads_for(work)
        job.bags, job.numbering = bags, self.numbering
        job.streams = cnp.PyArray_NBYTES(out) >= STREAMED_BYTES
        # Long blocks keep a table's frequent rows in cache, so only threads make them shorter.
        job.block = max(1, pieces(bags.samples, 1 + 8 * (threads - 1) * most // max(work, 1)))
        spare = max(spare, choose_gathered(&job, work // threads))
        _memory = new_scratch(&job.scratch, spare, threads)
        acquire_all(locks, False)
        if bags.total <= min(8 * bags.n, CHUNK):
            prefetch_few(&job)
        run_without_gil(
            pool_block_task, &job, bags.n * pieces(bags.samples, job.block), threads, work
        )
        release_all(locks, False)
        for f in range(bags.n):
            if job.pools[f].read.lacking and job.pools[f].read.missing == ERROR:
                return None
        return out
