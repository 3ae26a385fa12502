# The largest magnitude in an array, from which the store proves that a step cannot overflow.
#
# Uses: arrays, rows/row


ctypedef fused Bits:  # signed, which the oldest vector instructions can compare
    int16_t
    int32_t
    int64_t


cdef inline Bits max_bits(const Bits* data, Py_ssize_t n, Bits mask) noexcept nogil:
    """(data & mask).max(initial=0). Each lane keeps its own maximum, so the loop vectorises."""
    cdef Bits maxima[LINE]
    cdef Bits top = 0
    cdef Py_ssize_t i, j, lanes = LINE // sizeof(Bits), lines = n // lanes
    for j in range(lanes):
        maxima[j] = 0
    for i in range(lines):
        for j in range(lanes):
            maxima[j] = max(maxima[j], <Bits>(data[i * lanes + j] & mask))
    for j in range(lanes):
        top = max(top, maxima[j])
    for i in range(lines * lanes, n):
        top = max(top, <Bits>(data[i] & mask))
    return top


cdef double magnitude(const void* data, Py_ssize_t n, Element element) noexcept nogil:
    """np.abs(data).max(), with infinity for a NaN. Floats order as their bits do."""
    cdef int16_t top16
    cdef int32_t top32
    cdef int64_t top64
    cdef float single
    cdef double top
    if element == FLOAT32:
        top32 = max_bits[int32_t](<const int32_t*>data, n, INT32_MAX)
        memcpy(&single, &top32, 4)
        top = single
    elif element == FLOAT64:
        top64 = max_bits[int64_t](<const int64_t*>data, n, INT64_MAX)
        memcpy(&top, &top64, 8)
    else:
        top16 = max_bits[int16_t](<const int16_t*>data, n, INT16_MAX)
        top = from_float16(top16) if element == FLOAT16 else from_bfloat16(top16)
    return top if top == top else INFINITY


cdef struct Scan:
    Matrix rows, copy  # the copy may have no data
    Row row
    Py_ssize_t n, chunk
    Scratch maxima


cdef void scan_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Scan* job = <Scan*>context
    cdef double* top = <double*>share_of(job.maxima, thread)
    cdef Py_ssize_t i, start = task * job.chunk, n = min(job.chunk, job.n - start)
    cdef Py_ssize_t width = job.row.width, nbytes = job.row.nbytes
    cdef Matrix scanned = job.copy if job.copy.data else job.rows
    if job.rows.stride == job.row.nbytes:
        n, width, nbytes = 1, n * width, n * nbytes
    for i in range(start, start + n):
        if job.copy.data:
            memcpy(row_at(job.copy, i), row_at(job.rows, i), nbytes)
        top[0] = max(top[0], magnitude(row_at(scanned, i), width, job.row.element))


def largest(cnp.ndarray rows not None):
    """np.abs(rows).max(initial=0) of a 2-D float array, with infinity for a NaN."""
    return scan(as_matrix(rows), Matrix(NULL, 0))


def copy_and_largest(cnp.ndarray rows not None):
    """A copy of such an array, and its `largest`, in one pass. A broadcast row stays so."""
    rows = as_matrix(rows)
    cdef Py_ssize_t n = cnp.PyArray_DIM(rows, 0)
    cdef Py_ssize_t stored = n if matrix_of(rows).stride else min(n, 1)
    cdef cnp.ndarray copy = new_rows(stored, (cnp.PyArray_DIM(rows, 1),), rows.dtype)
    top = scan(rows, matrix_of(copy))
    return copy if stored == n else np.broadcast_to(copy, (<object>rows).shape), top


cdef double scan(cnp.ndarray rows, Matrix copy) except -1:
    cdef Scan job
    cdef double top = 0
    job.copy = copy
    job.rows, job.row = matrix_of(rows), row_of(rows.dtype, cnp.PyArray_DIM(rows, 1))
    job.n = cnp.PyArray_DIM(rows, 0) if job.rows.stride else min(cnp.PyArray_DIM(rows, 0), 1)
    job.chunk = max(1, (16 << 10) // max(job.row.nbytes, 1))
    cdef Py_ssize_t work = job.n * job.row.nbytes // 4  # a scan is quicker than random access
    cdef int thread, threads = threads_for(work)
    cdef cnp.ndarray memory = new_scratch(&job.maxima, sizeof(double), threads)
    memset(cnp.PyArray_DATA(memory), 0, cnp.PyArray_NBYTES(memory))
    cdef PyThreadState* state = release_gil(work // 8)
    run(scan_task, &job, pieces(job.n, job.chunk), threads)
    restore_gil(state)
    for thread in range(threads):
        top = max(top, (<double*>share_of(job.maxima, thread))[0])
    return top
