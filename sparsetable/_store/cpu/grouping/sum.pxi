# Summing the rows of equal keys, in batch order.
#
# Uses: arrays, rows/row, grouping/group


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


cdef inline void add_typed(
    Terms terms, Partition part, number* sums, Py_ssize_t width
) noexcept nogil:
    cdef const number* weights = <const number*>terms.weights
    cdef Py_ssize_t i, nbytes = width * sizeof(number)
    cdef Py_ssize_t ahead = rows_ahead(nbytes), last = part.size - 1
    for i in range(min(ahead, part.size)):
        prefetch_row(row_at(terms.rows, part.sources[i]), nbytes, READ)
    for i in range(part.size):
        prefetch_row(row_at(terms.rows, part.sources[min(i + ahead, last)]), nbytes, READ)
        if weights:
            prefetch(weights + part.positions[min(i + ahead, last)])
        add_row(
            sums + part.group[i] * width,
            <number*>row_at(terms.rows, part.sources[i]),
            weights[part.positions[i]] if weights else <number>1,
            width,
        )


cdef void add_terms(const Terms* terms, const Partition* part, char* sums) noexcept nogil:
    """Add each occurrence's term to its group's row. Half-precision terms are not taken."""
    cdef Element element = terms.row.element
    cdef Py_ssize_t i, nbytes = terms.row.nbytes
    if element == FLOAT32:
        add_typed(terms[0], part[0], <float*>sums, terms.row.width)
    elif element == FLOAT64:
        add_typed(terms[0], part[0], <double*>sums, terms.row.width)
    elif element == INT64_:
        add_typed(terms[0], part[0], <uint64_t*>sums, terms.row.width)
    else:
        for i in range(part.size):
            add_integers(
                sums + part.group[i] * nbytes, row_at(terms.rows, part.sources[i]), terms.row
            )


cdef inline void sum_part(const Terms* terms, const Partition* part, char* sums) noexcept nogil:
    memset(sums, 0, part.groups * terms.row.nbytes)
    add_terms(terms, part, sums)
