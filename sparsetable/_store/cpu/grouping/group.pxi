# Grouping a batch's equal keys.
#
# The batch is radix-partitioned by the top bits of each hash, keeping batch order. A partition
# (`part`) is small enough to group in cache, and holds every occurrence of its keys. So one thread
# does all of a write for a partition, no two threads touch the same row, and no result depends on
# how many threads there are.
#
# Uses: arrays, index/buckets, table


cdef enum:
    MAX_PARTS = 1024
    PART_BYTES = 512 << 10  # a partition's summed rows should stay in the second-level cache
    PART_KEYS = 4096  # and its hash table near the first


cdef uint64_t PROCESS_SEED = secrets.randbits(64) | 1


cdef struct Partition:
    Py_ssize_t size, groups, absent, spilled
    uint64_t max_count
    # For each occurrence.
    uint32_t* positions  # in the batch
    uint32_t* sources  # of its row
    uint32_t* group
    # For each group, in order of first appearance.
    uint64_t* hashes
    uint32_t* first  # position in the batch
    uint32_t* counts
    int64_t* slots
    uint32_t* spills  # the new slots that wait for an entry in the index


cdef struct Occurrence:
    uint64_t hash
    uint32_t position, source


cdef struct Groups:
    const Table* table  # or NULL, and then every key is absent
    const int64_t* keys
    const int64_t* sources  # the row that goes with each key, or NULL: its own position
    const int64_t* counts  # the occurrences that each key stands for, or NULL
    const uint16_t* owners  # each key's partition, or NULL: the top bits of its hash
    uint64_t seed
    Py_ssize_t n, work, parts, largest_part, absent
    int threads, bits
    bint is_summed  # the keys are distinct, key i has row i, and one thread takes them all
    Partition* part
    Occurrence* occurrences  # each thread's share of the batch, sorted by partition
    Scratch starts  # for each share, the partitions' bounds and then their write cursors
    Scratch seen  # for each thread, a hash table of the keys seen so far in a partition
    uint64_t* hashes  # in batch order. Another thread may change the keys, but not these.
    uint64_t* is_new  # a bit for each position: the first occurrence of an absent key
    uint32_t* new_before  # for each word of is_new, the bits set in earlier words


cdef inline Py_ssize_t part_of(const Groups* job, Py_ssize_t position) noexcept nogil:
    return job.owners[position] if job.owners else job.hashes[position] >> 1 >> (63 - job.bits)


cdef void partition_task(void* context, Py_ssize_t share, int thread) noexcept nogil:
    cdef Groups job = (<Groups*>context)[0]
    cdef uint32_t* starts = <uint32_t*>share_of(job.starts, share)
    cdef uint32_t* next = starts + job.parts + 1
    cdef Py_ssize_t i, p, at, start = job.n * share // job.threads
    cdef Py_ssize_t stop = job.n * (share + 1) // job.threads
    cdef Partition arrays = job.part[0]
    cdef Occurrence* to
    memset(next, 0, job.parts * sizeof(uint32_t))
    for i in range(start, stop):
        job.hashes[i] = hash_of(job.seed, job.keys[i])
    for i in range(start, stop):
        next[part_of(&job, i)] += 1
    starts[0] = start
    for p in range(job.parts):
        starts[p + 1], next[p] = starts[p] + next[p], starts[p]
    if job.owners:  # one thread has all the batch, so there is nothing to collect later
        for i in range(start, stop):
            p = job.owners[i]
            at, next[p] = next[p], next[p] + 1
            arrays.hashes[at], arrays.positions[at] = job.hashes[i], i
        return
    for i in range(start, stop):
        p = part_of(&job, i)
        to = job.occurrences + next[p]
        next[p] += 1
        prefetch_to_write(to + 16)
        to.hash, to.position = job.hashes[i], i
        to.source = job.sources[i] if job.sources else i


cdef void lay_out_parts(Groups* job) noexcept nogil:
    """Give each partition its segment of the arrays."""
    cdef Partition arrays = job.part[0]
    cdef Partition* part
    cdef uint32_t* starts
    cdef Py_ssize_t p, share, at = 0
    for p in range(job.parts):
        part = &job.part[p]
        part.positions, part.sources = arrays.positions + at, arrays.sources + at
        part.group, part.hashes = arrays.group + at, arrays.hashes + at
        part.first, part.counts = arrays.first + at, arrays.counts + at
        part.slots = arrays.slots + at
        part.spills, part.spilled, part.size = arrays.spills + at, 0, 0
        for share in range(job.threads):
            starts = <uint32_t*>share_of(job.starts, share)
            part.size += starts[p + 1] - starts[p]
        job.largest_part = max(job.largest_part, part.size)
        at += part.size


cdef inline void collect(const Groups* job, Py_ssize_t p, Partition part) noexcept nogil:
    """Copy a partition's occurrences out of every thread's share, in batch order."""
    cdef Py_ssize_t share, i, at = 0
    cdef const uint32_t* starts
    cdef const Occurrence* occurrences = job.occurrences
    for share in range(job.threads):
        starts = <uint32_t*>share_of(job.starts, share)
        for i in range(pieces(min(starts[p + 1] - starts[p], 1024u), 4)):
            prefetch(occurrences + starts[p] + 4 * i)
    for share in range(job.threads):
        starts = <uint32_t*>share_of(job.starts, share)
        for i in range(<Py_ssize_t>starts[p], <Py_ssize_t>starts[p + 1]):
            part.hashes[at], part.positions[at] = occurrences[i].hash, occurrences[i].position
            part.sources[at] = occurrences[i].source
            at += 1


cdef inline Py_ssize_t hash_table_size(Py_ssize_t keys) noexcept nogil:
    """A power of two. The load is kept low while the table fits in cache, to avoid collisions."""
    cdef Py_ssize_t size = 16
    while size < max(3 * keys, min(8 * keys, 1 << 15)):
        size *= 2
    return size


cdef Py_ssize_t number_groups(
    uint64_t* hashes, uint32_t groups, Py_ssize_t n, uint32_t* seen, uint64_t size, uint32_t* group
) noexcept nogil:
    """Number the `n` hashes that follow `groups` distinct ones, and move new ones up to those.

    `seen` is a hash table of the groups' numbers. Returns how many there are then.
    """
    cdef const uint64_t* given = hashes + groups
    cdef uint64_t hash, at, multiplier = PROCESS_SEED
    cdef int shift = 64 - count_bits(size - 1)
    cdef Py_ssize_t i, prefetch_until = n - 32 if size > 1 << 16 else 0
    cdef uint32_t g
    # New and repeated keys take one path, since a branch between them would often be mispredicted.
    for i in range(n):
        if i < prefetch_until:
            prefetch(seen + (given[i + 32] * multiplier >> shift))
            prefetch(hashes + min(seen[given[i + 16] * multiplier >> shift], groups))
        hash = hashes[groups] = given[i]
        at = hash * multiplier >> shift  # a secret, since keys may be chosen for their hashes
        g = min(seen[at], groups)
        while hashes[g] != hash:
            at = (at + 1) & (size - 1)
            g = min(seen[at], groups)
        seen[at] = g
        if group:
            group[i] = g
        groups += g == groups
    return groups


cdef void group_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef Groups* job = <Groups*>context
    cdef Partition part = job.part[p]
    cdef uint32_t* seen = <uint32_t*>share_of(job.seen, thread)
    cdef Py_ssize_t i, size = hash_table_size(part.size)
    if not job.owners:
        collect(job, p, part)
    memset(seen, 0xFF, size * sizeof(uint32_t))
    part.groups = number_groups(part.hashes, 0, part.size, seen, size, part.group)
    for i in reversed(range(part.size)):
        part.first[part.group[i]] = part.positions[i]
    count_groups(&part, job.counts)
    if not job.owners:
        find_groups(&part, job.table)
    job.part[p] = part


cdef void list_distinct(void* context, Py_ssize_t p, int thread) noexcept nogil:
    """What partitioning and grouping would make of distinct keys, as one partition."""
    cdef Groups job = (<Groups*>context)[0]
    cdef Partition part = job.part[0]
    cdef Py_ssize_t i
    for i in range(job.n):
        job.hashes[i], part.first[i] = hash_of(job.seed, job.keys[i]), i
    for i in range(job.n):
        part.counts[i] = min(<uint64_t>job.counts[i], <uint64_t>0xFFFFFFFFu)
    part.size = part.groups = job.n
    part.hashes, part.max_count, part.spilled = job.hashes, 1, 0
    find_groups(&part, job.table)
    job.part[0] = part


cdef inline void count_groups(Partition* part, const int64_t* counts) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint32_t g, most = 0
    cdef uint64_t total
    memset(part.counts, 0, part.groups * sizeof(uint32_t))
    if counts:
        for i in range(part.size):
            g = part.group[i]
            total = part.counts[g] + <uint64_t>counts[part.positions[i]]
            part.counts[g] = min(total, <uint64_t>0xFFFFFFFFu)
        part.max_count = part.size
        return
    for i in range(part.size):
        part.counts[part.group[i]] += 1
    for i in range(part.groups):
        most = max(most, part.counts[i])
    part.max_count = most


cdef inline void find_groups(Partition* part, const Table* table) noexcept nogil:
    cdef Py_ssize_t n, g = 0, absent = 0
    if table:
        while g < part.groups:
            n = min(<Py_ssize_t>CHUNK, part.groups - g)
            probe(&table.index, part.hashes + g, n, table.size, part.slots + g)
            g += n
    else:
        memset(part.slots, 0xFF, part.groups * sizeof(int64_t))
    for g in range(part.groups):
        absent += part.slots[g] < 0
    part.absent = absent


cdef void number_new_keys(Groups* job) noexcept nogil:
    cdef Py_ssize_t p, g, word, words = pieces(job.n, 64)
    cdef Partition part
    cdef uint64_t* is_new = job.is_new
    memset(is_new, 0, words * sizeof(uint64_t))
    for p in range(job.parts):
        part = job.part[p]
        for g in range(part.groups if part.absent else 0):
            is_new[part.first[g] // 64] |= <uint64_t>(part.slots[g] < 0) << part.first[g] % 64
    for word in range(words):
        job.new_before[word] = job.absent
        job.absent += count_bits(is_new[word])


cdef inline Py_ssize_t new_rank(const Groups* job, uint32_t position) noexcept nogil:
    """How many absent keys first appear before `position`."""
    cdef uint64_t earlier = (<uint64_t>1 << position % 64) - 1
    return job.new_before[position // 64] + count_bits(job.is_new[position // 64] & earlier)


cdef inline const uint32_t* last_positions(const Partition* part) noexcept nogil:
    """Each group's last position in the batch. This may overwrite `counts`, to stay in cache."""
    cdef uint32_t* last = part.counts
    cdef Py_ssize_t i
    if part.groups == part.size:
        return part.first
    for i in range(part.size):
        last[part.group[i]] = part.positions[i]
    return last


cdef void partition_keys(Groups* job) noexcept nogil:
    if not job.is_summed:
        run(partition_task, job, job.threads, job.threads)
        lay_out_parts(job)


cdef void group_keys(Groups* job) noexcept nogil:
    run(list_distinct if job.is_summed else group_task, job, job.parts, job.threads)
    if not job.owners:
        number_new_keys(job)


cdef void run_parts(Task task, void* job, const Groups* groups) noexcept:
    run_without_gil(task, job, groups.parts, groups.threads, groups.work)


@cython.final
@cython.no_gc
cdef class Arena:
    """Working memory that lasts as long as this does. It is allocated `least` bytes at a time."""

    cdef list blocks
    cdef Scratch free
    cdef Py_ssize_t least

    cdef char* take(self, Py_ssize_t nbytes) except NULL:
        nbytes = round_to_lines(max(nbytes, 1))
        if nbytes > self.free.share:
            self.blocks.append(new_scratch(&self.free, max(nbytes, self.least), 1))
        self.free.share -= nbytes
        return <char*>bump_allocate(&self.free.data, nbytes)


cdef Arena new_arena(Py_ssize_t least):
    cdef Arena arena = Arena.__new__(Arena)
    arena.blocks, arena.least = [], least
    return arena


@cython.final
@cython.no_gc
cdef class GroupedKeys:
    """Keys in groups, with their slots in a table."""

    cdef Groups job
    cdef Arena memory

    cdef uint64_t most_repeats(self) noexcept:
        cdef uint64_t most = 0
        cdef Py_ssize_t p
        for p in range(self.job.parts):
            most = max(most, self.job.part[p].max_count)
        return most

    cdef Py_ssize_t most_groups(self) noexcept:
        cdef Py_ssize_t p, most = 0
        for p in range(self.job.parts):
            most = max(most, self.job.part[p].groups)
        return most

    cdef Scratch scratch(self, Py_ssize_t share) except *:
        share = round_to_lines(share)
        return Scratch(self.memory.take(share * self.job.threads), share)

    cdef int allocate_seen(self) except -1:
        """Once the keys are partitioned."""
        if not self.job.is_summed:
            self.job.seen = self.scratch(hash_table_size(self.job.largest_part) * sizeof(uint32_t))

    cdef int run(self) except -1:
        # Partitioning takes about a nanosecond a key, so only a very large batch releases the GIL.
        cdef PyThreadState* state = release_gil(self.job.n // 4)
        partition_keys(&self.job)
        restore_gil(state)
        self.allocate_seen()
        state = release_gil(self.job.work)
        group_keys(&self.job)
        restore_gil(state)

    cdef int allocate(self) except -1:
        cdef Groups* job = &self.job
        cdef Py_ssize_t n = job.n, words = pieces(n, 64), terms = 0 if job.is_summed else n
        cdef Py_ssize_t nbytes = 28 * n + 36 * terms + 12 * words + job.parts * sizeof(Partition)
        cdef char* at = self.memory.take(nbytes + 13 * LINE)
        job.part = <Partition*>bump_allocate(&at, job.parts * sizeof(Partition))
        job.hashes = <uint64_t*>bump_allocate(&at, 8 * n)
        job.is_new = <uint64_t*>bump_allocate(&at, 8 * words)
        job.new_before = <uint32_t*>bump_allocate(&at, 4 * words)
        job.part.positions = <uint32_t*>bump_allocate(&at, 4 * terms)
        job.occurrences = <Occurrence*>bump_allocate(&at, 16 * terms)
        job.part.sources = <uint32_t*>bump_allocate(&at, 4 * terms)
        job.part.group = <uint32_t*>bump_allocate(&at, 4 * terms)
        job.part.hashes = <uint64_t*>bump_allocate(&at, 8 * terms)
        job.part.first = <uint32_t*>bump_allocate(&at, 4 * n)
        job.part.counts = <uint32_t*>bump_allocate(&at, 4 * n)
        job.part.slots = <int64_t*>bump_allocate(&at, 8 * n)
        job.part.spills = <uint32_t*>bump_allocate(&at, 4 * n)
        if not job.is_summed:
            job.starts = self.scratch((2 * job.parts + 1) * sizeof(uint32_t))


cdef GroupedKeys new_batch(
    const Table* table, cnp.ndarray keys, cnp.ndarray sources, cnp.ndarray counts,
    Py_ssize_t row_bytes, bint is_parallel, const uint16_t* owners=NULL, Py_ssize_t shards=0,
    bint is_summed=False, Arena memory=None,
):
    """Memory to group `keys` for work on rows of `row_bytes`, and to find them in any `table`.

    Given the keys' `owners`, each of the `shards` is a partition.
    """
    cdef GroupedKeys batch = GroupedKeys.__new__(GroupedKeys)
    cdef Groups* job = &batch.job
    job.n = cnp.PyArray_SIZE(keys)
    if job.n > MAX_BATCH:
        raise ValueError(f"one call writes at most {MAX_BATCH:,} keys, got {job.n:,}; split them")
    job.table, job.keys = table, integers_of(keys)
    job.sources, job.counts = integers_of(sources), integers_of(counts)
    job.seed = table.index.seed if table else PROCESS_SEED
    job.work = job.n * (LINE + row_bytes)
    job.owners, job.threads = owners, threads_for(job.work) if is_parallel else 1
    job.is_summed = is_summed and job.threads == 1
    cdef Py_ssize_t wanted = max(job.work // PART_BYTES, job.n // PART_KEYS, 4 * (job.threads - 1))
    while not job.is_summed and 1 << job.bits < min(wanted, job.n, <Py_ssize_t>MAX_PARTS):
        job.bits += 1
    job.parts = shards or 1 << job.bits
    batch.memory = new_arena(0) if memory is None else memory
    batch.allocate()
    return batch


cdef GroupedKeys group(
    cnp.ndarray keys, cnp.ndarray sources, cnp.ndarray counts, Py_ssize_t row_bytes
):
    """Keys in groups, apart from any table."""
    cdef GroupedKeys batch = new_batch(NULL, keys, sources, counts, row_bytes, True)
    batch.run()
    return batch
