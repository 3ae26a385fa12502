# A table as the kernels see it: an index, and columns with one entry for each slot.

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from sparsetable._store.formulas cimport first_value, stream, unit_normal, unit_uniform

from sparsetable._store import base


cdef enum:
    # The columns. One that the table lacks has a stride of zero.
    KEYS
    VALUES
    STATE  # two of them
    USAGE = 4
    CHANGED
    COLUMNS


cdef enum Distribution:
    CONSTANT
    UNIFORM
    NORMAL


cdef int STEP_SHIFT = base.STEP_SHIFT, COUNT_BITS = base.COUNT_BITS


cdef struct Table:
    Index index
    Py_ssize_t size
    Matrix columns[COLUMNS]
    Row row
    uint64_t step, tick
    # What only a table that learns has.
    bint learns, has_padding
    int64_t padding_key
    Distribution distribution
    uint64_t seed
    double shift, scale
    double first_state[2]


cdef inline char* cell(const Table* table, int column, int64_t slot) noexcept nogil:
    return row_at(table.columns[column], slot)


cdef inline int64_t* keys_of(const Table* table) noexcept nogil:
    return <int64_t*>table.columns[KEYS].data


cdef inline bint is_padding(const Table* table, int64_t key) noexcept nogil:
    return table.has_padding and key == table.padding_key


cdef inline Py_ssize_t work_for(const Table* table, Py_ssize_t keys) noexcept nogil:
    return keys * (LINE + table.row.nbytes)


cdef inline void note_write(const Table* table, int64_t slot, uint64_t count) noexcept nogil:
    """Record that a row was written `count` times in this step."""
    cdef uint64_t* usage = <uint64_t*>table.columns[USAGE].data
    cdef uint64_t most = (<uint64_t>1 << COUNT_BITS) - 1
    cdef uint64_t now = table.step << STEP_SHIFT | table.tick << COUNT_BITS
    if table.columns[USAGE].stride:
        usage[slot] = now | min((usage[slot] & most) + count, most)
    if table.columns[CHANGED].stride:
        (<uint8_t*>table.columns[CHANGED].data)[slot] = 0xFF


cdef inline void draw(
    const Table* table, int64_t key, real* to, uint32_t start, uint32_t n
) noexcept nogil:
    cdef uint64_t source = stream(table.seed, key, 0)
    cdef double shift = table.shift, scale = table.scale
    cdef uint32_t j
    if table.distribution == NORMAL:
        for j in range(n):
            to[j] = <real>first_value(unit_normal(source, start + j), shift, scale)
    elif table.distribution == UNIFORM:
        for j in range(n):
            to[j] = <real>first_value(unit_uniform(source, start + j), shift, scale)
    else:
        for j in range(n):
            to[j] = <real>shift


cdef void first_row(const Table* table, int64_t key, void* to, bint wide) noexcept nogil:
    """Write a key's first value: as it is stored, or if `wide`, as it is read."""
    cdef float drawn[256]
    cdef uint16_t rounded[256]
    cdef Row row = table.row
    cdef Py_ssize_t n, start = 0
    if not table.learns:
        memset(to, 0, widened(row).nbytes if wide else row.nbytes)
    elif row.element == FLOAT32:
        draw(table, key, <float*>to, 0, row.width)
    elif row.element == FLOAT64:
        draw(table, key, <double*>to, 0, row.width)
    else:
        while start < row.width:
            n = min(256, row.width - start)
            draw(table, key, &drawn[0], start, n)
            narrow(&rounded[0] if wide else <uint16_t*>to + start, drawn, n, row.element)
            if wide:
                widen(<float*>to + start, rounded, n, row.element)
            start += n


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
