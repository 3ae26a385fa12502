# The object that owns a table's memory and starts the kernels on it. Reads take the lock
# themselves, so that a small one is a single call; for the rest, the caller holds it.

from cpython.pystate cimport PyThreadState
from libc.stdint cimport UINT64_MAX, int64_t, uint8_t, uint64_t

from sparsetable._store.cpu.buffer cimport Buffer, borrow, new_buffer
from sparsetable._store.lock cimport Lock

import math

from sparsetable._store.base import MAX_ROWS, absent_error

cdef dict DISTRIBUTIONS = {"constant": CONSTANT, "uniform": UNIFORM, "normal": NORMAL}
COLUMN_NUMBERS = {"keys": KEYS, "values": VALUES, "usage": USAGE, "changed": CHANGED}
STATE_NUMBERS = (STATE, STATE + 1)


cdef Buffer new_column(int column, Py_ssize_t nbytes):
    # Huge pages speed up random access, but the last one is partly wasted: worth it late for
    # the narrow columns that no lookup reads.
    return new_buffer(nbytes, (16 if column == KEYS or column == CHANGED else 4) * HUGE_PAGE)


cdef class Core:
    cdef Table table
    cdef Buffer buckets
    cdef list buffers
    cdef tuple shape
    cdef cnp.dtype read_dtype
    cdef public Py_ssize_t version
    cdef readonly bint is_borrowed
    cdef readonly Lock lock
    cdef readonly Py_ssize_t capacity, removals
    # No value, and no optimizer state, is larger in magnitude than these.
    cdef public double _value_bound, _state_bound

    def __cinit__(self, layout, *args):
        cdef Table* table = &self.table
        self.lock, self.shape, self.read_dtype = Lock(), layout.shape, layout.read_dtype
        table.row = row_of(layout.dtype, math.prod(layout.shape))
        table.columns[KEYS].stride, table.columns[VALUES].stride = 8, table.row.nbytes
        table.index.seed = secrets.randbits(64)
        if layout.padding_key is not None:
            table.has_padding, table.padding_key = True, layout.padding_key
        if layout.first is not None:
            table.learns, table.seed = True, layout.first.seed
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

    def set_tick(self, uint64_t tick):
        self.table.tick = tick

    def _nbytes(self):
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
            if job.lacking and job.missing == ERROR:
                raise absent_error(self.absent_among(keys))
        finally:
            self.lock.release_read()

    cdef list absent_among(self, cnp.ndarray keys):
        cdef const int64_t* key = integers_of(keys)
        return [
            key[i] for i in range(cnp.PyArray_SIZE(keys))
            if self.slot_of(key[i]) < 0 and not is_padding(&self.table, key[i])
        ]

    cdef inline int64_t slot_of(self, int64_t key) noexcept:
        cdef uint64_t hash = hash_of(self.table.index.seed, key)
        cdef int64_t slot
        look(locate(&self.table.index, hash), hash, self.table.size, &slot)
        return slot

    def contains(self, int64_t key):
        self.lock.acquire_read()
        cdef bint found = self.slot_of(key) >= 0
        self.lock.release_read()
        return found

    def find(self, cnp.ndarray keys not None):
        cdef cnp.ndarray slots = new_like(keys, (), INT64)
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
            found=NULL, rows=<char*>data_of(out), lacking=False,
        )
        job.offsets, job.weights = integers_of(offsets), data_of(weights)
        job.pooling, job.winners = POOLINGS[mode], integers_of(winners)
        cdef Py_ssize_t work = work_for(&self.table, job.read.n + job.bags)
        cdef int threads = threads_for(work)
        cdef Py_ssize_t rows = min(job.read.chunk, job.read.n)
        _memory = new_scratch(&job.scratch, rows * read_row(&self.table).nbytes, threads)
        job.tasks = pieces(job.read.n + job.bags, job.read.chunk)
        self.run_read(pool_task, &job.read, job.tasks, work, threads, keys)
        return out

    # ---- Writing: group the batch, allocate, and only then change the table

    cpdef require_writable(self):
        if self.is_borrowed:
            raise ValueError(
                "the table is read-only, since it was loaded with mmap=True; "
                "table.copy() gives one that can be changed"
            )

    def _group(self, cnp.ndarray keys not None, cnp.ndarray sources, cnp.ndarray counts):
        self.require_writable()
        cdef Batch batch = group(&self.table, keys, sources, counts, widened(self.table.row).nbytes)
        batch.version = self.version
        return batch

    cdef int make_room(self, Batch batch) except -1:
        cdef Py_ssize_t needed = self.table.size + batch.job.absent
        if batch.version != self.version:
            raise RuntimeError("the table was changed from inside one of its own calls")
        if needed > self.capacity:
            # Growing is cheap, so little is kept spare.
            spare = min(needed, (128 << 10) // work_for(&self.table, 1))
            self._resize(max(needed, min(needed + spare, MAX_ROWS)), needed)
        else:
            self.grow_index(needed)
        self.version += 1

    def _set(self, Batch batch not None, cnp.ndarray values):
        cdef cnp.ndarray is_new = np.zeros(batch.job.n, bool)
        cdef Write job = Write(
            table=&self.table, groups=&batch.job, values=Matrix(NULL, 0),
            is_new=<uint8_t*>data_of(is_new),
        )
        if values is not None:
            values = as_matrix(values)
            job.values = matrix_of(values)
        self.make_room(batch)
        cdef PyThreadState* state = release_gil(batch.job.work)
        add_new_keys(&job)
        run(set_task, &job, batch.job.parts, batch.job.threads)
        restore_gil(state)
        return is_new

    def _try(self, Batch batch not None, rows, weights, rule, double limit):
        """The position of the first key that this step would take past `limit`, or None."""
        cdef Update job
        rows = as_matrix(rows)
        plan_update(&job, &self.table, batch, terms_of(rows, weights), rule)
        job.limit = limit
        cdef PyThreadState* state = release_gil(batch.job.work)
        cdef Outcome outcome = run_update(&job)
        restore_gil(state)
        return outcome.culprit if outcome.culprit < batch.job.n else None

    def _update(self, Batch batch not None, rows, weights, rule):
        """Take a step, or with no rule add the rows."""
        cdef Write write = Write(
            table=&self.table, groups=&batch.job, values=Matrix(NULL, 0), is_new=NULL
        )
        cdef Update job
        rows = as_matrix(rows)
        plan_update(&job, &self.table, batch, terms_of(rows, weights), rule)
        self.make_room(batch)
        self.table.step += rule is not None
        cdef PyThreadState* state = release_gil(batch.job.work)
        add_new_keys(&write)
        # A step shows in its rows' usage, so it is spared a cache miss for each one's CHANGED.
        cdef Table table = self.table
        if job.formula != ADD and table.columns[USAGE].stride:
            table.columns[CHANGED].stride = 0
        job.table = &table
        cdef Outcome outcome = run_update(&job)
        restore_gil(state)
        # Rounding to half precision may add up to a part in 128.
        self._value_bound = max(self._value_bound, 1.01 * outcome.value)
        self._state_bound = max(self._state_bound, outcome.state)

    def _erase(self, cnp.ndarray keys not None):
        self.require_writable()
        cdef Batch batch = group(&self.table, keys, None, None, LINE)
        cdef Py_ssize_t n = batch.job.n
        cdef cnp.ndarray erased = new_rows(n, (), INT64), slots = np.zeros(2 * n, np.uint32)
        cdef Erase job = Erase(
            table=&self.table, groups=&batch.job, parity=0, erased=0, moves=0,
            keys=integers_of(erased), holes=<uint32_t*>data_of(slots),
            movers=<uint32_t*>data_of(slots) + n,
        )
        cdef PyThreadState* state = release_gil(work_for(&self.table, n))
        erase_keys(&job)
        restore_gil(state)
        self.version += job.erased > 0
        self.removals += job.erased
        return erased[:job.erased]

    # ---- Memory

    cdef void adopt(self, int column, Buffer buffer) noexcept:
        self.buffers[column], self.table.columns[column].data = buffer, buffer.data

    cdef void adopt_index(self, Buffer buckets, uint64_t old_size, uint64_t cursor) noexcept:
        cdef Index* index = &self.table.index
        self.buckets, index.buckets = buckets, <Bucket*>buckets.data
        index.size = buckets.size // sizeof(Bucket) - SPARE
        index.old_size, index.cursor = old_size or index.size, cursor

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
        cdef Buffer buckets = new_index(0)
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

    def _memory(self, int column):
        return self.buffers[column]

    def _swap(self, Core other not None):
        cdef Table table = self.table
        self.table, other.table = other.table, table
        other.table.step = self.table.step
        self.buckets, other.buckets = other.buckets, self.buckets
        self.buffers, other.buffers = other.buffers, self.buffers
        self.capacity, other.capacity = other.capacity, self.capacity
        self.is_borrowed, other.is_borrowed = other.is_borrowed, self.is_borrowed
        self._value_bound, other._value_bound = other._value_bound, self._value_bound
        self._state_bound, other._state_bound = other._state_bound, self._state_bound
        self.removals += 1
        self.version += 1

    # ---- Mapped files. A change to Bucket, hash_of or home needs a new INDEX_VERSION.

    def _index(self, uint64_t budget):
        """The buckets and their numbers: new ones if most are spare and `budget` bytes will do."""
        cdef Index index = self.table.index
        cdef Buffer buckets = self.buckets
        cdef uint64_t size = size_for(self.table.size)
        if 2 * size < index.size and size * sizeof(Bucket) <= budget and not self.is_borrowed:
            buckets = index_of(&self.table, self.table.size, &index)
        return buckets, dict(seed=index.seed, old_size=index.old_size, cursor=index.cursor)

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


cdef Buffer new_index(Py_ssize_t rows):
    return new_buffer((size_for(rows) + SPARE) * sizeof(Bucket), HUGE_PAGE)


cdef Buffer index_of(const Table* table, Py_ssize_t rows, Index* index):
    """New buckets for the table's keys, which `index` describes; None if a key repeats."""
    cdef Buffer buckets = new_index(rows)
    index[0] = Index(
        buckets=<Bucket*>buckets.data, size=size_for(rows), old_size=size_for(rows), cursor=0,
        seed=secrets.randbits(64), jammed=False,  # keys may have been chosen against the old seed
    )
    return buckets if build_index(index, keys_of(table), table.size) else None
