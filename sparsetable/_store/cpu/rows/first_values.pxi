# What a new row starts as.
#
# A random value is a long chain of dependent operations. So the elements of several rows are laid
# out flat, which fills the vectors at any width, and go through the chain a short stage at a time.
#
# Uses: arrays, rows/row, table


cdef enum:
    DRAW = 256  # elements at a time
    FILL = 16  # elements that one store fills


cdef void draw(
    const Table* table, const int64_t* keys, Py_ssize_t rows, uint32_t start, Py_ssize_t width,
    real* to,
) noexcept nogil:
    """For each key, `width` of its first values from number `start` on."""
    cdef uint64_t streams[DRAW]
    cdef uint32_t lows[DRAW + FILL]
    cdef uint32_t words[DRAW + FILL]
    cdef float units[DRAW]
    cdef double shift = table.shift, scale = table.scale
    cdef Py_ssize_t i, j, at, n = rows * width
    cdef uint64_t source
    cdef uint32_t k, element
    if table.distribution == CONSTANT:
        for j in range(n):
            to[j] = <real>shift
        return
    for i in range(rows):
        streams[i] = stream(table.seed, keys[i], 0)
    for i in range(rows):
        for j in range(pieces(width, FILL)):
            source, at, element = streams[i], i * width + j * FILL, start + j * FILL
            for k in range(<uint32_t>FILL):  # the next row overwrites any excess
                lows[at + k], words[at + k] = source, random_word(source, element + k)
    if table.distribution == UNIFORM:
        for j in range(n):
            units[j] = open_unit(words[j])
    else:
        for j in range(n):
            units[j] = normal_sine(lows[j], words[j])
        for j in range(n):
            units[j] *= normal_radius(words[j])
    for j in range(n):
        to[j] = <real>first_value(units[j], shift, scale)


cdef void first_rows(
    const Table* table, const int64_t* keys, const uint32_t* places, Py_ssize_t n, char* to,
    bint wide,
) noexcept nogil:
    """Write keys[i]'s first value as row places[i] of `to`: as stored, or if `wide`, as read.

    Without `places`, as row i.
    """
    cdef double drawn[DRAW]
    cdef uint16_t rounded[DRAW]
    cdef Row row = widened(table.row) if wide else table.row
    cdef Element element = table.row.element
    cdef char* values = <char*>rounded if is_half(row.element) else <char*>drawn
    cdef Py_ssize_t i = 0, k, rows, piece, start, width
    cdef Py_ssize_t size = row.nbytes // row.width, most = max(1, DRAW // row.width)
    while i < n:
        rows = min(most, n - i)
        for piece in range(pieces(row.width, DRAW)):
            start, width = piece * DRAW, min(<Py_ssize_t>DRAW, row.width - piece * DRAW)
            if element == FLOAT64:
                draw(table, keys + i, rows, start, width, <double*>drawn)
            else:
                draw(table, keys + i, rows, start, width, <float*>drawn)
            if is_half(element):
                narrow(rounded, <float*>drawn, rows * width, element)
                widen(<float*>drawn, rounded, rows * width * wide, element)
            for k in range(rows):
                copy_row(
                    to + (places[i + k] if places else i + k) * row.nbytes + start * size,
                    values + k * width * size,
                    width * size,
                )
        i += rows


cdef inline void first_state(const Table* table, int k, void* to, Py_ssize_t n) noexcept nogil:
    """Write `n` rows of the optimizer's state number `k`, as they start."""
    cdef Py_ssize_t j, nbytes = n * table.columns[STATE + k].stride
    cdef double value = table.first_state[k]
    if table.row.element == FLOAT64:
        for j in range(nbytes // 8):
            (<double*>to)[j] = value
    else:
        for j in range(nbytes // 4):
            (<float*>to)[j] = <float>value
