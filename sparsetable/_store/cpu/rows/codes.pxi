# A quantized row: signed codes of 8 or 4 bits, then a scale and a bias as float32.
#
# An element is code * scale + bias. The codes are signed so that the product is finite even in a
# row that spans all of float32. Of two codes in a byte, the first is in the low bits.
#
# Uses: arrays


cdef struct Grid:
    float scale, bias


cdef inline Py_ssize_t code_bytes(Py_ssize_t width, int bits) noexcept nogil:
    return <size_t>(width * bits + 7) // 8


cdef inline float value_at(Grid grid, int code) noexcept nogil:
    return <float>code * grid.scale + grid.bias


cdef inline void decode(
    float* to, const char* row, Py_ssize_t width, int bits, bint adds, float weight
) noexcept nogil:
    """to = row; or if `adds`, to += weight * row."""
    cdef const int8_t* codes = <const int8_t*>row
    cdef Py_ssize_t j = 0
    cdef float value
    cdef const char* tail = row + code_bytes(width, bits)
    cdef Grid grid = Grid(scale=float_at(tail), bias=float_at(tail + sizeof(float)))
    while VECTOR >= 64 and j + 16 <= width:
        decode_16(to + j, row + code_bytes(j, bits), bits, grid.scale, grid.bias, adds, weight)
        j += 16
    while VECTOR >= 32 and j + 8 <= width:
        decode_8(to + j, row + code_bytes(j, bits), bits, grid.scale, grid.bias, adds, weight)
        j += 8
    for j in range(j, width if VECTOR < 32 else min(width, j + 7)):
        value = value_at(
            grid, codes[j] if bits == 8 else <int8_t>(<uint8_t>codes[j >> 1] << (~j & 1) * 4) >> 4
        )
        to[j] = to[j] + weight * value if adds else value


cdef inline int32_t sortable(int32_t word) noexcept nogil:
    """A float's bits as an integer that sorts as it does, and back, so that min vectorises."""
    return word ^ (word >> 31 & INT32_MAX)


cdef inline Grid grid_over(double low, double high, int half) noexcept nogil:
    """The grid whose codes, from -half to half - 1, run from `low` to `high`."""
    cdef double step = (high - low) / (2 * half - 1)
    cdef Grid grid = Grid(scale=min(step, <double>FLT_MAX / half), bias=low + half * step)
    if grid.scale < FLT_MIN and grid.scale < step:  # a subnormal may have lost most of its digits
        grid.scale = nextafterf(grid.scale, 1)
    while not (isfinite(value_at(grid, -half)) and isfinite(value_at(grid, half - 1))):
        grid.scale *= 0.9999  # rounding took an end past the largest float
    return grid


cdef inline void encode_few(
    char* to, const float* row, Py_ssize_t n, int bits, double bias, double inverse
) noexcept nogil:
    """The nearest codes of up to 16 elements."""
    cdef int32_t codes[16]
    cdef int half = 1 << (bits - 1)
    cdef double above_lowest
    cdef Py_ssize_t j
    for j in range(n):
        above_lowest = (row[j] - bias) * inverse + (half + 0.5)
        codes[j] = min(max(<int>above_lowest, 0), 2 * half - 1) - half
    if n % 2:
        codes[n] = 0
    for j in range(code_bytes(n, bits)):
        to[j] = codes[j] if bits == 8 else (codes[2 * j] & 15) + codes[2 * j + 1] * 16


cdef inline bint encode(char* to, const float* row, Py_ssize_t width, int bits) noexcept nogil:
    """False if the row is not finite."""
    cdef int32_t least = INT32_MAX, most = -INT32_MAX - 1
    cdef Py_ssize_t j
    for j in range(width):
        least = min(least, sortable((<const int32_t*>row)[j]))
        most = max(most, sortable((<const int32_t*>row)[j]))
    cdef float low = float_of(sortable(least)), high = float_of(sortable(most))
    if not (isfinite(low) and isfinite(high)):
        return False
    cdef Grid grid = grid_over(low, high, 1 << (bits - 1))
    cdef double inverse = 1 / <double>grid.scale if grid.scale else 0
    for j in range(0, width - 15, 16):
        encode_few(to + code_bytes(j, bits), row + j, 16, bits, grid.bias, inverse)
    j = width - width % 16
    encode_few(to + code_bytes(j, bits), row + j, width % 16, bits, grid.bias, inverse)
    memcpy(to + code_bytes(width, bits), &grid, sizeof(Grid))
    return True


cdef struct Recode:
    Matrix floats, coded
    Py_ssize_t n, width, chunk
    int bits
    uint8_t* is_finite  # output of encoding; NULL to decode


cdef void recode_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Recode job = (<Recode*>context)[0]
    cdef Py_ssize_t i
    cdef float* floats
    for i in range(task * job.chunk, min((task + 1) * job.chunk, job.n)):
        floats = <float*>row_at(job.floats, i)
        if job.is_finite:
            job.is_finite[i] = encode(row_at(job.coded, i), floats, job.width, job.bits)
        else:
            decode(floats, row_at(job.coded, i), job.width, job.bits, False, 1)


cdef int recode(cnp.ndarray floats, cnp.ndarray coded, int bits, cnp.ndarray is_finite) except -1:
    cdef Py_ssize_t n = cnp.PyArray_DIM(floats, 0), width = cnp.PyArray_DIM(floats, 1)
    cdef Recode job = Recode(
        floats=matrix_of(floats), coded=matrix_of(coded), n=n, width=width,
        chunk=max(1, (32 << 10) // width), bits=bits, is_finite=<uint8_t*>data_of(is_finite),
    )
    cdef Py_ssize_t work = 4 * n * width
    run_without_gil(recode_task, &job, pieces(n, job.chunk), threads_for(work), work)


def quantize(cnp.ndarray rows not None, int bits):
    """A 2-D float32 array as quantized rows of bytes, and whether each was finite and so made."""
    cdef Py_ssize_t nbytes = code_bytes(cnp.PyArray_DIM(rows, 1), bits) + sizeof(Grid)
    coded, is_finite = new_rows(len(rows), (nbytes,), BYTE), new_rows(len(rows), (), BOOL)
    recode(as_matrix(rows), coded, bits, is_finite)
    return coded, is_finite


def dequantize(cnp.ndarray coded not None, int bits, Py_ssize_t width):
    rows = new_rows(len(coded), (width,), np.dtype(np.float32))
    recode(rows, as_matrix(coded), bits, None)
    return rows
