# NumPy arrays as the kernels see them. Callers have checked their types and sizes.
#
# Uses: nothing


cdef enum:
    LINE = 64  # bytes in a cache line
    CHUNK = 2048  # keys that one probe, or one task, takes
    AHEAD = 160  # cache lines between a prefetch and its use
    MAX_AXES = 64


cdef struct Matrix:
    # Each row is contiguous. The stride between rows may be anything, zero too.
    char* data
    Py_ssize_t stride


cdef inline char* row_at(Matrix matrix, Py_ssize_t i) noexcept nogil:
    return matrix.data + i * matrix.stride


cdef inline Matrix matrix_of(cnp.ndarray array) noexcept:
    return Matrix(data=cnp.PyArray_BYTES(array), stride=cnp.PyArray_STRIDE(array, 0))


cdef cnp.ndarray as_matrix(cnp.ndarray array):
    """A 2-D array with contiguous, aligned rows: `array` itself if it has them."""
    cdef bint packed = (
        cnp.PyArray_DIM(array, 1) <= 1
        or cnp.PyArray_STRIDE(array, 1) == cnp.PyArray_ITEMSIZE(array)
    )
    if packed and cnp.PyArray_CHKFLAGS(array, cnp.NPY_ARRAY_ALIGNED):
        return array
    if cnp.PyArray_STRIDE(array, 0) == 0:
        return np.broadcast_to(array[:1].copy(), (<object>array).shape)
    return array.copy()


cdef inline void* data_of(cnp.ndarray array) noexcept:
    return NULL if array is None else cnp.PyArray_DATA(array)


cdef inline int64_t* integers_of(cnp.ndarray array) noexcept:
    return <int64_t*>data_of(array)


cdef inline Py_ssize_t round_to_lines(Py_ssize_t size) noexcept nogil:
    return (size + LINE - 1) // LINE * LINE


cdef inline Py_ssize_t pieces(Py_ssize_t count, Py_ssize_t each) noexcept nogil:
    return (count + each - 1) // each


cdef cnp.ndarray new_array(int ndim, cnp.npy_intp* outer, tuple inner, cnp.dtype dtype):
    """np.empty(outer + inner, dtype). A large one starts on a cache line, as its rows then do."""
    cdef cnp.npy_intp shape[MAX_AXES]
    cdef double estimate = dtype.itemsize
    cdef int axis, axes = ndim + len(inner)
    cdef Block memory = None
    cdef cnp.ndarray array
    cdef char* data = NULL
    if axes > MAX_AXES:
        raise ValueError(f"the result would have {axes} axes; flatten the keys")
    for axis in range(axes):
        shape[axis] = outer[axis] if axis < ndim else inner[axis - ndim]
        estimate *= shape[axis]
    if 16384 <= estimate < 1e15:
        memory = take_block(<Py_ssize_t>estimate)
        data = memory.data
    Py_INCREF(dtype)  # the next call steals a reference
    array = PyArray_NewFromDescr(
        cnp.ndarray, dtype, axes, shape, NULL, data, cnp.NPY_ARRAY_WRITEABLE if data else 0, NULL
    )
    if data:
        cnp.set_array_base(array, memory)
    return array


cdef inline cnp.ndarray new_like(cnp.ndarray keys, tuple inner, cnp.dtype dtype):
    return new_array(cnp.PyArray_NDIM(keys), cnp.PyArray_DIMS(keys), inner, dtype)


cdef inline cnp.ndarray new_rows(cnp.npy_intp count, tuple inner, cnp.dtype dtype):
    return new_array(1, &count, inner, dtype)


cdef cnp.ndarray view_of(owner, void* data, cnp.npy_intp rows, cnp.npy_intp width, cnp.dtype dtype):
    """An array over some of `owner`'s memory; flat if `width` is -1. It is quicker than a slice."""
    cdef cnp.npy_intp[2] shape = [rows, width]
    Py_INCREF(dtype)
    cdef cnp.ndarray array = PyArray_NewFromDescr(
        cnp.ndarray, dtype, 1 + (width >= 0), shape, NULL, data, cnp.NPY_ARRAY_WRITEABLE, NULL
    )
    cnp.set_array_base(array, owner)
    return array


def empty(tuple shape, dtype):
    """np.empty(shape, dtype), in memory that a loop gets back without faulting it in again."""
    return new_array(0, NULL, shape, np.dtype(dtype))


cdef cnp.dtype BOOL = np.dtype(bool), BYTE = np.dtype(np.uint8), INT64 = np.dtype(np.int64)


cdef struct Scratch:
    # Working memory, in one share for each thread.
    char* data
    Py_ssize_t share


cdef cnp.ndarray new_scratch(Scratch* scratch, Py_ssize_t share, int threads):
    """Point `scratch` at new memory, which lasts as long as the array that is returned."""
    scratch.share = round_to_lines(share)
    cdef cnp.ndarray memory = new_rows(scratch.share * threads, (), BYTE)
    scratch.data = cnp.PyArray_BYTES(memory)
    return memory


cdef inline char* share_of(Scratch scratch, int thread) noexcept nogil:
    return scratch.data + thread * scratch.share


cdef void run_without_gil(
    Task task, void* job, Py_ssize_t tasks, int threads, Py_ssize_t work
) noexcept:
    cdef PyThreadState* state = release_gil(work)
    run(task, job, tasks, threads)
    restore_gil(state)


cdef inline void* bump_allocate(char** memory, Py_ssize_t size) noexcept nogil:
    """Take whole cache lines for `size` bytes from the front of `memory`."""
    memory[0] += round_to_lines(size)
    return memory[0] - round_to_lines(size)


cdef inline Py_ssize_t list_flagged(uint8_t* flags, Py_ssize_t n, uint32_t* places) noexcept nogil:
    """np.flatnonzero, of flags that are 0 or 1 and have a line of room after them.

    The caller's loop can then vectorise, which one that listed places as it went could not.
    """
    cdef Py_ssize_t i, j, count = 0
    cdef uint64_t word, bits
    memset(flags + n, 0, LINE)
    for i in range(pieces(n, LINE)):
        bits = 0
        for j in range(8):
            memcpy(&word, flags + LINE * i + 8 * j, 8)
            bits |= word * 0x0102040810204080ULL >> 56 << 8 * j  # a bit for each byte
        while bits:
            places[count] = LINE * i + lowest_bit(bits)
            bits, count = bits & bits - 1, count + 1
    return count
