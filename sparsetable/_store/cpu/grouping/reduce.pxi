# A batch's distinct keys, with their counts and sums, as new arrays or added to a matrix.
#
# Uses: arrays, rows/row, index/buckets, grouping/group, grouping/sum


cdef struct Reduce:
    const Groups* groups
    Terms terms
    Scratch sums
    # Outputs, with an entry for each distinct key.
    int64_t* keys
    int64_t* counts
    Matrix rows
    uint64_t height  # of `rows`, if keys index it
    const int64_t* places  # where each entry goes, or NULL: in order of first appearance


cdef void list_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef Reduce* job = <Reduce*>context
    cdef Partition part = job.groups.part[p]
    cdef Py_ssize_t g, rank
    for g in range(part.groups):
        rank = part.slots[g] = new_rank(job.groups, part.first[g])
        job.keys[rank], job.counts[rank] = key_of(job.groups.seed, part.hashes[g]), part.counts[g]


cdef void reduce_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef Reduce* job = <Reduce*>context
    cdef Partition part = job.groups.part[p]
    cdef char* sums = share_of(job.sums, thread)
    cdef Py_ssize_t g, nbytes = job.terms.row.nbytes, ahead = rows_ahead(nbytes)
    sum_part(&job.terms, &part, sums)
    for g in range(part.groups if job.places else 0):
        part.slots[g] = job.places[part.slots[g]]
    for g in range(part.groups):
        prefetch_row(row_at(job.rows, part.slots[min(g + ahead, part.groups - 1)]), nbytes, WRITE)
        copy_row(row_at(job.rows, part.slots[g]), sums + g * nbytes, nbytes)


cdef void add_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef Reduce* job = <Reduce*>context
    cdef Partition part = job.groups.part[p]
    cdef char* sums = share_of(job.sums, thread)
    cdef Row row = job.terms.row
    cdef Py_ssize_t g, ahead = rows_ahead(row.nbytes)
    cdef char* to
    sum_part(&job.terms, &part, sums)
    for g in range(part.groups):
        part.slots[g] = key_of(job.groups.seed, part.hashes[g])
    for g in range(-min(ahead, part.groups), part.groups):
        to = row_at(job.rows, part.slots[min(g + ahead, part.groups - 1)])
        prefetch_row(to, row.nbytes, WRITE)
        if g < 0 or <uint64_t>part.slots[g] >= job.height:
            continue
        to = row_at(job.rows, part.slots[g])
        if row.element == FLOAT32:
            add_row(<float*>to, <float*>sums + g * row.width, 1, row.width)
        else:
            add_row(<double*>to, <double*>sums + g * row.width, 1, row.width)


cdef void inverse_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef Reduce* job = <Reduce*>context
    cdef Partition part = job.groups.part[p]
    cdef Py_ssize_t i
    for i in range(part.size):
        (<int64_t*>job.rows.data)[part.positions[i]] = part.slots[part.group[i]]


cdef tuple list_groups(Reduce* job, GroupedKeys batch):
    cdef cnp.ndarray keys = new_rows(batch.job.absent, (), INT64)
    cdef cnp.ndarray counts = new_rows(batch.job.absent, (), INT64)
    job.groups, job.keys, job.counts = &batch.job, integers_of(keys), integers_of(counts)
    run_parts(list_task, job, job.groups)
    return keys, counts


cdef tuple sort_keys(keys):
    """np.argsort(keys) and np.sort(keys), for distinct keys."""
    if len(keys) < 1024:
        order = keys.argsort()
        return order, keys.take(order)
    # Sorting words that hold a key's top bits and its position is several times quicker.
    least, bits = keys.min(), len(keys).bit_length()
    dropped = max(0, (int(keys.max()) - int(least)).bit_length() + bits - 64)
    words = (keys - least).view(np.uint64)
    words >>= dropped
    words <<= bits
    words |= np.arange(len(keys), dtype=np.uint64)
    words.sort()
    words &= (1 << <object>bits) - 1
    order = words.view(np.int64)
    ordered = keys.take(order)
    if dropped and (ordered[1:] < ordered[:len(keys) - 1]).any():
        order = np.argsort(keys)
        ordered = keys.take(order)
    return order, ordered


cdef cnp.ndarray inverted(cnp.ndarray order):
    cdef cnp.ndarray places = new_like(order, (), INT64)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(order)):
        integers_of(places)[integers_of(order)[i]] = i
    return places


def distinct(cnp.ndarray keys not None, cnp.ndarray counts=None):
    """np.unique(keys, return_inverse=True, return_counts=True), in order of first appearance."""
    cdef GroupedKeys batch = group(keys, None, counts, 0)
    cdef cnp.ndarray inverse = new_like(keys, (), INT64)
    cdef Reduce job
    unique, totals = list_groups(&job, batch)
    job.rows.data = cnp.PyArray_BYTES(inverse)
    run_parts(inverse_task, &job, job.groups)
    return unique, inverse, totals


def reduce_by_key(
    cnp.ndarray keys not None,
    cnp.ndarray rows not None,
    cnp.ndarray sources=None,
    cnp.ndarray weights=None,
    cnp.ndarray counts=None,
    bint sort=False,
):
    """The distinct keys, the sum of each one's terms, and its count."""
    cdef cnp.ndarray sums, places = None
    cdef Reduce job
    rows = as_matrix(rows)
    job.terms = terms_of(rows, weights)
    cdef GroupedKeys batch = group(keys, sources, counts, job.terms.row.nbytes)
    unique, totals = list_groups(&job, batch)
    if sort and len(unique):
        order, unique = sort_keys(unique)
        totals, places = totals.take(order), inverted(order)
    sums = new_rows(len(unique), (cnp.PyArray_DIM(rows, 1),), rows.dtype)
    job.rows, job.places = matrix_of(sums), integers_of(places)
    job.sums = batch.scratch(batch.most_groups() * job.terms.row.nbytes)
    run_parts(reduce_task, &job, job.groups)
    return unique, sums, totals


def add_by_key(cnp.ndarray keys not None, cnp.ndarray rows not None, cnp.ndarray target not None):
    """target[key] += the sum of that key's rows. Both are float32 or float64, and apart."""
    cdef Reduce job
    rows = as_matrix(rows)
    job.terms, job.rows, job.height = terms_of(rows, None), matrix_of(target), len(target)
    cdef GroupedKeys batch = group(keys, None, None, job.terms.row.nbytes)
    job.groups, job.sums = &batch.job, batch.scratch(batch.most_groups() * job.terms.row.nbytes)
    run_parts(add_task, &job, job.groups)
