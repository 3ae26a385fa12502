# Gathering and scattering the rows of plain arrays.
#
# Uses: arrays, rows/row, index/buckets, grouping/group


cdef struct Copy:
    Matrix source, target
    Py_ssize_t n, chunk, nbytes
    uint64_t height  # of the indexed array. Another thread may change an index after its check.
    const int64_t* index
    const Groups* groups


cdef void gather_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Copy job = (<Copy*>context)[0]
    cdef Py_ssize_t start = task * job.chunk, n = min(job.chunk, job.n - start)
    cdef Matrix to = Matrix(row_at(job.target, start), job.target.stride)
    gather_rows(to, job.source, job.height, job.index + start, n, job.nbytes)


cdef void scatter_in_order(Copy job) noexcept nogil:
    cdef Py_ssize_t i, ahead = rows_ahead(job.nbytes)
    cdef uint64_t row
    for i in range(job.n):
        prefetch_row(row_at(job.target, job.index[min(i + ahead, job.n - 1)]), job.nbytes, WRITE)
        row = job.index[i]
        if row < job.height:
            copy_row(row_at(job.target, row), row_at(job.source, i), job.nbytes)


cdef void scatter_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef Copy job = (<Copy*>context)[0]
    cdef Partition part = job.groups.part[p]
    cdef Py_ssize_t g, ahead = rows_ahead(2 * job.nbytes)
    cdef const uint32_t* last = last_positions(&part)
    cdef int64_t* targets = part.slots  # unused memory, since no table was searched
    for g in range(part.groups):
        targets[g] = key_of(job.groups.seed, part.hashes[g])
    for g in range(part.groups):
        if g + ahead < part.groups:
            prefetch_row(row_at(job.target, targets[g + ahead]), job.nbytes, WRITE)
            prefetch_row(row_at(job.source, last[g + ahead]), job.nbytes, READ)
        if <uint64_t>targets[g] < job.height:
            copy_row(row_at(job.target, targets[g]), row_at(job.source, last[g]), job.nbytes)


def copy_rows(
    cnp.ndarray source not None, cnp.ndarray index not None, cnp.ndarray target, bint gather
):
    """target[i] = source[index[i]] if `gather`, else target[index[i]] = source[i]."""
    cdef Copy job
    cdef GroupedKeys batch
    cdef PyThreadState* state
    source = as_matrix(source)
    job.n, job.index = cnp.PyArray_SIZE(index), integers_of(index)
    if target is None:
        target = new_rows(job.n, (cnp.PyArray_DIM(source, 1),), source.dtype)
    job.source, job.target = matrix_of(source), matrix_of(target)
    job.nbytes = cnp.PyArray_DIM(source, 1) * cnp.PyArray_ITEMSIZE(source)
    job.height, job.chunk = cnp.PyArray_DIM(source if gather else target, 0), chunk_for(job.nbytes)
    cdef Py_ssize_t work = job.n * (LINE + job.nbytes)
    cdef int threads = threads_for(work)
    if gather:
        state = release_gil(work)
        run(gather_task, &job, pieces(job.n, job.chunk), threads)
        restore_gil(state)
    elif threads == 1 or threads * job.nbytes <= 4 * LINE:  # grouping would cost more than it saves
        state = release_gil(work)
        scatter_in_order(job)
        restore_gil(state)
    else:
        batch = group(index, None, None, job.nbytes)
        job.groups = &batch.job
        run_parts(scatter_task, &job, job.groups)
    return target
