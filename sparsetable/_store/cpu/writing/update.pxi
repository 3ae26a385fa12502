# One optimizer step, and `add`.
#
# Rows are copied a few at a time into a tile, where a rule runs as one flat loop that vectorises at
# any width. A trial is a dry run that looks for an overflow: it does not copy the tile back.
#
# Uses: arrays, rows/row, rows/magnitude, index/buckets, table, rows/first_values, grouping/group,
#   grouping/sum


cdef enum Formula:
    ADD
    SGD
    MOMENTUM
    ADAGRAD
    ROWWISE_ADAGRAD
    ADAM
    FTRL


cdef dict FORMULAS = {
    "sgd": SGD, "momentum": MOMENTUM, "adagrad": ADAGRAD, "rowwise_adagrad": ROWWISE_ADAGRAD,
    "adam": ADAM, "ftrl": FTRL,
}


cdef enum:
    TILE = 1024  # elements, or one row if that is longer


cdef struct Extremes:
    # The largest magnitudes that a thread computed, and in a trial the first position to overflow.
    double value, state
    int64_t culprit


cdef struct Update:
    const Table* table
    const Groups* groups
    Terms terms
    Formula formula
    double settings[5]  # in the order that the formula takes them
    double weight_decay, ratio_limit
    double limit  # a trial's largest allowed value; zero if this is no trial
    int states  # columns of state that the formula uses
    Py_ssize_t tile_rows, tile_bytes
    Scratch sums, tiles, extremes


cdef inline void run_formula(
    const Update* job, real* w, real* g, real* s, real* t, Py_ssize_t rows
) noexcept nogil:
    """Step the values `w` and their states `s` and `t` by the gradients `g`."""
    cdef Py_ssize_t j, width = job.table.row.width, n = rows * width
    cdef real lr = job.settings[0], decay = job.weight_decay
    cdef real a = job.settings[1], b = job.settings[2], c = job.settings[3], d = job.settings[4]
    for j in range(n if decay else 0):
        g[j] = decayed(w[j], g[j], decay)
    if job.formula == ADD:
        add_row(w, g, 1, n)
    elif job.formula == SGD:
        for j in range(n):
            w[j] = sgd(w[j], g[j], lr)
    elif job.formula == MOMENTUM:
        for j in range(n):
            w[j] = momentum(w[j], g[j], &s[j], lr, a, b != 0)
    elif job.formula == ADAGRAD:
        for j in range(n):
            w[j] = sgd(w[j], g[j], adagrad_rate(g[j] * g[j], &s[j], lr, a))
    elif job.formula == ROWWISE_ADAGRAD:
        for j in range(rows):
            t[j] = sum_of_squares(g + j * width, width)
        for j in range(rows):
            t[j] = adagrad_rate(t[j] / <real>width, &s[j], lr, a)
        for j in range(rows):
            add_row(w + j * width, g + j * width, -t[j], width)
    elif job.formula == ADAM:
        for j in range(n):
            w[j] = adam(w[j], g[j], &s[j], &t[j], lr, a, b, c, d)
    else:
        for j in range(n):
            w[j] = ftrl(w[j], g[j], &s[j], &t[j], lr, a, b, c)


cdef inline void prefetch_tile(
    const Update* job, const Partition* part, Py_ssize_t start
) noexcept nogil:
    cdef const Matrix* columns = &job.table.columns[0]
    cdef Py_ssize_t c, n = min(job.tile_rows, part.groups - start)
    for c in range(VALUES, STATE + job.states):
        prefetch_rows(columns[c], part.slots + start, n)
    for c in range(USAGE, COLUMNS):
        prefetch_rows(columns[c], part.slots + start, n)


cdef inline void load_tile(
    const Update* job, const Partition* part, Py_ssize_t start, Py_ssize_t stop, char* tile
) noexcept nogil:
    cdef const Table* table = job.table
    cdef Row row = table.row
    cdef Matrix column = table.columns[VALUES]
    cdef const int64_t* slots = part.slots
    cdef Py_ssize_t g, k, nbytes = widened(row).nbytes
    cdef char* to = tile
    cdef int64_t key
    for g in range(start, stop):
        if slots[g] >= 0:
            load_row(to, row_at(column, slots[g]), row)
        else:  # only in a trial
            key = key_of(job.groups.seed, part.hashes[g])
            first_rows(table, &key, NULL, 1, to, True)
        to += nbytes
    for k in range(job.states):
        column, to = table.columns[STATE + k], tile + (k + 1) * job.tile_bytes
        for g in range(start, stop):
            if slots[g] >= 0:
                copy_row(to, row_at(column, slots[g]), column.stride)
            else:
                first_state(table, k, to, 1)
            to += column.stride


cdef inline void store_tile(
    const Update* job, const Partition* part, Py_ssize_t start, Py_ssize_t stop, char* tile
) noexcept nogil:
    cdef const Table* table = job.table
    cdef Row row = table.row
    cdef Matrix column = table.columns[VALUES]
    cdef const int64_t* slots = part.slots
    cdef Py_ssize_t g, k, nbytes = widened(row).nbytes
    cdef char* source = tile
    cdef char* to
    for g in range(start, stop):
        to = row_at(column, slots[g])
        if not is_half(row.element):
            copy_row(to, source, nbytes)
        elif job.formula == ADD:
            narrow(<uint16_t*>to, <float*>source, row.width, row.element)
        else:
            dither(
                <uint16_t*>to, <float*>source, row.width, row.element,
                stream(table.seed, key_of(job.groups.seed, part.hashes[g]), table.step),
            )
        record_write(table, slots[g], part.counts[g])
        source += nbytes
    for k in range(job.states):
        column, source = table.columns[STATE + k], tile + (k + 1) * job.tile_bytes
        for g in range(start, stop):
            copy_row(row_at(column, slots[g]), source, column.stride)
            source += column.stride


cdef inline void measure(
    const Update* job, const char* tile, Py_ssize_t start, Py_ssize_t rows, Extremes* extremes
) noexcept nogil:
    """Raise `extremes` to the magnitudes in some rows of a tile."""
    cdef Row row = job.terms.row
    cdef Py_ssize_t k, nbytes, itemsize = 8 if row.element == FLOAT64 else 4
    cdef const char* at = tile + start * row.nbytes
    extremes.value = max(extremes.value, magnitude(at, rows * row.width, row.element))
    for k in range(job.states):
        nbytes = job.table.columns[STATE + k].stride
        at = tile + (k + 1) * job.tile_bytes + start * nbytes
        extremes.state = max(extremes.state, magnitude(at, rows * nbytes // itemsize, row.element))


cdef void find_overflow(
    const Update* job, const Partition* part, Py_ssize_t start, Py_ssize_t stop, const char* tile,
    Extremes* extremes,
) noexcept nogil:
    cdef Extremes one
    cdef Py_ssize_t g
    for g in range(start, stop):
        one.value = one.state = 0
        measure(job, tile, g - start, 1, &one)
        if one.value > job.limit or one.state == INFINITY:
            extremes.culprit = min(extremes.culprit, <int64_t>part.first[g])


cdef void update_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef const Update* job = <Update*>context
    cdef Partition part = job.groups.part[p]
    cdef char* sums = share_of(job.sums, thread)
    cdef char* tile = share_of(job.tiles, thread)
    cdef char* s = tile + job.tile_bytes
    cdef char* t = s + job.tile_bytes
    cdef Extremes* extremes = <Extremes*>share_of(job.extremes, thread)
    cdef Row row = job.terms.row
    cdef Py_ssize_t g, rows, start = 0
    prefetch_tile(job, &part, 0)
    if not job.groups.is_summed:
        sum_part(&job.terms, &part, sums)
    while start < part.groups:
        rows = min(job.tile_rows, part.groups - start)
        prefetch_tile(job, &part, start + rows)
        load_tile(job, &part, start, start + rows, tile)
        if job.groups.is_summed:  # a formula may overwrite its gradients
            sums = t + job.tile_bytes
            prefetch_row(row_at(job.terms.rows, start + rows), rows * row.nbytes, FAR)
            memcpy(sums, row_at(job.terms.rows, start), rows * row.nbytes)
        if row.element == FLOAT32:
            run_formula(job, <float*>tile, <float*>sums, <float*>s, <float*>t, rows)
        elif row.element == FLOAT64:
            run_formula(job, <double*>tile, <double*>sums, <double*>s, <double*>t, rows)
        else:
            for g in range(rows):
                add_integers(tile + g * row.nbytes, sums + g * row.nbytes, row)
        if job.table.learns:
            measure(job, tile, 0, rows, extremes)
        if not job.limit:
            store_tile(job, &part, start, start + rows, tile)
        elif extremes.value > job.limit or extremes.state == INFINITY:
            find_overflow(job, &part, start, start + rows, tile, extremes)
        start += rows
        sums += rows * row.nbytes


cdef int set_rule(Update* job, rule) except -1:
    """Start a job afresh. With no rule it adds its terms."""
    cdef int k
    memset(job, 0, sizeof(Update))
    if rule is not None:
        formula, settings, job.weight_decay, job.ratio_limit = <tuple>rule
        job.formula = FORMULAS[formula]
        for k in range(len(<tuple>settings)):
            job.settings[k] = (<tuple>settings)[k]


cdef int allocate_update(Update* job, const Table* table, GroupedKeys batch) except -1:
    cdef Row row = job.terms.row
    job.table, job.groups = table, &batch.job
    if job.formula != ADD:
        job.states = (table.columns[STATE].stride > 0) + (table.columns[STATE + 1].stride > 0)
    job.tile_rows = max(1, min(32, TILE // row.width))
    job.tile_bytes = round_to_lines(job.tile_rows * row.nbytes)
    cdef Py_ssize_t sums = job.tile_rows if batch.job.is_summed else batch.most_groups()
    job.extremes = job.tiles = job.sums = batch.scratch(
        LINE + 3 * job.tile_bytes + sums * row.nbytes
    )
    job.tiles.data += LINE
    job.sums.data += LINE + 3 * job.tile_bytes
