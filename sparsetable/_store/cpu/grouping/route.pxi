# Dividing a batch among shards, and putting their rows back in its order.
#
# The batch is grouped with a partition for each shard, so sums land in the order that they are sent
# in. All of it runs on one thread: idle OpenMP threads would spin on the cores that shards need.
#
# Uses: arrays, rows/row, rows/magnitude, index/buckets, grouping/group, grouping/sum


cdef inline uint16_t owner_of(int64_t key, uint32_t shards) noexcept nogil:
    """Evenly whatever pattern the keys have. Checkpoints depend on this hash."""
    return scale_hash(mix(key + 0x2545F4914F6CDD1DULL), shards)


def hashed_owners(cnp.ndarray keys not None, uint32_t shards):
    cdef cnp.ndarray result = new_like(keys, (), np.dtype(np.uint16))
    cdef const int64_t* key = integers_of(keys)
    cdef uint16_t* owners = <uint16_t*>data_of(result)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(keys)):
        owners[i] = owner_of(key[i], shards)
    return result


cdef cnp.ndarray sort_by_owner(const int64_t* keys, Py_ssize_t n, uint32_t shards, int64_t* places):
    """Give each key its place in a stable sort by hashed owner. Returns where each shard's end."""
    cdef cnp.ndarray result = new_rows(shards + 1, (), INT64)
    cdef int64_t* ends = integers_of(result)
    cdef Py_ssize_t i, owner
    memset(ends, 0, 8 * (shards + 1))
    for i in range(n):
        places[i] = owner_of(keys[i], shards)
    for i in range(n):
        ends[places[i] + 1] += 1
    for i in range(shards):
        ends[i + 1] += ends[i]
    for i in range(n):
        owner = places[i]
        places[i] = ends[owner]
        ends[owner] += 1
    return result


cdef list by_shard(cnp.ndarray array, cnp.ndarray ends):
    """np.split(array, ends), for a new array of one or two axes."""
    cdef Py_ssize_t p, start = 0, stop
    cdef Py_ssize_t width = cnp.PyArray_DIM(array, 1) if cnp.PyArray_NDIM(array) > 1 else -1
    cdef list parts = []
    for p in range(cnp.PyArray_SIZE(ends) - 1):
        stop, dtype = integers_of(ends)[p], (<object>array).dtype
        parts.append(view_of(array, row_at(matrix_of(array), start), stop - start, width, dtype))
        start = stop
    return parts


def number_by_owner(cnp.ndarray keys not None, uint32_t shards, cnp.ndarray places not None):
    """Each shard's distinct keys. `places` gets each key's place among those of all shards.

    Only the distinct keys are divided, so this is quicker than `group_by_owner`.
    """
    cdef Py_ssize_t i, groups, n = cnp.PyArray_SIZE(keys), size = hash_table_size(n)
    if n > MAX_BATCH:
        raise ValueError(f"one call sends at most {MAX_BATCH:,} keys, got {n:,}; split them")
    cdef Scratch arrays
    _memory = new_scratch(&arrays, 20 * n + 4 * size + 4 * LINE, 1)
    cdef uint64_t* hashes = <uint64_t*>bump_allocate(&arrays.data, 8 * n)
    cdef int64_t* order = <int64_t*>bump_allocate(&arrays.data, 8 * n)
    cdef uint32_t* group = <uint32_t*>bump_allocate(&arrays.data, 4 * n)
    cdef uint32_t* seen = <uint32_t*>bump_allocate(&arrays.data, 4 * size)
    cdef int64_t* key = integers_of(keys)
    cdef int64_t* place = integers_of(places)
    cdef uint64_t seed = PROCESS_SEED
    memset(seen, 0xFF, 4 * size)
    for i in range(n):
        hashes[i] = hash_of(seed, key[i])
    groups = number_groups(hashes, 0, n, seen, size, group)
    for i in range(groups):
        hashes[i] = key_of(seed, hashes[i])
    ends = sort_by_owner(<int64_t*>hashes, groups, shards, order)
    cdef cnp.ndarray unique = new_rows(groups, (), INT64)
    key = integers_of(unique)
    for i in range(groups):
        key[order[i]] = hashes[i]
    for i in range(n):
        place[i] = order[group[i]]
    return by_shard(unique, ends)


cdef void divide_rows(
    Matrix rows, Py_ssize_t n, Py_ssize_t width, const int64_t* places, real divisor, real* out
) noexcept nogil:
    cdef const real* row
    cdef real* to
    cdef Py_ssize_t i, j
    for i in range(n):
        row, to = <real*>row_at(rows, i), out + places[i] * width
        for j in range(width):
            to[j] = row[j] / divisor


def terms_by_owner(
    cnp.ndarray keys not None, cnp.ndarray counts not None, cnp.ndarray rows not None,
    uint32_t shards, double divisor,
):
    """The keys, the counts and `rows / divisor`, each as a list of the shards' parts."""
    rows = as_matrix(rows)
    cdef Py_ssize_t i, n = cnp.PyArray_SIZE(keys), width = cnp.PyArray_DIM(rows, 1)
    cdef cnp.ndarray own_keys = new_rows(n, (), INT64), own_counts = new_rows(n, (), INT64)
    cdef cnp.ndarray order = new_rows(n, (), INT64), out = new_rows(n, (width,), rows.dtype)
    cdef int64_t* places = integers_of(order)
    ends = sort_by_owner(integers_of(keys), n, shards, places)
    for i in range(n):
        integers_of(own_keys)[places[i]] = integers_of(keys)[i]
        integers_of(own_counts)[places[i]] = integers_of(counts)[i]
    if cnp.PyArray_ITEMSIZE(rows) == 4:
        divide_rows(matrix_of(rows), n, width, places, <float>divisor, <float*>data_of(out))
    else:
        divide_rows(matrix_of(rows), n, width, places, divisor, <double*>data_of(out))
    return by_shard(own_keys, ends), by_shard(own_counts, ends), by_shard(out, ends)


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
