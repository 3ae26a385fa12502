# A step on float32 rows of the usual widths, where they are. The bits are those that tiles give.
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


ctypedef fused RowForm:
    Floats1
    Floats4
    Floats8
    Floats16
    Floats32
    Floats64


cdef bint steps_in_place(const Update* job) noexcept nogil:
    cdef bint is_usual = job.table.row.width in (1, 4, 8, 16, 32, 64)
    return is_usual and job.table.row.element == FLOAT32 and not job.limit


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


cdef void step_rows(const Update* job, Partition part, int thread, RowForm* form) noexcept nogil:
    """Only the type of `form` matters."""
    cdef Table table = job.table[0]
    cdef Extremes* extremes = <Extremes*>share_of(job.extremes, thread)
    cdef Update rule = job[0]
    cdef bint is_rowwise = rule.formula == ROWWISE_ADAGRAD
    cdef bint is_sgd = rule.formula == SGD and not rule.weight_decay
    cdef float lr = rule.settings[0], eps = rule.settings[1], rate, spare
    cdef RowForm own, top_value, top_state
    cdef float** sums = <float**>part.hashes  # which are not needed again
    cdef float* g = own.at
    cdef float* w
    cdef float* s
    cdef float* t
    cdef int64_t slot
    cdef Py_ssize_t i, j, later, width = sizeof(RowForm) // 4
    cdef Py_ssize_t ahead = min(part.groups, 48 if width <= 16 else 24)
    rule.table = &table
    point_at_sums(job, part, share_of(job.sums, thread), <char**>sums, width)
    memset(&top_value, 0, sizeof(RowForm))
    memset(&top_state, 0, sizeof(RowForm))
    for i in range(-ahead, part.groups):
        later = min(i + ahead, part.groups - 1)
        slot = part.slots[later]
        for j in range(pieces(width, 16)):
            prefetch_to_write(cell(&table, VALUES, slot) + LINE * j)
            prefetch(sums[later] + 16 * j)
            if rule.states and not (is_rowwise and j):
                prefetch_to_write(cell(&table, STATE, slot) + LINE * j)
            if rule.states > 1:
                prefetch_to_write(cell(&table, STATE + 1, slot) + LINE * j)
        prefetch(sums[later] + width - 1)  # NumPy does not start its arrays on a line
        if table.columns[USAGE].stride:
            prefetch_to_write(cell(&table, USAGE, slot))
        if table.columns[CHANGED].stride:
            prefetch_to_write(cell(&table, CHANGED, slot))
        if i < 0:
            continue
        slot = part.slots[i]
        w, s = <float*>cell(&table, VALUES, slot), <float*>cell(&table, STATE, slot)
        t = &spare if is_rowwise else <float*>cell(&table, STATE + 1, slot)
        record_write(&table, slot, part.counts[i])
        zero_row(g, width)
        add_row(g, sums[i], 1, width)  # like any sum, it makes 0 of -0
        if is_sgd:  # these two stay in registers
            add_row(w, g, -lr, width)
        elif is_rowwise and not rule.weight_decay:
            rate = adagrad_rate(sum_of_squares(g, width) / <float>width, s, lr, eps)
            add_row(w, g, -rate, width)
        else:
            run_formula(&rule, w, g, s, t, 1)
        keep_magnitudes(&top_value, w)
        if is_rowwise:
            top_state.at[0] = max(top_state.at[0], max(s[0], -s[0]))
        elif rule.states:
            keep_magnitudes(&top_state, s)
            keep_magnitudes(&top_state, t if rule.states > 1 else s)
    extremes.value = max(extremes.value, magnitude(&top_value, width, FLOAT32))
    extremes.state = max(extremes.state, magnitude(&top_state, width, FLOAT32))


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
    else:
        step_rows(job, part, thread, <Floats64*>NULL)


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
