# Summing the rows of equal keys, in batch order.

from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from sparsetable._store.cpu.threads cimport Task


cdef struct Terms:
    # The key at position i adds weights[i] times its source row.
    Matrix rows
    Row row
    const void* weights  # or NULL: one


cdef Terms terms_of(cnp.ndarray rows, cnp.ndarray weights) except *:
    return Terms(
        rows=matrix_of(rows),
        row=row_of(rows.dtype, cnp.PyArray_DIM(rows, 1)),
        weights=data_of(weights),
    )


cdef void sum_typed(Terms terms, Part part, number* sums) noexcept nogil:
    cdef const number* weights = <const number*>terms.weights
    cdef Py_ssize_t i, width = terms.row.width, nbytes = terms.row.nbytes
    cdef Py_ssize_t ahead = rows_ahead(nbytes), last = part.size - 1
    for i in range(min(ahead, part.size)):
        prefetch_row(row_at(terms.rows, part.sources[i]), nbytes, False)
    memset(sums, 0, part.groups * nbytes)
    for i in range(part.size):
        prefetch_row(row_at(terms.rows, part.sources[min(i + ahead, last)]), nbytes, False)
        if weights:
            prefetch(weights + part.positions[min(i + ahead, last)])
        add_row(
            sums + part.group[i] * width,
            <number*>row_at(terms.rows, part.sources[i]),
            weights[part.positions[i]] if weights else <number>1,
            width,
        )


cdef void sum_part(const Terms* terms, const Part* part, char* sums) noexcept nogil:
    """Write a row for each of the part's groups. Half-precision terms are not taken."""
    cdef Element element = terms.row.element
    cdef Py_ssize_t i, nbytes = terms.row.nbytes
    if element == FLOAT32:
        sum_typed(terms[0], part[0], <float*>sums)
    elif element == FLOAT64:
        sum_typed(terms[0], part[0], <double*>sums)
    elif element == INT64_:
        sum_typed(terms[0], part[0], <uint64_t*>sums)
    else:
        memset(sums, 0, part.groups * nbytes)
        for i in range(part.size):
            add_integers(
                sums + part.group[i] * nbytes, row_at(terms.rows, part.sources[i]), terms.row
            )


cdef inline void add_integers(char* to, char* term, Row row) noexcept nogil:
    cdef Py_ssize_t j
    if row.element == INT64_:
        add_row(<uint64_t*>to, <uint64_t*>term, 1, row.width)
    elif row.element == INT32:
        add_row(<uint32_t*>to, <uint32_t*>term, 1, row.width)
    elif row.element == INT16:
        add_row(<uint16_t*>to, <uint16_t*>term, 1, row.width)
    elif row.element == INT8:
        add_row(<uint8_t*>to, <uint8_t*>term, 1, row.width)
    else:
        for j in range(row.width):
            to[j] = to[j] or term[j]


cdef struct Reduce:
    const Groups* groups
    Terms terms
    Scratch sums
    # Outputs, with an entry for each distinct key.
    int64_t* keys
    int64_t* counts
    Matrix rows
    const int64_t* places  # where each entry goes, or NULL: in order of first appearance


cdef void list_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef Reduce* job = <Reduce*>context
    cdef Part part = job.groups.part[p]
    cdef Py_ssize_t g, rank
    for g in range(part.groups):
        rank = part.slots[g] = new_rank(job.groups, part.first[g])
        job.keys[rank], job.counts[rank] = key_of(job.groups.seed, part.hashes[g]), part.counts[g]


cdef void reduce_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef Reduce* job = <Reduce*>context
    cdef Part part = job.groups.part[p]
    cdef char* sums = share_of(job.sums, thread)
    cdef Py_ssize_t g, nbytes = job.terms.row.nbytes, ahead = rows_ahead(nbytes)
    sum_part(&job.terms, &part, sums)
    for g in range(part.groups if job.places else 0):
        part.slots[g] = job.places[part.slots[g]]
    for g in range(part.groups):
        prefetch_row(row_at(job.rows, part.slots[min(g + ahead, part.groups - 1)]), nbytes, True)
        copy_row(row_at(job.rows, part.slots[g]), sums + g * nbytes, nbytes)


cdef void inverse_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef Reduce* job = <Reduce*>context
    cdef Part part = job.groups.part[p]
    cdef Py_ssize_t i
    for i in range(part.size):
        (<int64_t*>job.rows.data)[part.positions[i]] = part.slots[part.group[i]]


cdef void run_parts(Task task, void* job, const Groups* groups) noexcept:
    cdef PyThreadState* state = release_gil(groups.work)
    run(task, job, groups.parts, groups.threads)
    restore_gil(state)


cdef tuple list_groups(Reduce* job, Batch batch):
    cdef cnp.ndarray keys = new_rows(batch.job.absent, (), INT64)
    cdef cnp.ndarray counts = new_rows(batch.job.absent, (), INT64)
    job.groups, job.keys, job.counts = &batch.job, integers_of(keys), integers_of(counts)
    run_parts(list_task, job, job.groups)
    return keys, counts


cdef tuple in_order(keys):
    """np.argsort(keys) and np.sort(keys), for distinct keys."""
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
    cdef Batch batch = group(NULL, keys, None, counts, 0)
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
    cdef Batch batch = group(NULL, keys, sources, counts, job.terms.row.nbytes)
    unique, totals = list_groups(&job, batch)
    if sort and len(unique):
        order, unique = in_order(unique)
        totals, places = totals.take(order), inverted(order)
    sums = new_rows(len(unique), (cnp.PyArray_DIM(rows, 1),), rows.dtype)
    job.rows, job.places = matrix_of(sums), integers_of(places)
    job.sums = batch.scratch(batch.most_groups() * job.terms.row.nbytes)
    run_parts(reduce_task, &job, job.groups)
    return unique, sums, totals


def bag_numbers(cnp.ndarray offsets not None):
    """np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))"""
    cdef const int64_t* bounds = integers_of(offsets)
    cdef Py_ssize_t bag, i, bags = cnp.PyArray_SIZE(offsets) - 1
    cdef cnp.ndarray numbers = new_rows(bounds[bags], (), INT64)
    cdef int64_t* to = integers_of(numbers)
    for bag in range(bags):
        for i in range(bounds[bag], bounds[bag + 1]):
            to[i] = bag
    return numbers
