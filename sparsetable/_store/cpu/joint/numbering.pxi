# Numbering each table's distinct keys, in order of first appearance.
#
# One thread takes a table. The forward pass then reads each distinct row once, the backward pass
# sums by the numbers, and the step has nothing left to group.
#
# Uses: arrays, index/buckets, reading/pool, grouping/group, joint/bags


cdef enum:
    RUN = 256  # keys that are numbered at a time


cdef struct TableKeys:
    Py_ssize_t first, stop  # features
    Py_ssize_t start, count  # keys; none, if the caller is left to sum them
    Py_ssize_t groups
    bint is_left


cdef struct Numbering:
    const FeatureBags* bags
    const Source* sources
    TableKeys* tables  # or NULL, until the keys are numbered
    uint32_t* numbers  # each key's group
    int64_t* keys  # each group's key, from its table's `start` on
    Scratch seen


cdef Py_ssize_t list_tables(Numbering* job, int threads) noexcept:
    """Returns the most keys that a table has."""
    cdef const FeatureBags* bags = job.bags
    cdef TableKeys* table
    cdef Py_ssize_t f, most = 0
    for f in range(bags.n):
        table = &job.tables[bags.features[f].table]
        if f == 0 or bags.features[f].table != bags.features[f - 1].table:
            table.first, table.start, table.is_left = f, offsets_of(bags, f)[0], False
        table.stop, table.count = f + 1, offsets_of(bags, f)[bags.samples] - table.start
        # A step that threads share takes about three times the work.
        table.is_left |= bags.features[f].pooling == MAX or table.count * threads > 3 * bags.total
        table.is_left |= table.count > MAX_BATCH
    for f in range(table_count(bags)):
        job.tables[f].count *= not job.tables[f].is_left
        most = max(most, job.tables[f].count)
    return most


cdef inline Py_ssize_t number_repeats(
    const int64_t* keys, Py_ssize_t n, uint64_t* hashes, uint32_t groups, uint32_t* seen,
    uint64_t size, uint32_t* group,
) noexcept nogil:
    """As `number_groups`, for a run of keys that are mostly known.

    A first pass numbers those that are at their place in `seen`. It leaves that as it is, so no key
    waits for the one before it.
    """
    cdef uint64_t given[RUN]
    cdef uint64_t homes[RUN]
    cdef uint64_t found[RUN]
    cdef uint32_t places[RUN]
    cdef uint32_t numbers[RUN]
    cdef uint8_t is_other[RUN + LINE]
    cdef uint64_t seed = PROCESS_SEED
    cdef int shift = 64 - count_bits(size - 1)
    cdef Py_ssize_t i, others
    cdef uint32_t g
    for i in range(n):
        given[i] = hash_of(seed, keys[i])
        homes[i] = given[i] * seed >> shift
    for i in range(n // 8):
        prefetch(keys + 2 * RUN + 8 * i)
    for i in range(n):
        g = seen[homes[i]]
        group[i] = g = g & ~(<int32_t>g >> 31)  # an empty place points at the first group
        found[i] = hashes[g]
    for i in range(n):
        is_other[i] = found[i] != given[i]
    others = list_flagged(is_other, n, places)
    for i in range(others):
        hashes[groups + i] = given[places[i]]
    groups = number_groups(hashes, groups, others, seen, size, numbers)
    for i in range(others):
        group[places[i]] = numbers[i]
    return groups


cdef void number_task(void* context, Py_ssize_t t, int thread) noexcept nogil:
    cdef Numbering* job = <Numbering*>context
    cdef TableKeys table = job.tables[t]
    cdef const int64_t* keys
    cdef uint64_t* hashes = <uint64_t*>job.keys + table.start
    cdef uint32_t* seen = <uint32_t*>share_of(job.seen, thread)
    cdef uint64_t seed = PROCESS_SEED
    cdef Py_ssize_t f, i, n, end, expected, before, at = table.start, groups = 0, size = 0
    cdef bint repeats = False
    for f in range(table.first, table.stop if table.count else 0):
        keys, end = keys_for(job.bags, &job.sources[f]), at + job.sources[f].count
        while at < end:
            n, before = min(<Py_ssize_t>RUN if groups else RUN // 4, end - at), groups
            if size < 3 * (groups + n):  # most keys may be repeats, so the table starts small
                expected = max(groups * table.count // max(at - table.start, 1), 2 * groups)
                size = hash_table_size(min(expected + CHUNK, table.count))
                memset(seen, 0xFF, size * sizeof(uint32_t))
                number_groups(hashes, 0, groups, seen, size, NULL)
            if repeats:
                groups = number_repeats(keys + at, n, hashes, groups, seen, size, job.numbers + at)
            else:
                for i in range(n):
                    hashes[groups + i] = hash_of(seed, keys[at + i])
                groups = number_groups(hashes, groups, n, seen, size, job.numbers + at)
            at, repeats = at + n, 2 * (groups - before) < n
    for i in range(groups):
        hashes[i] = key_of(seed, hashes[i])
    job.tables[t].groups = groups
