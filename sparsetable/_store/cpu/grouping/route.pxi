# Dividing a batch among shards, and putting their rows back in its order.
#
# The batch is grouped with a partition for each shard, so sums land in the order that they are sent
# in. All of it runs on one thread: idle OpenMP threads would spin on the cores that shards need.
#
# Uses: arrays, rows/row, rows/magnitude, index/buckets, grouping/group, grouping/sum


def hashed_owners(cnp.ndarray keys not None, uint32_t shards):
    """Each key's shard, evenly whatever pattern the keys have. Checkpoints depend on this hash."""
    cdef cnp.ndarray result = new_like(keys, (), np.dtype(np.uint16))
    cdef const int64_t* key = integers_of(keys)
    cdef uint16_t* owners = <uint16_t*>data_of(result)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(keys)):
        owners[i] = scale_hash(mix(key[i] + 0x2545F4914F6CDD1DULL), shards)
    return result


def group_by_owner(cnp.ndarray keys not None, cnp.ndarray owners not None, Py_ssize_t shards):
    """Number the distinct keys by shard, then in order of first appearance.

    Returns each position's number; each number's key, first position and count; and where each
    shard's numbers start.
    """
    cdef GroupedKeys batch = new_batch(
        NULL, keys, None, None, 0, False, <uint16_t*>data_of(owners), shards
    )
    batch.run()
    cdef Py_ssize_t p, g, i, start
    cdef list starts = [0]
    for p in range(shards):
        starts.append(starts[p] + batch.job.part[p].groups)
    cdef cnp.ndarray places = new_like(keys, (), np.dtype(np.uint32))
    unique, first, counts = [new_rows(starts[shards], (), INT64) for _ in range(3)]
    cdef uint32_t* to = <uint32_t*>data_of(places)
    cdef int64_t* key = integers_of(unique)
    cdef int64_t* position = integers_of(first)
    cdef int64_t* count = integers_of(counts)
    cdef uint64_t seed = batch.job.seed
    cdef Partition part
    for p in range(shards):
        part, start = batch.job.part[p], starts[p]
        for g in range(part.groups):
            key[start + g] = key_of(seed, part.hashes[g])
            position[start + g], count[start + g] = part.first[g], part.counts[g]
        for i in range(part.size):
            to[part.positions[i]] = start + part.group[i]
    return places, unique, first, counts, starts


cdef struct ShardSums:
    Terms terms
    Matrix sums
    Py_ssize_t n, shards
    const int64_t* sources  # or NULL
    uint32_t* places
    const int64_t* first
    const int64_t* counts
    int64_t* starts  # three rows: where each shard's sums start, are measured to, and are zeroed to
    double bound


cdef inline void raise_bound(ShardSums* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Row row = job.terms.row
    cdef double top = magnitude(row_at(job.sums, start), (stop - start) * row.width, row.element)
    job.bound = max(job.bound, top)


cdef void shard_sums_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    """Sum in blocks, so that a row is zeroed, added to and measured while it is in cache."""
    cdef ShardSums* job = <ShardSums*>context
    cdef int64_t* measured = job.starts + job.shards + 1
    cdef int64_t* zeroed = measured + job.shards + 1
    cdef uint32_t positions[CHUNK]
    cdef uint32_t sources[CHUNK]
    cdef Py_ssize_t i, p, end, start = 0, size = chunk_for(4 * job.sums.stride)
    cdef Partition block
    block.positions, block.sources = positions, sources
    while start < job.n:
        block.size, block.group = min(size, job.n - start), job.places + start
        for i in range(block.size):
            positions[i] = start + i
            sources[i] = job.sources[start + i] if job.sources else start + i
        start += block.size
        for p in range(job.shards):
            end = measured[p]
            while end < job.starts[p + 1] and job.first[end] < start:
                end += 1
            memset(row_at(job.sums, measured[p]), 0, (end - measured[p]) * job.sums.stride)
            zeroed[p] = end
        add_terms(&job.terms, &block, job.sums.data)
        for p in range(job.shards):
            raise_bound(job, measured[p], zeroed[p])
            measured[p] = zeroed[p]
    for i in range(job.starts[job.shards] if job.n > size else 0):
        if job.counts[i] > 1:  # a later block may have added to it
            raise_bound(job, i, i + 1)


def sum_by_owner(
    cnp.ndarray rows not None, cnp.ndarray sources, cnp.ndarray weights, places, first, counts,
    list starts,
):
    """The sum of float rows for each number of `group_by_owner`, and a bound on the sums."""
    rows = as_matrix(rows)
    sums = new_rows(len(first), (cnp.PyArray_DIM(rows, 1),), rows.dtype)
    cursors = np.array(3 * starts, np.int64)
    cdef ShardSums job = ShardSums(
        terms=terms_of(rows, weights), sums=matrix_of(sums), n=len(places), shards=len(starts) - 1,
        sources=integers_of(sources), places=<uint32_t*>data_of(places), first=integers_of(first),
        counts=integers_of(counts), starts=integers_of(cursors), bound=0,
    )
    cdef PyThreadState* state = release_gil(job.n * job.sums.stride)
    run(shard_sums_task, &job, 1, 1)
    restore_gil(state)
    return sums, job.bound


def spread(
    list parts, list starts, cnp.ndarray owners not None, cnp.ndarray places not None,
    cnp.ndarray out not None,
):
    """out[:] = np.concatenate(parts)[places], for contiguous arrays."""
    cdef Py_ssize_t i, n = cnp.PyArray_SIZE(places), nbytes = cnp.PyArray_NBYTES(out) // max(n, 1)
    if not cnp.PyArray_CHKFLAGS(out, cnp.NPY_ARRAY_C_CONTIGUOUS | cnp.NPY_ARRAY_WRITEABLE):
        raise ValueError("out must be contiguous and writable")
    cdef cnp.ndarray part, memory = new_rows(len(parts), (), INT64)
    cdef char** bases = <char**>data_of(memory)  # each part's address, less its first place
    for i, part in enumerate(parts):
        size = 0 if part is None else cnp.PyArray_NBYTES(part)
        if size != (starts[i + 1] - starts[i]) * nbytes:
            raise ValueError(f"shard {i} sent rows of the wrong shape")
        bases[i] = <char*>data_of(part) - <Py_ssize_t>starts[i] * nbytes
    cdef const uint16_t* owner = <uint16_t*>data_of(owners)
    cdef const uint32_t* source = <uint32_t*>data_of(places)
    cdef char* to = <char*>data_of(out)
    cdef PyThreadState* state = release_gil(n * nbytes)
    for i in range(n):
        copy_row(to + i * nbytes, bases[owner[i]] + source[i] * nbytes, nbytes)
    restore_gil(state)
