# A table as the kernels see it: an index, and columns with one entry for each slot.
#
# Uses: arrays, rows/row, index/buckets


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
    # The fields below are set only in an EmbeddingTable. One that is quantized does not learn.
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


cdef inline void record_write(const Table* table, int64_t slot, uint64_t count) noexcept nogil:
    """Record that a row was written `count` times in this step."""
    cdef uint64_t* usage = <uint64_t*>table.columns[USAGE].data
    cdef uint64_t most = (<uint64_t>1 << COUNT_BITS) - 1
    cdef uint64_t now = table.step << STEP_SHIFT | table.tick << COUNT_BITS
    if table.columns[USAGE].stride:
        usage[slot] = now | min((usage[slot] & most) + count, most)
    if table.columns[CHANGED].stride:
        (<uint8_t*>table.columns[CHANGED].data)[slot] = 0xFF
