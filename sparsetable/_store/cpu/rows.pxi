# Visitors that copy, convert and add one row, by its element type.

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport (
    INT16_MAX, INT32_MAX, INT64_MAX, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t,
    uint64_t,
)
from libc.string cimport memcpy

from sparsetable._store.cpu.intrinsics cimport (
    FLOAT16_LANES, VECTOR, add_16_bytes, add_vector, narrow_vector, prefetch, prefetch_to_write,
    widen_vector,
)
from sparsetable._store.formulas cimport (
    dither_bfloat16, dither_float16, from_bfloat16, from_float16, noise, to_bfloat16, to_float16
)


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


ctypedef fused word:  # signed, which the oldest vector instructions can compare
    int16_t
    int32_t
    int64_t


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
    cdef Py_ssize_t parts = 2 if dtype.kind == b"c" else 1
    return Row(element=element, width=width * parts, nbytes=width * dtype.itemsize)


cdef inline bint is_half(Element element) noexcept nogil:
    return element == FLOAT16 or element == BFLOAT16


cdef inline Row widened(Row row) noexcept nogil:
    """The row that arithmetic is done in."""
    if is_half(row.element):
        return Row(element=FLOAT32, width=row.width, nbytes=4 * row.width)
    return row


cdef inline Py_ssize_t rows_ahead(Py_ssize_t nbytes) noexcept nogil:
    """How many rows to prefetch, so that about the same number of lines is always on its way."""
    return max(2, AHEAD * LINE // max(nbytes, <Py_ssize_t>LINE))


cdef inline void prefetch_line(const char* line, bint to_write) noexcept nogil:
    if to_write:
        prefetch_to_write(line)
    else:
        prefetch(line)


cdef inline void prefetch_row(const char* row, Py_ssize_t nbytes, bint to_write) noexcept nogil:
    # The processor's own prefetcher takes over on a long row.
    cdef Py_ssize_t at = LINE
    prefetch_line(row, to_write)
    while at < min(nbytes, 32 * LINE):
        prefetch_line(row + at, to_write)
        at += LINE
    if nbytes % LINE or <size_t>row % LINE:  # NumPy does not start its arrays on a line
        prefetch_line(row + nbytes - 1, to_write)


cdef inline void prefetch_rows(Matrix rows, const int64_t* index, Py_ssize_t n) noexcept nogil:
    """To write them. In tight loops: only prefetches close together overlap their page walks."""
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
        prefetch_row(row_at(source, max(index[i], 0)), nbytes, False)
    for i in range(n):
        if i + ahead < n:
            prefetch_row(row_at(source, max(index[i + ahead], 0)), nbytes, False)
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


cdef inline void add_row(number* to, number* row, number weight, Py_ssize_t width) noexcept nogil:
    """to += weight * row"""
    cdef Py_ssize_t j = 0, lanes = VECTOR // sizeof(number), few = 16 // sizeof(number)
    while j + lanes <= width:
        add_vector(to + j, row + j, weight)
        j += lanes
    if j == width:
        return
    while j + few <= width:
        add_16_bytes(to + j, row + j, weight)
        j += few
    for j in range(j, min(width, j + few - 1)):
        to[j] += weight * row[j]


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
    else:
        copy_row(to, stored, row.nbytes)


cdef inline word largest_word(const word* data, Py_ssize_t n, word mask) noexcept nogil:
    """(data & mask).max(initial=0). A line of maxima is kept, so that few wait for each other."""
    cdef word tops[LINE]
    cdef word top = 0
    cdef Py_ssize_t i, j, lanes = LINE // sizeof(word), lines = n // lanes
    for j in range(lanes):
        tops[j] = 0
    for i in range(lines):
        for j in range(lanes):
            tops[j] = max(tops[j], <word>(data[i * lanes + j] & mask))
    for j in range(lanes):
        top = max(top, tops[j])
    for i in range(lines * lanes, n):
        top = max(top, <word>(data[i] & mask))
    return top


cdef double magnitude(const void* data, Py_ssize_t n, Element element) noexcept nogil:
    """np.abs(data).max(), with infinity for a NaN. Floats order as their bits do."""
    cdef int16_t top16
    cdef int32_t top32
    cdef int64_t top64
    cdef float single
    cdef double top
    if element == FLOAT32:
        top32 = largest_word[int32_t](<const int32_t*>data, n, INT32_MAX)
        memcpy(&single, &top32, 4)
        top = single
    elif element == FLOAT64:
        top64 = largest_word[int64_t](<const int64_t*>data, n, INT64_MAX)
        memcpy(&top, &top64, 8)
    else:
        top16 = largest_word[int16_t](<const int16_t*>data, n, INT16_MAX)
        top = from_float16(top16) if element == FLOAT16 else from_bfloat16(top16)
    return top if top == top else INFINITY
