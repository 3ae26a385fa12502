# The object that owns a table's memory and starts the kernels on it. Reads, plans and commits
# take the lock themselves, so no signal handler runs inside one. For the rest, the caller holds it.
#
# Uses: arrays, rows/row, rows/magnitude, index/buckets, index/growth, index/build, index/packing,
#   table, rows/first_values, reading/read, reading/pool, reading/plain_sums, grouping/group,
#   grouping/sum, writing/write, writing/update, writing/in_place, writing/overflow, writing/erase

cdef dict DISTRIBUTIONS = {"constant": CONSTANT, "uniform": UNIFORM, "normal": NORMAL}
COLUMN_NUMBERS = {"keys": KEYS, "values": VALUES, "usage": USAGE, "changed": CHANGED}
cdef str OVERFLOW = base.OVERFLOW_MESSAGE
STATE_NUMBERS = (STATE, STATE + 1)


cdef Buffer new_column(int column, Py_ssize_t nbytes):
    # Huge pages speed up random access, but the last one is partly wasted: worth it late for
    # the narrow columns that no lookup reads.
    return new_buffer(nbytes, (16 if column == KEYS or column == CHANGED else 4) * HUGE_PAGE)


cdef enum Kind:
    SETTING
    UPDATING
    ERASING


cdef struct Change:
    # What a write does to a table, without the GIL.
    Kind kind
    uint64_t tick
    Write write
    Update update
    Extremes extremes


cdef void apply_change(Change* change) noexcept nogil:
    cdef Table* table = change.write.table
    cdef Groups* groups = change.write.groups
    cdef bint is_step = change.kind == UPDATING and change.update.formula != ADD
    cdef Table view
    table.step, table.tick = table.step + is_step, change.tick
    add_new_keys(&change.write)
    if change.kind == SETTING:
        run(set_task, &change.write, groups.parts, groups.threads)
        return
    view = table[0]
    # A step shows in its rows' usage, so it is spared a cache miss for each one's CHANGED.
    if is_step and view.columns[USAGE].stride:
        view.columns[CHANGED].stride = 0
    change.update.table = &view
    change.extremes = run_update(&change.update)
    change.extremes.value *= 1.01  # rounding to half precision may add a part in 128


@cython.final
@cython.no_gc
cdef class Plan:
    """A write's grouped keys and working memory, good while the table is at `revision`."""

    cdef Change change
    cdef Erase erase
    cdef GroupedKeys batch
    cdef cnp.ndarray keys, sources, counts
    cdef object inputs  # the other arrays that the jobs point into
    cdef Matrix others[COLUMNS]  # what a put writes beside the values
    cdef cnp.ndarray slots  # of a put
    cdef double largest  # of a step's terms
    cdef bint is_summed
    cdef Py_ssize_t revision
    cdef readonly object result
    cdef readonly Py_ssize_t size


cdef Plan new_plan(Kind kind, cnp.ndarray keys, cnp.ndarray counts, uint64_t tick):
    cdef Plan plan = Plan.__new__(Plan)
    plan.change.kind, plan.change.tick, plan.keys, plan.counts = kind, tick, keys, counts
    return plan


cdef Plan new_step(gradient, rule, uint64_t tick=0):
    """With no rule, it adds the terms. Nothing here needs a table's lock."""
    keys, rows, sources, weights, counts, top, is_summed = <tuple>gradient
    cdef Plan plan = new_plan(UPDATING, keys, counts, tick)
    rows = as_matrix(rows)
    plan.sources, plan.is_summed = sources, is_summed
    plan.inputs = rows if weights is None else (rows, weights)
    set_rule(&plan.change.update, rule)
    plan.change.update.terms = terms_of(rows, weights)
    if rule is not None:
        plan.largest = largest(rows) if top is None else top
        if top is None and weights is not None:
            plan.largest *= largest(weights.reshape(1, -1))
    return plan


cdef class Core:
    cdef Table table
    cdef Buffer buckets
    cdef list buffers
    cdef tuple shape
    cdef cnp.dtype read_dtype
    cdef readonly Py_ssize_t trials  # steps that were tried first, for want of a proof
    cdef readonly Py_ssize_t revision  # grows with whatever makes a plan useless
    cdef public Py_ssize_t created
    cdef readonly bint is_borrowed
    cdef public bint pools_alone  # on one thread
    cdef public Lock lock
    cdef readonly Py_ssize_t capacity, removals, version
    cdef public double value_bound, state_bound

    def __cinit__(self, layout, *args):
        cdef Table* table = &self.table
        self.lock, self.shape, self.read_dtype = Lock(), layout.shape, layout.read_dtype
        if layout.quantization is None:
            table.row = row_of(layout.dtype, layout.width)
        else:
            table.row = quantized_row(layout.quantization.bits, layout.width)
        table.columns[KEYS].stride, table.columns[VALUES].stride = 8, table.row.nbytes
        table.index.seed = secrets.randbits(64)
        if layout.padding_key is not None:
            table.has_padding, table.padding_key = True, layout.padding_key
        if layout.first is not None:
            table.learns, table.seed = layout.learns, layout.first.seed
            table.distribution = DISTRIBUTIONS[layout.first.distribution]
            table.shift, table.scale = layout.first.shift, layout.first.scale
        self._empty()

    def __len__(self):
        self.lock.acquire_read()
        cdef Py_ssize_t size = self.table.size
        self.lock.release_read()
        return size

    @property
    def step(self):
        return self.table.step

    @step.setter
    def step(self, uint64_t step):
        self.table.step = step
        self.revision += 1

    @property
    def nbytes(self):
        return self.buckets.size + sum([(<Buffer>buffer).size for buffer in self.buffers])

    # ---- Reading

    cdef int search(
        self, cnp.ndarray keys, int64_t* slots, void* found, void* rows, Missing missing
    ) except -1:
        cdef Read job = Read(
            table=&self.table, keys=integers_of(keys), n=cnp.PyArray_SIZE(keys), chunk=CHUNK,
            missing=missing, slots=slots, found=<uint8_t*>found, rows=<char*>rows, lacking=False,
        )
        cdef Py_ssize_t work = work_for(&self.table, job.n) if rows else job.n * LINE
        if rows:
            job.chunk = chunk_for(self.table.row.nbytes)
        self.run_read(find_task, &job, pieces(job.n, job.chunk), work, threads_for(work), keys)

    cdef int run_read(
        self, Task task, Read* job, Py_ssize_t tasks, Py_ssize_t work, int threads, keys
    ) except -1:
        self.lock.acquire_read()
        cdef PyThreadState* state = release_gil(work)
        run(task, job, tasks, threads)
        restore_gil(state)
        try:
            absent = self.absent_among(keys) if job.lacking and job.missing == ERROR else None
        finally:
            self.lock.release_read()
        if absent is not None:
            raise absent_error(absent)

    cdef list absent_among(self, cnp.ndarray keys):
        cdef const int64_t* key = integers_of(keys)
        return [
            key[i] for i in range(cnp.PyArray_SIZE(keys))
            if self.slot_of(key[i]) < 0 and not is_padding(&self.table, key[i])
        ]

    cdef inline int64_t slot_of(self, int64_t key) noexcept:
        cdef uint64_t hash = hash_of(self.table.index.seed, key)
        cdef int64_t slot
        look(locate(&self.table.index, hash), hash, &slot)
        return slot if slot < self.table.size else -1

    def contains(self, int64_t key):
        self.lock.acquire_read()
        cdef bint found = self.slot_of(key) >= 0
        self.lock.release_read()
        return found

    def find(self, cnp.ndarray keys not None, cnp.ndarray out=None):
        cdef cnp.ndarray slots = new_like(keys, (), INT64) if out is None else out
        self.search(keys, integers_of(slots), NULL, NULL, KEEP)
        return slots

    def has(self, cnp.ndarray keys not None):
        cdef cnp.ndarray found = new_like(keys, (), BOOL)
        self.search(keys, NULL, data_of(found), NULL, KEEP)
        return found

    def read(
        self, cnp.ndarray keys not None, missing, cnp.ndarray out=None, cnp.ndarray found=None
    ):
        if out is None:
            out = new_like(keys, self.shape, self.read_dtype)
        self.search(keys, NULL, data_of(found), data_of(out), MISSING[missing])
        return out

    def pool(
        self, cnp.ndarray keys not None, cnp.ndarray offsets not None, mode, cnp.ndarray weights,
        missing, cnp.ndarray winners=None,
    ):
        cdef Pool job
        job.bags = cnp.PyArray_SIZE(offsets) - 1
        cdef cnp.ndarray out = new_rows(job.bags, self.shape, self.read_dtype)
        job.read = Read(
            table=&self.table, keys=integers_of(keys), n=cnp.PyArray_SIZE(keys),
            chunk=chunk_for(self.table.row.nbytes), missing=MISSING[missing], slots=NULL,
            found=NULL, rows=NULL, lacking=False,
        )
        job.out = Matrix(<char*>data_of(out), read_row(&self.table).nbytes)
        job.offsets, job.weights = integers_of(offsets), data_of(weights)
        job.pooling, job.winners = POOLINGS[mode], integers_of(winners)
        cdef Py_ssize_t work = work_for(&self.table, job.read.n + job.bags)
        cdef Task task = plain_sum_task if sums_in_place(&job, 8) else pool_task
        cdef bint is_alone = self.pools_alone or task == plain_sum_task and work < UNSHARED
        cdef int threads = 1 if is_alone else threads_for(work)
        cdef Py_ssize_t rows = min(job.read.chunk, job.read.n)
        _memory = new_scratch(&job.scratch, rows * read_row(&self.table).nbytes, threads)
        job.tasks = pieces(job.read.n + job.bags, job.read.chunk)
        self.run_read(task, &job.read, job.tasks, work, threads, keys)
        return out

    # ---- Writing. A plan groups the batch and allocates; only its commit changes the table.

    cpdef require_writable(self):
        if self.is_borrowed:
            raise ValueError(
                "the table is read-only, since it was loaded with mmap=True; "
                "table.copy() gives one that can be changed"
            )

    cdef int begin(self, Plan plan, bint is_parallel, Arena memory=None) except -1:
        """Give a plan the memory to group its keys in this table."""
        if self.is_borrowed:
            self.require_writable()
        cdef Py_ssize_t nbytes = widened(self.table.row).nbytes
        plan.batch = new_batch(
            &self.table, plan.keys, plan.sources, plan.counts,
            LINE if plan.change.kind == ERASING else nbytes, is_parallel, NULL, 0, plan.is_summed,
            memory,
        )
        plan.change.write.table, plan.change.write.groups = &self.table, &plan.batch.job
        plan.revision = self.revision

    cdef int check_update(self, Plan plan) except -1:
        """Allocate for a grouped step, and raise if it would overflow."""
        cdef Update* job = &plan.change.update
        cdef double top = plan.largest * plan.batch.most_repeats()
        allocate_update(job, &self.table, plan.batch)
        if job.formula == ADD or fits(job, self.table.row, top, self.value_bound, self.state_bound):
            return 0
        cdef Update trial = job[0]
        trial.limit = largest_finite(self.table.row.element)
        cdef PyThreadState* state = release_gil(plan.batch.job.work)
        cdef Py_ssize_t culprit = run_update(&trial).culprit
        restore_gil(state)
        self.trials += 1
        if culprit < plan.batch.job.n:
            raise FloatingPointError(OVERFLOW.format(integers_of(plan.keys)[culprit]))

    cdef int make_room(self, Plan plan) except -1:
        plan.size = self.table.size + plan.batch.job.absent
        if plan.size > self.capacity:
            # Growing is cheap, so little is kept spare.
            spare = min(plan.size, (128 << 10) // work_for(&self.table, 1))
            self._resize(max(plan.size, min(plan.size + spare, MAX_ROWS)), plan.size)
        else:
            self.grow_index(plan.size)
        plan.revision = self.revision

    cdef void note_write(self, Plan plan) noexcept:
        self.value_bound = max(self.value_bound, plan.change.extremes.value)
        self.state_bound = max(self.state_bound, plan.change.extremes.state)
        self.version, self.revision = self.version + 1, self.revision + 1
        self.created += plan.batch.job.absent

    cdef Plan planned(self, Plan plan, bint reserve=True):
        self.lock.acquire_write()
        try:
            self.begin(plan, True)
            plan.batch.run()
            if plan.change.kind == UPDATING:
                self.check_update(plan)
            if reserve:
                self.make_room(plan)
        finally:
            self.lock.release_write()
        return plan

    def plan_write(self, cnp.ndarray keys not None, rows, counts=None, uint64_t tick=0):
        cdef Plan plan = new_plan(SETTING, keys, counts, tick)
        plan.result = np.zeros(cnp.PyArray_SIZE(keys), bool)
        plan.change.write.is_new = <uint8_t*>data_of(plan.result)
        if rows is not None:
            plan.inputs = as_matrix(rows)
            plan.change.write.values = matrix_of(plan.inputs)
            plan.change.extremes.value = largest(plan.inputs) if self.table.learns else 0
        return self.planned(plan)

    def _plan_put(self, keys, values, dict others):
        """A write that also sets other columns, given by number."""
        others = {column: as_matrix(rows) for column, rows in others.items()}
        cdef Plan plan = self.plan_write(keys, values)
        plan.inputs = plan.inputs, others
        plan.slots = new_like(keys, (), INT64)
        for column, rows in others.items():
            plan.others[<int>column] = matrix_of(rows)
        return plan

    def plan_add(self, keys, rows, counts, uint64_t tick):
        return self.planned(new_step(Gradient(keys, rows, counts=counts), None, tick))

    def plan_step(self, gradient, rule):
        return self.planned(new_step(gradient, rule))

    def check(self, gradient, rule):
        self.require_writable()
        cdef Plan plan = new_step(gradient, rule)
        cdef double top = plan.largest * cnp.PyArray_SIZE(plan.keys)
        if not fits(&plan.change.update, self.table.row, top, self.value_bound, self.state_bound):
            self.planned(plan, False)
        return gradient._replace(largest=plan.largest)

    def plan_erase(self, cnp.ndarray keys not None, Plan after=None):
        cdef Plan plan = self.planned(new_plan(ERASING, keys, None, 0), False)
        cdef Py_ssize_t p, found = 0, n = cnp.PyArray_SIZE(keys)
        plan.revision += after is not None
        plan.inputs, plan.result = np.zeros(2 * n, np.uint32), new_rows(n, (), INT64)
        for p in range(plan.batch.job.parts):
            found += plan.batch.job.part[p].groups - plan.batch.job.part[p].absent
        plan.result = plan.result[:found]  # the kernel may write one key beyond these
        plan.erase = Erase(
            table=&self.table, groups=&plan.batch.job, parity=0, erased=0, moves=0,
            keys=integers_of(plan.result), holes=<uint32_t*>data_of(plan.inputs),
            movers=<uint32_t*>data_of(plan.inputs) + n,
        )
        return plan

    def is_current(self, Plan plan not None):
        return plan.revision == self.revision

    def cancel_plans(self):
        self.revision += 1

    @property
    def writes_in_one_call(self):
        return not self.lock.turns  # another writer would likely come between plan and commit

    def commit(self, Plan plan not None):
        cdef PyThreadState* state
        self.lock.acquire_write()
        cdef bint is_current = plan.revision == self.revision
        if is_current and plan.change.kind == ERASING:
            self.commit_erase(plan)
        elif is_current:
            state = release_gil(plan.batch.job.work)
            apply_change(&plan.change)
            restore_gil(state)
            self.note_write(plan)
            if plan.slots is not None:
                self.commit_put(plan)
        self.lock.release_write()
        return is_current

    def commit_and_call(self, plan, then):
        if is_done := self.commit(plan):
            then()
        return is_done

    cdef void commit_put(self, Plan plan) noexcept:
        cdef int64_t* slots = integers_of(plan.slots)
        cdef Py_ssize_t i, c, ahead, n = plan.batch.job.n
        cdef Matrix column
        self.search(plan.keys, slots, NULL, NULL, KEEP)
        for c in range(COLUMNS):
            column = self.table.columns[c]
            ahead = rows_ahead(column.stride)
            for i in range(n if plan.others[c].data else 0):
                prefetch_row(row_at(column, slots[min(i + ahead, n - 1)]), column.stride, WRITE)
                copy_row(row_at(column, slots[i]), row_at(plan.others[c], i), column.stride)

    cdef void commit_erase(self, Plan plan) noexcept:
        # The write before it may have changed the seed, and then the index is rebuilt.
        self.table.index.jammed |= self.table.index.seed != plan.batch.job.seed
        cdef PyThreadState* state = release_gil(work_for(&self.table, plan.batch.job.n))
        erase_keys(&plan.erase)
        restore_gil(state)
        self.version, self.revision = self.version + (plan.erase.erased > 0), self.revision + 1
        self.removals += plan.erase.erased

    # ---- Memory

    cdef void adopt(self, int column, Buffer buffer) noexcept:
        self.buffers[column], self.table.columns[column].data = buffer, buffer.data
        self.revision += 1

    cdef void adopt_index(self, Buffer buckets, uint64_t old_size, uint64_t cursor) noexcept:
        cdef Index* index = &self.table.index
        self.buckets, index.buckets = buckets, <Bucket*>buckets.data
        index.size = buckets.size // sizeof(Bucket) - SPARE
        index.old_size, index.cursor = old_size or index.size, cursor
        self.revision += 1

    cdef int grow_index(self, Py_ssize_t rows) except -1:
        """Begin to move to a larger size, if the index is too small for `rows`."""
        cdef Index* index = &self.table.index
        if is_crowded(index.size, rows):
            keep_moving(index, index.size)
            unjam(index, keys_of(&self.table), self.table.size)
            buckets = self.buckets.resized((size_for(rows) + SPARE) * sizeof(Bucket))
            self.adopt_index(buckets, index.size, UINT64_MAX)

    cdef int size_columns(self, Py_ssize_t capacity) except -1:
        cdef int column
        for column in range(COLUMNS):
            nbytes = capacity * self.table.columns[column].stride
            self.adopt(column, (<Buffer>self.buffers[column]).resized(nbytes))

    def _resize(self, Py_ssize_t capacity, Py_ssize_t indexed):
        """Give the columns room for `capacity` rows, and the index for at least `indexed`."""
        self.require_writable()
        if capacity > MAX_ROWS:
            raise ValueError(f"a table holds at most {MAX_ROWS:,} rows; shard it to hold more")
        try:
            self.size_columns(capacity)
            self.grow_index(indexed)
        except MemoryError:
            self.size_columns(self.capacity)
            raise
        self.capacity = capacity

    def _fit_index(self, Py_ssize_t rows, double tolerance):
        """Rebuild the index for `rows`, if it is over `tolerance` times the size that they need."""
        self.require_writable()
        if self.table.index.size > tolerance * size_for(rows):
            self._reindex(rows)

    def _reindex(self, Py_ssize_t rows):
        """Index the keys anew, with room for `rows`. False if one repeats."""
        cdef Index index
        buckets = index_of(&self.table, rows, &index)
        if buckets is not None:
            self.adopt_index(buckets, 0, 0)
            self.table.index.seed = index.seed
        return buckets is not None

    def _expose(self, Py_ssize_t rows):
        """Give an empty table slots for the caller to fill in and then index."""
        self._empty()
        # All its pages are about to be touched, and small ones would take five times as long.
        self.adopt(KEYS, new_buffer(0, 2 * HUGE_PAGE))
        self._resize(rows, 0)
        self.table.size = rows

    def _empty(self):
        self.require_writable()
        cdef Buffer buckets = new_index(size_for(0))
        cdef int column
        self.buffers = [new_column(column, 0) for column in range(COLUMNS)]
        for column in range(COLUMNS):
            self.adopt(column, self.buffers[column])
        self.adopt_index(buckets, 0, 0)
        self.removals += self.table.size
        self.table.size = self.capacity = 0
        self.version += 1

    def _set_columns(self, dict columns, bint keep=False):
        """Lay out columns, given as {number: (bytes a row, the value that a state starts at)}."""
        cdef Table* table = &self.table
        cdef int column
        buffers = self.buffers if keep else {
            column: new_column(column, self.capacity * columns[column][0]) for column in columns
        }
        for column, (stride, value) in columns.items():
            table.columns[column].stride = stride
            self.adopt(column, buffers[column])
            if STATE <= column < STATE + 2:
                table.first_state[column - STATE] = value
                self.version += not keep
                if value and not keep:
                    first_state(table, column - STATE, table.columns[column].data, table.size)

    def _rows(self, int column, tuple shape, cnp.dtype dtype not None):
        """A view of a column. Its memory does not move while the view lasts."""
        cdef Py_ssize_t rows = len(self), count = rows
        for length in shape:
            count *= length
        flat = frombuffer(self.buffers[column], dtype, count) if count else np.empty(0, dtype)
        return cnp.PyArray_Reshape(flat, (rows, *shape)) if shape else flat

    # ---- Mapped files. A change to Bucket, hash_of or home needs a new INDEX_VERSION.

    def _index(self):
        """The buckets and their numbers."""
        cdef Index index = self.table.index
        return self.buckets, dict(seed=index.seed, old_size=index.old_size, cursor=index.cursor)

    def _packed_index(self):
        """How many buckets a packed copy of the index has, its pieces, and its numbers."""
        cdef uint64_t size = packed_size(self.table.size), seed = self.table.index.seed
        return size + SPARE, self._pieces(size, seed), dict(seed=seed, old_size=size, cursor=0)

    def _pieces(self, Py_ssize_t size, uint64_t seed):
        cdef Py_ssize_t start = 0, stop, length
        cdef cnp.ndarray piece, spilled = np.empty((0, sizeof(Bucket)), np.uint8)
        cdef Bucket* first
        cdef PyThreadState* state
        cdef bint has_room
        while start < size:
            stop = min(start + HUGE_PAGE // <Py_ssize_t>sizeof(Bucket), size)
            length = min(stop + LONGEST_RUN, size + SPARE) - start
            piece = new_rows(length, (sizeof(Bucket),), BYTE)
            piece[:len(spilled)], piece[len(spilled):] = spilled, 0
            first, state = <Bucket*>data_of(piece), release_gil(length * LINE)
            has_room = pack_piece(self.table.index, size, start, stop, first, first + length - 1)
            restore_gil(state)
            if not has_room or seed != self.table.index.seed:
                raise base.PackingError
            yield piece if stop == size else piece[:stop - start]
            start, spilled = stop, piece[stop - start:]

    def _borrow_index(self, buckets, uint64_t seed, old_size, uint64_t cursor):
        length = buckets.nbytes // sizeof(Bucket)
        if not 0 < old_size <= length - SPARE:
            raise ValueError(f"an index of {length} buckets cannot have grown from {old_size}")
        self.adopt_index(borrow(buckets), old_size, cursor)
        self.table.index.seed, self.is_borrowed = seed, True

    def _borrow(self, Py_ssize_t size, dict columns):
        """Read from arrays in place of the table's own memory."""
        for column, array in columns.items():
            self.adopt(column, borrow(array))
        self.table.size = self.capacity = size
        self.is_borrowed = True


cdef Buffer new_index(uint64_t size):
    return new_buffer((size + SPARE) * sizeof(Bucket), HUGE_PAGE)


cdef Buffer index_of(const Table* table, Py_ssize_t rows, Index* index):
    """New buckets for the table's keys, which `index` describes; None if a key repeats."""
    cdef uint64_t size = size_for(rows)
    if code_bits(table.row.element):  # it is there to be small, so even a small one has full load
        size = min(size, <uint64_t>(rows // 3 + 1))
    cdef Buffer buckets = new_index(size)
    index[0] = Index(
        buckets=<Bucket*>buckets.data, size=size, old_size=size, cursor=0,
        seed=secrets.randbits(64), jammed=False,  # keys may have been chosen against the old seed
    )
    return buckets if build_index(index, keys_of(table), table.size) else None
