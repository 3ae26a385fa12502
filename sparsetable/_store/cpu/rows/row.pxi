# Copying, prefetching, converting and adding rows, by their element type.
#
# A `Row` is the form that a row is stored in. Kernels copy it as `nbytes`, and compute on
# `widened(row)`, which `load_row` makes of it. So only this file tells the forms apart.
#
# Uses: arrays, rows/codes


cdef enum Element:
    # A signed integer adds like an unsigned one, and a complex number like two floats.
    FLAG
    INT8
    INT16
    INT32
    INT64_
    FLOAT16
    BFLOAT16
    FLOAT32
    FLOAT64
    QINT8
    QINT4


ctypedef fused real:
    float
    double


ctypedef fused number:
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double


cdef struct Row:
    Element element
    Py_ssize_t width, nbytes


cdef dict ELEMENTS = {
    "b1": FLAG, "i1": INT8, "i2": INT16, "i4": INT32, "i8": INT64_,
    "u1": INT8, "u2": INT16, "u4": INT32, "u8": INT64_,
    "f2": FLOAT16, "f4": FLOAT32, "f8": FLOAT64, "c8": FLOAT32, "c16": FLOAT64,
}
cdef dict elements_seen = {}


cdef Row row_of(cnp.dtype dtype, Py_ssize_t width) except *:
    element = elements_seen.get(dtype)
    if element is None:
        element = BFLOAT16 if dtype.name == "bfloat16" else ELEMENTS[dtype.str[1:]]
        elements_seen[dtype] = element
    cdef Py_ssize_t components = 2 if dtype.kind == b"c" else 1
    return Row(element=element, width=width * components, nbytes=width * dtype.itemsize)


cdef Row quantized_row(int bits, Py_ssize_t width) noexcept:
    cdef Py_ssize_t nbytes = code_bytes(width, bits) + sizeof(Grid)
    return Row(element=QINT8 if bits == 8 else QINT4, width=width, nbytes=nbytes)


cdef inline int code_bits(Element element) noexcept nogil:
    """Zero unless it is quantized."""
    return 8 if element == QINT8 else 4 if element == QINT4 else 0


cdef inline bint is_half(Element element) noexcept nogil:
    return element == FLOAT16 or element == BFLOAT16


cdef inline Row widened(Row row) noexcept nogil:
    """The row that arithmetic is done in."""
    if is_half(row.element) or code_bits(row.element):
        return Row(element=FLOAT32, width=row.width, nbytes=4 * row.width)
    return row


cdef inline Py_ssize_t rows_ahead(Py_ssize_t nbytes) noexcept nogil:
    """How many rows to prefetch, to keep about AHEAD cache lines in flight at any row size."""
    return max(2, AHEAD * LINE // max(nbytes, <Py_ssize_t>LINE))


cdef inline Py_ssize_t chunk_for(Py_ssize_t nbytes) noexcept nogil:
    """Keys in one task. Long rows get fewer, so that a small batch still uses several threads."""
    return CHUNK if nbytes <= 256 else max(4, CHUNK * 256 // nbytes)


cdef enum Prefetch:
    READ
    WRITE  # takes the line from other cores too; a read would leave the store to wait for that
    FAR  # only to the second-level cache, which lets more misses be under way at once


cdef inline void prefetch_line(const char* line, Prefetch how) noexcept nogil:
    if how == WRITE:
        prefetch_to_write(line)
    elif how == FAR:
        prefetch_far(line)
    else:
        prefetch(line)


cdef inline void prefetch_row(const char* row, Py_ssize_t nbytes, Prefetch how) noexcept nogil:
    # The processor's own prefetcher takes over on a long row.
    cdef Py_ssize_t at = LINE
    prefetch_line(row, how)
    while at < min(nbytes, 32 * LINE):
        prefetch_line(row + at, how)
        at += LINE
    if nbytes % LINE or <size_t>row % LINE:  # NumPy does not start its arrays on a line
        prefetch_line(row + nbytes - 1, how)


cdef inline void prefetch_rows(Matrix rows, const int64_t* index, Py_ssize_t n) noexcept nogil:
    """For writing. The loops are tight so that the page walks overlap."""
    cdef Py_ssize_t i, at = 0
    while at < min(rows.stride, 32 * LINE):
        for i in range(n):
            prefetch_to_write(row_at(rows, index[i]) + at)
        at += LINE
    for i in range(n if rows.stride % LINE and LINE % rows.stride else 0):  # they straddle lines
        prefetch_to_write(row_at(rows, index[i] + 1) - 1)


cdef inline void copy_ends(
    char* to, const char* row, Py_ssize_t nbytes, Py_ssize_t piece
) noexcept nogil:
    memcpy(to, row, piece)
    memcpy(to + nbytes - piece, row + nbytes - piece, piece)


cdef inline void copy_row(void* target, const void* source, Py_ssize_t nbytes) noexcept nogil:
    """memcpy, in pieces of constant size, which compile to single moves."""
    cdef char* to = <char*>target
    cdef const char* row = <const char*>source
    cdef Py_ssize_t at = 0
    if nbytes >= 64:
        while at < nbytes - 64:
            memcpy(to + at, row + at, 64)
            at += 64
        memcpy(to + nbytes - 64, row + nbytes - 64, 64)
    elif nbytes >= 32:
        copy_ends(to, row, nbytes, 32)
    elif nbytes >= 16:
        copy_ends(to, row, nbytes, 16)
    elif nbytes >= 8:
        copy_ends(to, row, nbytes, 8)
    elif nbytes >= 4:
        copy_ends(to, row, nbytes, 4)
    elif nbytes >= 2:
        copy_ends(to, row, nbytes, 2)
    elif nbytes:
        to[0] = row[0]


cdef inline void gather_sized(
    Matrix to, Matrix source, uint64_t height, const int64_t* index, Py_ssize_t n, Py_ssize_t nbytes
) noexcept nogil:
    cdef Py_ssize_t i, ahead = min(n, rows_ahead(nbytes))
    cdef uint64_t row
    for i in range(ahead):
        prefetch_row(row_at(source, max(index[i], 0)), nbytes, READ)
    for i in range(n):
        if i + ahead < n:
            prefetch_row(row_at(source, max(index[i + ahead], 0)), nbytes, READ)
        row = index[i]
        if row < height:
            copy_row(row_at(to, i), row_at(source, row), nbytes)


cdef void gather_rows(
    Matrix to, Matrix source, uint64_t height, const int64_t* index, Py_ssize_t n, Py_ssize_t nbytes
) noexcept nogil:
    """to[i] = source[index[i]], where that is in range."""
    # A short row's loop is compiled for its size. The fewer instructions lie between prefetches,
    # the more of their page walks overlap.
    if nbytes == 4:
        gather_sized(to, source, height, index, n, 4)
    elif nbytes == 8:
        gather_sized(to, source, height, index, n, 8)
    elif nbytes == 16:
        gather_sized(to, source, height, index, n, 16)
    elif nbytes == 32:
        gather_sized(to, source, height, index, n, 32)
    elif nbytes == 64:
        gather_sized(to, source, height, index, n, 64)
    else:
        gather_sized(to, source, height, index, n, nbytes)


cdef inline void zero_row(real* row, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width):
        row[j] = 0


cdef inline void add_row(number* to, number* row, number weight, Py_ssize_t width) noexcept nogil:
    """to += weight * row"""
    cdef Py_ssize_t j = 0, lanes = VECTOR // sizeof(number), few = 16 // sizeof(number)
    while j + lanes <= width:
        add_vector(to + j, row + j, weight)
        j += lanes
    if j == width:
        return
    if VECTOR > 32 and j + 2 * few <= width:
        add_32_bytes(to + j, row + j, weight)
        j += 2 * few
    while j + few <= width:
        add_16_bytes(to + j, row + j, weight)
        j += few
    for j in range(j, min(width, j + few - 1)):
        to[j] += weight * row[j]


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


cdef inline void widen(
    float* to, const uint16_t* row, Py_ssize_t width, Element element
) noexcept nogil:
    cdef Py_ssize_t j = 0
    if element == BFLOAT16:
        for j in range(width):
            to[j] = from_bfloat16(row[j])
        return
    while FLOAT16_LANES and j + FLOAT16_LANES <= width:
        widen_vector(to + j, row + j)
        j += FLOAT16_LANES
    for j in range(j, width):
        to[j] = from_float16(row[j])


cdef inline void narrow(
    uint16_t* to, const float* row, Py_ssize_t width, Element element
) noexcept nogil:
    """Round to the nearest half-precision number."""
    cdef Py_ssize_t j = 0
    if element == BFLOAT16:
        for j in range(width):
            to[j] = to_bfloat16(row[j])
        return
    while FLOAT16_LANES and j + FLOAT16_LANES <= width:
        narrow_vector(to + j, row + j)
        j += FLOAT16_LANES
    for j in range(j, width):
        to[j] = to_float16(row[j])


cdef inline void dither(
    uint16_t* to, float* row, Py_ssize_t width, Element element, uint64_t stream
) noexcept nogil:
    """Round stochastically. This may overwrite `row`."""
    cdef uint32_t j
    if element == BFLOAT16:
        for j in range(<uint32_t>width):
            to[j] = dither_bfloat16(row[j], noise(stream, j))
    else:
        for j in range(<uint32_t>width):
            row[j] = dither_float16(row[j], noise(stream, j))
        narrow(to, row, width, FLOAT16)


cdef inline void load_row(void* to, const void* stored, Row row) noexcept nogil:
    """Copy a stored row as `widened(row)`."""
    if is_half(row.element):
        widen(<float*>to, <const uint16_t*>stored, row.width, row.element)
    elif row.element == QINT8:
        decode(<float*>to, <const char*>stored, row.width, 8, False, 1)
    elif row.element == QINT4:
        decode(<float*>to, <const char*>stored, row.width, 4, False, 1)
    else:
        copy_row(to, stored, row.nbytes)


cdef struct Codes8:
    char first


cdef struct Codes4:
    char first


ctypedef fused Stored:  # the forms that a sum takes where they are, each in a loop of its own
    float
    double
    Codes8
    Codes4


cdef inline Py_ssize_t stored_bytes(Stored* row, Py_ssize_t width) noexcept nogil:
    if Stored is Codes8 or Stored is Codes4:
        return code_bytes(width, 8 if Stored is Codes8 else 4) + sizeof(Grid)
    else:
        return width * sizeof(Stored)


cdef inline void accumulate(real* to, Stored* row, real weight, Py_ssize_t width) noexcept nogil:
    """to += weight * row, where `to` is of the widened type."""
    if Stored is Codes8 or Stored is Codes4:
        decode(<float*>to, <char*>row, width, 8 if Stored is Codes8 else 4, True, <float>weight)
    else:
        add_row(to, <real*>row, weight, width)
