# The usual steps, on float32 rows where they are. The bits are those that tiles give.
#
# One loop waits for a row, its state, its usage and its gradient together, and only the terms of
# repeated keys are summed beforehand.
#
# Uses: arrays, rows/row, rows/magnitude, table, grouping/group, grouping/sum, writing/update


cdef struct Floats1:
    float at[1]


cdef struct Floats4:
    float at[4]


cdef struct Floats8:
    float at[8]


cdef struct Floats16:
    float at[16]


cdef struct Floats32:
    float at[32]


cdef struct Floats64:
    float at[64]


cdef struct Lines:  # the first of any number
    float at[16]


ctypedef fused RowForm:
    Floats1
    Floats4
    Floats8
    Floats16
    Floats32
    Floats64
    Lines


cdef bint steps_in_place(const Update* job) noexcept nogil:
    cdef Py_ssize_t width = job.table.row.width
    return (
        job.table.row.element == FLOAT32 and job.formula in (SGD, ADAGRAD, ROWWISE_ADAGRAD)
        and not (job.limit or job.weight_decay) and (width in (1, 4, 8) or width % 16 == 0)
    )


cdef inline void point_at_sums(
    const Update* job, Partition part, char* spare, char** sums, Py_ssize_t width
) noexcept nogil:
    """sums[g] is a key's one term where that is, or the sum of its terms in `spare`.

    This overwrites the partition's occurrences.
    """
    cdef Matrix rows = job.terms.rows
    cdef Py_ssize_t i, g, is_summed, n = 0, nbytes = 4 * width
    cdef uint32_t* places = part.spills
    if job.terms.weights or job.groups.counts:
        if not job.groups.is_summed:
            sum_part(&job.terms, &part, spare)
            rows = Matrix(spare, nbytes)
        for g in range(part.groups):
            sums[g] = row_at(rows, g)
        return
    for i in range(part.size):
        sums[part.group[i]] = row_at(rows, part.sources[i])
    for g in range(part.groups):
        is_summed, places[g] = part.counts[g] > 1, n
        sums[g] = spare + n * nbytes if is_summed else sums[g]
        n += is_summed
    part.groups, n = n, 0
    for i in range(part.size if part.groups else 0):
        g = part.group[i]
        part.group[n], part.sources[n] = places[g], part.sources[i]
        n += part.counts[g] > 1
    part.size = n
    memset(spare, 0, part.groups * nbytes)
    add_typed(job.terms, part, <float*>spare, width)


cdef inline void raise_top(RowForm* top, const float* row, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(4 * width // <Py_ssize_t>sizeof(RowForm)):
        keep_magnitudes(top, row + 16 * j)


cdef void step_rows(const Update* job, Partition part, int thread, RowForm* form) noexcept nogil:
    """Only the type of `form` matters."""
    cdef Table table = job.table[0]
    cdef Extremes* extremes = <Extremes*>share_of(job.extremes, thread)
    cdef Formula formula = job.formula
    cdef float lr = job.settings[0], eps = job.settings[1], rate
    cdef RowForm own, top_value, top_state
    cdef float** sums = <float**>part.hashes  # which are not needed again
    cdef float* g = <float*>share_of(job.tiles, thread)
    cdef float* w
    cdef float* s
    cdef Py_ssize_t i, j, later, width = table.row.width
    if RowForm is not Lines:
        g, width = own.at, sizeof(RowForm) // 4
    cdef Py_ssize_t ahead = min(part.groups, 48 if width <= 16 else max(4, 1536 // max(width, 64)))
    point_at_sums(job, part, share_of(job.sums, thread), <char**>sums, width)
    memset(&top_value, 0, sizeof(RowForm))
    memset(&top_state, 0, sizeof(RowForm))
    for i in range(-ahead, part.groups):
        later = min(i + ahead, part.groups - 1)
        w = <float*>cell(&table, VALUES, part.slots[later])
        s = <float*>cell(&table, STATE, part.slots[later])
        prefetch_far(cell(&table, USAGE, part.slots[later]))
        for j in range(min(pieces(width, 16), 32)):
            prefetch_far(w + 16 * j)
            prefetch_far(sums[later] + 16 * j)
            if formula == ADAGRAD or (formula == ROWWISE_ADAGRAD and j == 0):
                prefetch_far(s + 16 * j)
        prefetch_far(sums[later] + width - 1)  # NumPy does not start its arrays on a line
        if i < 0:
            continue
        w = <float*>cell(&table, VALUES, part.slots[i])
        s = <float*>cell(&table, STATE, part.slots[i])
        record_write(&table, part.slots[i], part.counts[i])
        zero_row(g, width)
        add_row(g, sums[i], 1, width)  # like any sum, it makes 0 of -0
        if formula == SGD:
            add_row(w, g, -lr, width)
        elif formula == ROWWISE_ADAGRAD:
            rate = adagrad_rate(sum_of_squares(g, width) / <float>width, s, lr, eps)
            top_state.at[0] = max(top_state.at[0], max(s[0], -s[0]))
            add_row(w, g, -rate, width)
        else:
            for j in range(table.row.width):  # the compiler would unroll a constant, not vectorise
                w[j] = sgd(w[j], g[j], adagrad_rate(g[j] * g[j], &s[j], lr, eps))
            raise_top(&top_state, s, width)
        raise_top(&top_value, w, width)
    extremes.value = max(extremes.value, magnitude(&top_value, sizeof(RowForm) // 4, FLOAT32))
    extremes.state = max(extremes.state, magnitude(&top_state, sizeof(RowForm) // 4, FLOAT32))


cdef void in_place_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef const Update* job = <Update*>context
    cdef Partition part = job.groups.part[p]
    cdef Py_ssize_t width = job.table.row.width
    if width == 1:
        step_rows(job, part, thread, <Floats1*>NULL)
    elif width == 4:
        step_rows(job, part, thread, <Floats4*>NULL)
    elif width == 8:
        step_rows(job, part, thread, <Floats8*>NULL)
    elif width == 16:
        step_rows(job, part, thread, <Floats16*>NULL)
    elif width == 32:
        step_rows(job, part, thread, <Floats32*>NULL)
    elif width == 64:
        step_rows(job, part, thread, <Floats64*>NULL)
    else:
        step_rows(job, part, thread, <Lines*>NULL)


cdef Extremes run_update(Update* job) noexcept nogil:
    cdef Extremes total = Extremes(value=0, state=0, culprit=job.groups.n)
    cdef Extremes* own
    cdef Task task = in_place_task if steps_in_place(job) else update_task
    cdef int thread
    for thread in range(job.groups.threads):
        (<Extremes*>share_of(job.extremes, thread))[0] = total
    run(task, job, job.groups.parts, job.groups.threads)
    for thread in range(job.groups.threads):
        own = <Extremes*>share_of(job.extremes, thread)
        total.value, total.state = max(total.value, own.value), max(total.state, own.state)
        total.culprit = min(total.culprit, own.culprit)
    return total
