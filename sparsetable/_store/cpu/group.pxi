# Grouping a batch's equal keys.
#
# The batch is dealt into parts by the top bits of each hash, in batch order. A part is small enough
# to group in cache, and holds every occurrence of its keys. So one thread takes a part through a
# whole write, no two threads meet at a row, and no result depends on how many there are.

cimport cython
from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset

from sparsetable._store.cpu.intrinsics cimport count_bits, prefetch_to_write
from sparsetable._store.cpu.threads cimport release_gil, restore_gil, run, threads_for

import secrets

from sparsetable._store.base import MAX_BATCH


cdef enum:
    MAX_PARTS = 1024
    PART_BYTES = 256 << 10  # a part's summed rows should stay in the second-level cache


cdef uint64_t PROCESS_SEED = secrets.randbits(64) | 1


cdef struct Part:
    Py_ssize_t size, groups, absent, spilled
    uint64_t most  # the largest count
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


cdef struct Card:
    uint64_t hash
    uint32_t position, source


cdef struct Groups:
    const Table* table  # or NULL, and then every key is absent
    const int64_t* keys
    const int64_t* sources  # the row that goes with each key, or NULL: its own position
    const int64_t* counts  # the occurrences that each key stands for, or NULL
    uint64_t seed
    Py_ssize_t n, work, parts, widest, absent
    int threads, bits
    Part* part
    Card* cards  # each thread's share of the batch, in order of parts
    Scratch starts  # for each share, where each part's cards start, and the last one's end
    Scratch cells
    uint64_t* hashes  # in batch order. Another thread may change the keys, but not these.
    uint64_t* is_new  # a bit for each position: the first occurrence of an absent key
    uint32_t* new_before  # for each word of is_new, the bits set in earlier words


cdef inline Py_ssize_t part_of(uint64_t hash, int bits) noexcept nogil:
    return hash >> 1 >> (63 - bits)


cdef void deal_task(void* context, Py_ssize_t share, int thread) noexcept nogil:
    cdef Groups job = (<Groups*>context)[0]
    cdef uint32_t* starts = <uint32_t*>share_of(job.starts, share)
    cdef uint32_t next[MAX_PARTS]
    cdef Py_ssize_t i, p, start = job.n * share // job.threads
    cdef Py_ssize_t stop = job.n * (share + 1) // job.threads
    cdef Card* card
    memset(next, 0, job.parts * sizeof(uint32_t))
    for i in range(start, stop):
        job.hashes[i] = hash_of(job.seed, job.keys[i])
    for i in range(start, stop):
        next[part_of(job.hashes[i], job.bits)] += 1
    starts[0] = start
    for p in range(job.parts):
        starts[p + 1], next[p] = starts[p] + next[p], starts[p]
    for i in range(start, stop):
        p = part_of(job.hashes[i], job.bits)
        card = job.cards + next[p]
        next[p] += 1
        prefetch_to_write(card + 16)
        card.hash, card.position = job.hashes[i], i
        card.source = job.sources[i] if job.sources else i


cdef void lay_out_parts(Groups* job) noexcept nogil:
    """Give each part its stretch of the arrays."""
    cdef Part whole = job.part[0]
    cdef Part* part
    cdef uint32_t* starts
    cdef Py_ssize_t p, share, at = 0
    for p in range(job.parts):
        part = &job.part[p]
        part.positions, part.sources = whole.positions + at, whole.sources + at
        part.group, part.hashes = whole.group + at, whole.hashes + at
        part.first, part.counts, part.slots = whole.first + at, whole.counts + at, whole.slots + at
        part.spills, part.spilled, part.size = whole.spills + at, 0, 0
        for share in range(job.threads):
            starts = <uint32_t*>share_of(job.starts, share)
            part.size += starts[p + 1] - starts[p]
        job.widest = max(job.widest, part.size)
        at += part.size


cdef inline void collect(const Groups* job, Py_ssize_t p, Part part) noexcept nogil:
    cdef Py_ssize_t share, i, at = 0
    cdef const uint32_t* starts
    cdef const Card* cards = job.cards
    for share in range(job.threads):
        starts = <uint32_t*>share_of(job.starts, share)
        for i in range(pieces(min(starts[p + 1] - starts[p], 1024u), 4)):
            prefetch(cards + starts[p] + 4 * i)
    for share in range(job.threads):
        starts = <uint32_t*>share_of(job.starts, share)
        for i in range(<Py_ssize_t>starts[p], <Py_ssize_t>starts[p + 1]):
            part.hashes[at], part.positions[at] = cards[i].hash, cards[i].position
            part.sources[at] = cards[i].source
            at += 1


cdef inline Py_ssize_t cells_for(Py_ssize_t keys) noexcept nogil:
    """A power of two: roomy while that fits in cache, so that collisions are rare."""
    cdef Py_ssize_t cells = 16
    while cells < max(2 * keys, min(8 * keys, 1 << 15)):
        cells *= 2
    return cells


cdef void group_task(void* context, Py_ssize_t p, int thread) noexcept nogil:
    cdef Groups* job = <Groups*>context
    cdef Part part = job.part[p]
    cdef uint32_t* cells = <uint32_t*>share_of(job.cells, thread)
    cdef uint64_t hash, at, secret = PROCESS_SEED, mask = cells_for(part.size) - 1
    cdef int shift = 64 - count_bits(mask)
    cdef uint32_t g, groups = 0
    cdef Py_ssize_t i
    collect(job, p, part)
    memset(cells, 0xFF, (mask + 1) * sizeof(uint32_t))
    # A cell holds its key's first occurrence. New and repeated keys take one path, since a
    # branch between them would often be mispredicted.
    for i in range(part.size):
        hash = part.hashes[i]
        at = hash * secret >> shift  # keys may have been chosen for their hashes
        g = min(cells[at], <uint32_t>i)
        while part.hashes[g] != hash:
            at = (at + 1) & mask
            g = min(cells[at], <uint32_t>i)
        cells[at] = part.group[i] = g
    for i in range(part.size):
        g = part.group[i]
        part.hashes[groups], part.first[groups] = part.hashes[i], part.positions[i]
        part.group[i] = groups
        part.group[i] = part.group[g]
        groups += g == i
    part.groups = groups
    count_groups(&part, job.counts)
    find_groups(&part, job.table)
    job.part[p] = part


cdef inline void count_groups(Part* part, const int64_t* counts) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint32_t g, most = 0
    cdef uint64_t total
    memset(part.counts, 0, part.groups * sizeof(uint32_t))
    if counts:
        for i in range(part.size):
            g = part.group[i]
            total = part.counts[g] + <uint64_t>counts[part.positions[i]]
            part.counts[g] = min(total, <uint64_t>0xFFFFFFFFu)
        part.most = part.size
        return
    for i in range(part.size):
        part.counts[part.group[i]] += 1
    for i in range(part.groups):
        most = max(most, part.counts[i])
    part.most = most


cdef inline void find_groups(Part* part, const Table* table) noexcept nogil:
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
    cdef Part part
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


cdef inline void first_to_last(const Part* part) noexcept nogil:
    """Make `first` hold each group's last position."""
    cdef Py_ssize_t i
    for i in range(part.size if part.groups < part.size else 0):
        part.first[part.group[i]] = part.positions[i]


@cython.final
cdef class Batch:
    """Keys in groups, with their slots in a table as it was at `version`."""

    cdef Groups job
    cdef Py_ssize_t version
    cdef list memory

    @property
    def most(self):
        """No key appears more often than this."""
        return max([self.job.part[p].most for p in range(self.job.parts)])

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
            new_scratch(&arrays, 64 * n + 12 * words + job.parts * sizeof(Part) + 13 * LINE, 1)
        )
        cdef char* at = arrays.data
        job.part = <Part*>carve(&at, job.parts * sizeof(Part))
        job.hashes = <uint64_t*>carve(&at, 8 * n)
        job.is_new = <uint64_t*>carve(&at, 8 * words)
        job.new_before = <uint32_t*>carve(&at, 4 * words)
        job.part.positions = <uint32_t*>carve(&at, 4 * n)
        job.cards = <Card*>carve(&at, 16 * n)
        job.part.sources = <uint32_t*>carve(&at, 4 * n)
        job.part.group = <uint32_t*>carve(&at, 4 * n)
        job.part.hashes = <uint64_t*>carve(&at, 8 * n)
        job.part.first = <uint32_t*>carve(&at, 4 * n)
        job.part.counts = <uint32_t*>carve(&at, 4 * n)
        job.part.slots = <int64_t*>carve(&at, 8 * n)
        job.part.spills = <uint32_t*>carve(&at, 4 * n)
        job.starts = self.scratch((job.parts + 1) * sizeof(uint32_t))


cdef Batch group(
    const Table* table, cnp.ndarray keys, cnp.ndarray sources, cnp.ndarray counts,
    Py_ssize_t row_bytes,
):
    """Group `keys` for work on rows of `row_bytes`, and find them in `table` if there is one."""
    cdef Batch batch = Batch.__new__(Batch)
    cdef Groups* job = &batch.job
    job.n = cnp.PyArray_SIZE(keys)
    if job.n > MAX_BATCH:
        raise ValueError(f"one call writes at most {MAX_BATCH:,} keys, got {job.n:,}; split them")
    job.table, job.keys = table, integers_of(keys)
    job.sources, job.counts = integers_of(sources), integers_of(counts)
    job.seed = table.index.seed if table else PROCESS_SEED
    job.work = job.n * (LINE + row_bytes)
    job.threads = threads_for(job.work)
    cdef Py_ssize_t wanted = max(job.work // PART_BYTES, 4 * (job.threads - 1))
    while 1 << job.bits < min(wanted, job.n, <Py_ssize_t>MAX_PARTS):
        job.bits += 1
    job.parts = 1 << job.bits
    batch.memory = []
    batch.allocate()

    # Dealing takes about a nanosecond a key: only a vast batch needs to let go of the GIL for it.
    cdef PyThreadState* state = release_gil(job.n // 4)
    run(deal_task, job, job.threads, job.threads)
    lay_out_parts(job)
    restore_gil(state)

    job.cells = batch.scratch(cells_for(job.widest) * sizeof(uint32_t))
    state = release_gil(job.work)
    run(group_task, job, job.parts, job.threads)
    number_new_keys(job)
    restore_gil(state)
    return batch
