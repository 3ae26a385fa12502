# Pooling in its usual form: sums and means of float32 rows, without weights.
#
# It gives the bits of `pool_range` in fewer instructions for each key and bag.
#
# Uses: arrays, rows/row, index/buckets, table, reading/read, reading/pool


cdef enum:
    SPAN = 1024  # the most keys, and bags, that are pooled at a time
    UNSHARED = 640 << 10  # less work is done before a second thread would repay its start


cdef inline bint is_plain_sum(const Pool* pool) noexcept nogil:
    cdef const Table* table = pool.read.table
    cdef bint divides_by_length = pool.pooling == MEAN and not table.has_padding
    return (
        read_row(table).element == FLOAT32 and not pool.weights
        and (table.row.width % 4 == 0 or table.row.width < 4)
        and (pool.pooling == SUM or divides_by_length)
    )


cdef inline bint sums_in_place(const Pool* pool, Py_ssize_t longest) noexcept nogil:
    """Whether `pool_spans` can take the table's own rows, and bags average at most `longest`.

    Long bags in a large table wait for memory, and `pool_range` looks further ahead.
    """
    cdef const Table* table = pool.read.table
    return (
        is_plain_sum(pool) and table.row.element == FLOAT32 and not table.has_padding
        and pool.read.n <= longest * pool.bags
    )


cdef void plain_sum_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Pool* job = <Pool*>context
    cdef Py_ssize_t start = first_bag(job, task), stop = first_bag(job, task + 1)
    pool_spans(job, start, stop, share_of(job.scratch, thread), NULL, False)


cdef void pool_spans(
    Pool* pool, Py_ssize_t start, Py_ssize_t stop, char* spare, const uint32_t* numbers,
    bint streams,
) noexcept nogil:
    """Given `numbers`, key i has row numbers[i] of `spare`.

    With `streams`, results may go past the caches, and the caller must call `end_streams`.
    """
    cdef const int64_t* offsets = pool.offsets
    cdef char* rows[SPAN + AHEAD]
    cdef Py_ssize_t i, n, end, most = min(<Py_ssize_t>SPAN, pool.read.chunk)
    cdef uint32_t nbytes = read_row(pool.read.table).nbytes
    # Where keys repeat that often, few wait for memory, and prefetches would only slow the others.
    cdef bint is_cached = numbers or 4 * pool.read.table.size <= min(pool.read.n, 8 * CHUNK)
    cdef Py_ssize_t first = offsets[start]
    while start < stop:
        end = span_end(offsets, start, min(start + SPAN, stop), most)
        n = min(offsets[end] - first, most)
        if numbers:
            for i in range(n):
                rows[i] = spare + <uint64_t>numbers[first + i] * nbytes
        else:
            point_at_rows(&pool.read, pool.read.keys + first, n, spare, rows, is_cached)
        for i in range(0 if is_cached else AHEAD):
            rows[n + i] = spare
        if n == offsets[end] - offsets[start]:
            sum_bags(pool, start, end, rows, is_cached, streams)
        else:
            add_to_long_bag(pool, start, first, n, rows)
        first += n
        start = end if first == offsets[end] else start


cdef inline Py_ssize_t span_end(
    const int64_t* offsets, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t keys
) noexcept nogil:
    """The end of the bags from `start` on that have at most `keys`; or of one longer bag."""
    cdef Py_ssize_t middle, end = start + 1
    if offsets[stop] - offsets[start] <= keys:
        return stop
    while end < stop:
        middle = (end + stop + 1) // 2
        if offsets[middle] - offsets[start] <= keys:
            end = middle
        else:
            stop = middle - 1
    return end


cdef void add_to_long_bag(
    const Pool* pool, Py_ssize_t bag, Py_ssize_t first, Py_ssize_t n, char** rows
) noexcept nogil:
    """Add the `rows` of its `n` keys from `first` on."""
    cdef Py_ssize_t i, width = pool.read.table.row.width
    cdef float* to = <float*>row_at(pool.out, bag)
    if first == pool.offsets[bag]:
        zero_row(to, width)
    for i in range(n):
        prefetch_row(rows[min(i + rows_ahead(4 * width), n - 1)], 4 * width, FAR)
        add_row(to, <float*>rows[i], 1, width)
    if pool.pooling == MEAN and first + n == pool.offsets[bag + 1]:
        divide(to, <float>(pool.offsets[bag + 1] - pool.offsets[bag]), width)


cdef void point_at_rows(
    Read* read, const int64_t* keys, Py_ssize_t n, char* spare, char** rows, bint is_cached
) noexcept nogil:
    """As `find_rows`. Only the keys that are not in their home buckets take the whole search."""
    cdef const Table* table = read.table
    cdef Index index = table.index
    cdef uint64_t hashes[SPAN]
    cdef Bucket* homes[SPAN + AHEAD]
    cdef uint32_t places[SPAN]
    cdef Py_ssize_t i, others, nbytes = table.row.nbytes
    for i in range(n):
        hashes[i] = hash_of(index.seed, keys[i])
    find_homes(index, hashes, n, homes)
    for i in range(n // 8):
        prefetch(keys + n + 8 * i)
    if is_cached:  # each is compiled by itself
        others = look_at_homes(table, hashes, homes, n, rows, places, True)
    else:
        others = look_at_homes(table, hashes, homes, n, rows, places, False)
    if not others:
        return
    cdef int64_t* rest = <int64_t*>hashes
    cdef int64_t* slots = <int64_t*>homes
    for i in range(others):
        rest[i] = keys[places[i]]
    find_keys(&index, rest, others, table.size, slots)
    read_absent(read, rest, slots, others, spare)
    for i in range(others):
        rows[places[i]] = cell(table, VALUES, slots[i]) if slots[i] >= 0 else spare + i * nbytes


cdef inline Py_ssize_t look_at_homes(
    const Table* table, const uint64_t* hashes, Bucket** homes, Py_ssize_t n, char** rows,
    uint32_t* places, bint is_cached,
) noexcept nogil:
    """Point at the rows, and list the `places` of keys that are not found. Returns how many."""
    cdef Matrix values = table.columns[VALUES]
    cdef const Bucket* bucket
    cdef uint32_t entry, size = table.size, stride = values.stride
    cdef int32_t beyond[SPAN]  # how far past the entries in use the first match is
    cdef uint8_t is_other[SPAN + LINE]
    cdef Py_ssize_t i, ahead = min(n, <Py_ssize_t>AHEAD)
    cdef uint32_t* slots = places
    for i in range(0 if is_cached else ahead):
        homes[n + i] = homes[0]
        prefetch(homes[i])
    for i in range(n):  # whatever vectorises is left to the next loop
        if not is_cached:
            prefetch(homes[i + ahead])
        bucket = homes[i]
        entry = lowest_bit(match_five(bucket.hashes, hashes[i]) | 1 << ENTRIES)
        slots[i] = (&bucket.slots[0])[entry]  # past the last one is still in the bucket
        beyond[i] = entry - bucket.count
    for i in range(n):
        rows[i] = values.data + <uint64_t>slots[i] * stride
        is_other[i] = (beyond[i] >= 0) | (slots[i] >= size)  # a mapped index may be damaged
    return list_flagged(is_other, n, places)


cdef void sum_bags(
    const Pool* pool, Py_ssize_t start, Py_ssize_t stop, char** rows, bint is_cached, bint streams
) noexcept nogil:
    """The width is cut into pieces that the loop is compiled for, so sums stay in registers."""
    cdef Py_ssize_t at = 0, width = pool.read.table.row.width
    while at < width:
        if width - at >= 64:
            at += sum_columns(pool, start, stop, rows, at, 64, is_cached, streams)
        elif width - at >= 32:
            at += sum_columns(pool, start, stop, rows, at, 32, is_cached, streams)
        elif width - at >= 16:
            at += sum_columns(pool, start, stop, rows, at, 16, is_cached, streams)
        elif width - at >= 8:
            at += sum_columns(pool, start, stop, rows, at, 8, is_cached, False)
        elif width - at >= 4:
            at += sum_columns(pool, start, stop, rows, at, 4, is_cached, False)
        elif width - at >= 2:
            at += sum_columns(pool, start, stop, rows, at, 2, is_cached, False)
        else:
            at += sum_columns(pool, start, stop, rows, at, 1, is_cached, False)


cdef inline void prefetch_piece(
    const char* row, Py_ssize_t at, Py_ssize_t width, Py_ssize_t uneven
) noexcept nogil:
    """Or with its first piece, all the `uneven` bytes of a row whose pieces straddle lines."""
    cdef Py_ssize_t j
    if not uneven:
        for j in range(pieces(width, 16)):
            prefetch_far(row + 4 * at + LINE * j)
    elif not at:
        prefetch_row(row, uneven, FAR)


cdef inline Py_ssize_t sum_columns(
    const Pool* pool, Py_ssize_t start, Py_ssize_t stop, char** rows, Py_ssize_t at,
    Py_ssize_t width, bint is_cached, bint streams,
) noexcept nogil:
    """Returns `width`."""
    cdef const int64_t* offsets = pool.offsets
    cdef Matrix out = Matrix(pool.out.data + 4 * at, pool.out.stride)
    cdef bint is_mean = pool.pooling == MEAN
    cdef Py_ssize_t bag, i, j, ahead = 48 if width <= 16 else 24, later = rows_ahead(4 * width)
    cdef Py_ssize_t nbytes = 4 * pool.read.table.row.width
    cdef Py_ssize_t uneven = nbytes if nbytes % LINE and nbytes != 4 * width else 0
    cdef float own[64]
    for i in range(0 if is_cached else min(later, offsets[stop] - offsets[start])):
        prefetch_piece(rows[i], at, width, uneven)
    rows -= offsets[start]
    streams &= (<size_t>out.data | out.stride) % LINE == 0
    for bag in range(start, stop):
        zero_row(own, width)
        if is_cached:
            for i in range(offsets[bag], offsets[bag + 1]):
                add_row(own, <float*>rows[i] + at, 1, width)
        else:
            for i in range(offsets[bag], offsets[bag + 1]):
                prefetch_piece(rows[i + later], at, width, uneven)
                add_row(own, <float*>rows[i] + at, 1, width)
        if is_mean:
            divide(own, <float>(offsets[bag + 1] - offsets[bag]), width)
        if streams:
            for j in range(width // 16):
                stream_line(<float*>row_at(out, bag) + 16 * j, own + 16 * j)
        else:
            prefetch_row(row_at(out, bag + ahead), 4 * width, FAR)
            memcpy(row_at(out, bag), own, 4 * width)
    return width
