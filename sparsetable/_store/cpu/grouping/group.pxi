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
    PART_BYTES = 256 << 10  # a partition's summed rows should stay in the second-level cache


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


cdef void group_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef Groups* job = <Groups*>context
    cdef Partition part = job.part[p]
    cdef uint32_t* seen = <uint32_t*>share_of(job.seen, thread)
    cdef uint64_t hash, at, multiplier = PROCESS_SEED, mask = hash_table_size(part.size) - 1
    cdef int shift = 64 - count_bits(mask)
    cdef uint32_t g, groups = 0
    # A shard's partition may be too large for the cache.
    cdef Py_ssize_t i, prefetch_until = part.size - 32 if part.size > 1 << 16 else 0
    if not job.owners:
        collect(job, p, part)
    memset(seen, 0xFF, (mask + 1) * sizeof(uint32_t))
    # An entry holds its key's first occurrence. New and repeated keys take one path, since
    # a branch between them would often be mispredicted.
    for i in range(part.size):
        if i < prefetch_until:
            prefetch(seen + (part.hashes[i + 32] * multiplier >> shift))
            g = seen[part.hashes[i + 16] * multiplier >> shift]
            prefetch(part.hashes + min(g, <uint32_t>i))
        hash = part.hashes[i]
        at = hash * multiplier >> shift  # a secret, since keys may be chosen for their hashes
        g = min(seen[at], <uint32_t>i)
        while part.hashes[g] != hash:
            at = (at + 1) & mask
            g = min(seen[at], <uint32_t>i)
        seen[at] = part.group[i] = g
    for i in range(part.size):
        g = part.group[i]
        part.hashes[groups], part.first[groups] = part.hashes[i], part.positions[i]
        part.group[i] = groups
        part.group[i] = part.group[g]
        groups += g == i
    part.groups = groups
    count_groups(&part, job.counts)
    if not job.owners:
        find_groups(&part, job.table)
    job.part[p] = part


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


cdef void run_parts(Task task, void* job, const Groups* groups) noexcept:
    cdef PyThreadState* state = release_gil(groups.work)
    run(task, job, groups.parts, groups.threads)
    restore_gil(state)


@cython.final
cdef class Batch:
    """Keys in groups, with their slots in a table as it was at `version`."""

    cdef Groups job
    cdef Py_ssize_t version
    cdef list memory

    @property
    def most(self):
        """No key appears more often than this."""
        return max([self.job.part[p].max_count for p in range(self.job.parts)])

    cdef Py_ssize_t most_groups(self) noexcept:
        cdef Py_ssize_t p, most = 0
        for p in range(self.job.parts):
            most = max(most, self.job.part[p].groups)
        return most

    cdef Scratch scratch(self, Py_ssize_t share) except *:
        cdef Scratch scratch
        self.memory.append(new_scratch(&scratch, share, self.job.threads))
        return scratch

    cdef int allocate(self) except -1:
        cdef Groups* job = &self.job
        cdef Py_ssize_t n = job.n, words = pieces(n, 64)
        cdef Scratch arrays
        self.memory.append(
            new_scratch(&arrays, 64 * n + 12 * words + job.parts * sizeof(Partition) + 13 * LINE, 1)
        )
        cdef char* at = arrays.data
        job.part = <Partition*>bump_allocate(&at, job.parts * sizeof(Partition))
        job.hashes = <uint64_t*>bump_allocate(&at, 8 * n)
        job.is_new = <uint64_t*>bump_allocate(&at, 8 * words)
        job.new_before = <uint32_t*>bump_allocate(&at, 4 * words)
        job.part.positions = <uint32_t*>bump_allocate(&at, 4 * n)
        job.occurrences = <Occurrence*>bump_allocate(&at, 16 * n)
        job.part.sources = <uint32_t*>bump_allocate(&at, 4 * n)
        job.part.group = <uint32_t*>bump_allocate(&at, 4 * n)
        job.part.hashes = <uint64_t*>bump_allocate(&at, 8 * n)
        job.part.first = <uint32_t*>bump_allocate(&at, 4 * n)
        job.part.counts = <uint32_t*>bump_allocate(&at, 4 * n)
        job.part.slots = <int64_t*>bump_allocate(&at, 8 * n)
        job.part.spills = <uint32_t*>bump_allocate(&at, 4 * n)
        job.starts = self.scratch((2 * job.parts + 1) * sizeof(uint32_t))


cdef Batch group(
    const Table* table, cnp.ndarray keys, cnp.ndarray sources, cnp.ndarray counts,
    Py_ssize_t row_bytes, const uint16_t* owners=NULL, Py_ssize_t shards=0,
):
    """Group `keys` for work on rows of `row_bytes`, and find them in `table` if there is one.

    Given the keys' `owners`, it uses one thread, and each of the `shards` is a partition.
    """
    cdef Batch batch = Batch.__new__(Batch)
    cdef Groups* job = &batch.job
    job.n = cnp.PyArray_SIZE(keys)
    if job.n > MAX_BATCH:
        raise ValueError(f"one call writes at most {MAX_BATCH:,} keys, got {job.n:,}; split them")
    job.table, job.keys = table, integers_of(keys)
    job.sources, job.counts = integers_of(sources), integers_of(counts)
    job.seed = table.index.seed if table else PROCESS_SEED
    job.work = job.n * (LINE + row_bytes)
    job.owners, job.threads = owners, 1 if shards else threads_for(job.work)
    cdef Py_ssize_t wanted = max(job.work // PART_BYTES, 4 * (job.threads - 1))
    while 1 << job.bits < min(wanted, job.n, <Py_ssize_t>MAX_PARTS):
        job.bits += 1
    job.parts = shards or 1 << job.bits
    batch.memory = []
    batch.allocate()

    # Partitioning takes about a nanosecond a key, so only a very large batch releases the GIL.
    cdef PyThreadState* state = release_gil(job.n // 4)
    run(partition_task, job, job.threads, job.threads)
    lay_out_parts(job)
    restore_gil(state)

    job.seen = batch.scratch(hash_table_size(job.largest_part) * sizeof(uint32_t))
    state = release_gil(job.work)
    run(group_task, job, job.parts, job.threads)
    if not shards:
        number_new_keys(job)
    restore_gil(state)
    return batch
