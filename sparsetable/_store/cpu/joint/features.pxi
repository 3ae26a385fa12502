# The bags of many features: copying them from the caller, and pooling them into one matrix.
#
# A task takes one feature of a block of samples, so threads share a large table as they do many.
#
# Uses: arrays, rows/row, table, reading/read, reading/pool, core


cdef struct Feature:
    # As `Features` is given them. Features that share a table are side by side.
    int64_t table, column, width, pooling, has_padding, padding_key


cdef struct Source:
    const int64_t* keys
    const int64_t* offsets  # or NULL: every bag has `length` keys
    const char* weights  # or NULL
    Py_ssize_t length, first, count, start  # it has keys[first:first + count], to go at `start`


cdef struct FeatureBags:
    const Feature* features
    Py_ssize_t n, samples, itemsize, total
    int64_t* keys  # or NULL, until they are copied
    int64_t* offsets  # samples + 1 for each feature, into all of `keys`
    char* weights  # or NULL


cdef inline int64_t* offsets_of(const FeatureBags* bags, Py_ssize_t feature) noexcept nogil:
    return bags.offsets + feature * (bags.samples + 1)


cdef struct Pack:
    FeatureBags* bags
    const Source* sources
    Py_ssize_t faulty


cdef void pack_task(void* context, Py_ssize_t f, int thread) noexcept nogil:
    cdef Pack* job = <Pack*>context
    cdef FeatureBags bags = job.bags[0]
    cdef Source source = job.sources[f]
    cdef int64_t* offsets = offsets_of(&bags, f)
    cdef Py_ssize_t i, size = bags.itemsize
    cdef int64_t signs = 0
    if source.offsets:
        for i in range(1, bags.samples):
            offsets[i] = <uint64_t>source.offsets[i] + <uint64_t>(source.start - source.first)
    else:
        for i in range(1, bags.samples):
            offsets[i] = source.start + i * source.length
    offsets[0], offsets[bags.samples] = source.start, source.start + source.count
    for i in range(bags.samples):  # the copy is checked, since the caller may change its own
        signs |= offsets[i] | <int64_t>(<uint64_t>offsets[i + 1] - <uint64_t>offsets[i])
    if signs < 0:
        job.faulty = f
    if source.weights:
        memcpy(bags.weights + source.start * size, source.weights + source.first * size,
               source.count * size)
    for i in range(source.start, source.start + source.count if bags.weights else 0):
        if not source.weights and size == 4:
            (<float*>bags.weights)[i] = 1
        elif not source.weights:
            (<double*>bags.weights)[i] = 1


cdef void copy_keys_task(void* context, Py_ssize_t f, int thread) noexcept nogil:
    cdef Pack* job = <Pack*>context
    cdef Source source = job.sources[f]
    memcpy(job.bags.keys + source.start, source.keys + source.first, 8 * source.count)


cdef struct PoolFeatures:
    Pool* pools  # for each feature
    Py_ssize_t n, samples, block
    Scratch scratch


cdef void pool_block_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef PoolFeatures* job = <PoolFeatures*>context
    cdef Py_ssize_t start = task // job.n * job.block, stop = min(start + job.block, job.samples)
    pool_range(&job.pools[task % job.n], start, stop, share_of(job.scratch, thread))


@cython.final
cdef class Features:
    """A checked copy of the bags of a batch's features. The keys are copied only by `keep`.

    `inputs` has (keys, offsets or None, weights or None) for each feature. Or it has one such for
    all, in which feature i has the `blocks[i]`th run of `samples` bags. Without offsets, the last
    axis of the keys is the bag.
    """

    cdef FeatureBags bags
    cdef Pack pack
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
            self.memory.pop()
        return self.keys

    def pool(self, list stores not None, list missing not None, Py_ssize_t width):
        """Each sample's features side by side. `stores` has each table's, and `missing` its rule.

        Returns None if a key is absent where that is an error.
        """
        cdef FeatureBags* bags = &self.bags
        cdef PoolFeatures job
        cdef Feature feature
        cdef Pool* pool
        cdef const Source* source
        cdef Py_ssize_t f, own, work = 0, most = 0, spare = 0
        cdef cnp.ndarray out = new_rows(bags.samples, (width,), self.dtype)
        cdef cnp.ndarray memory = new_rows(bags.n * sizeof(Pool), (), BYTE)
        cdef list locks = [(<Core?>store).lock for store in stores]
        job.pools = <Pool*>data_of(memory)
        for f in range(bags.n):
            feature, pool, source = bags.features[f], &job.pools[f], &self.pack.sources[f]
            pool.read.table = &(<Core>stores[feature.table]).table
            pool.read.keys = bags.keys
            if not bags.keys:
                pool.read.keys = source.keys + (source.first - source.start)
            pool.offsets, pool.weights = offsets_of(bags, f), bags.weights
            pool.read.chunk = chunk_for(pool.read.table.row.nbytes)
            pool.read.missing, pool.read.lacking = MISSING[missing[feature.table]], False
            pool.pooling = <Pooling>feature.pooling
            pool.winners = NULL
            pool.out = matrix_of(out)
            pool.out.data += feature.column * bags.itemsize
            own = work_for(pool.read.table, source.count + bags.samples)
            work, most = work + own, max(most, own)
            spare = max(spare, min(pool.read.chunk, source.count) * feature.width * bags.itemsize)
        cdef int threads = threads_for(work)
        job.n, job.samples = bags.n, bags.samples
        # Long blocks keep a table's frequent rows in cache, so only threads make them shorter.
        job.block = max(1, pieces(bags.samples, 1 + 8 * (threads - 1) * most // max(work, 1)))
        _memory = new_scratch(&job.scratch, spare, threads)
        acquire_all(locks, False)
        run_without_gil(
            pool_block_task, &job, bags.n * pieces(bags.samples, job.block), threads, work
        )
        release_all(locks, False)
        for f in range(bags.n):
            if job.pools[f].read.lacking and job.pools[f].read.missing == ERROR:
                return None
        return out
