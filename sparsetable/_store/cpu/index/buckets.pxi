# The index: from a key's hash to its slot.
#
# A bucket is one cache line of five entries; a full bucket spills into the next. The hash is a
# bijection, so equal hashes mean equal keys and no key is reserved. A hash's home is
# hash * size / 2**64, which keeps hashes in order. While the index grows, hashes above `cursor`
# have their homes in the new size, and the others still in the old.
#
# A save stores the seed, and whoever has read it can choose keys that crowd together. So a write
# gives up any search of over LONGEST_RUN buckets, and marks the index as jammed. A jammed index has
# lost entries but is safe to touch, and the write ends by making it anew with another seed.
#
# Uses: arrays


cdef enum:
    ENTRIES = 5
    # At the highest load, and with a seed that keys cannot know, the chance of spilling past
    # either bound is below 1e-50.
    SPARE = 64  # buckets after the last home
    LONGEST_RUN = 1024  # full buckets in a row


cdef struct Bucket:
    uint64_t hashes[ENTRIES]
    uint32_t slots[ENTRIES]
    uint16_t count, zero  # see `touch_page`


cdef struct Index:
    Bucket* buckets
    uint64_t seed, size, old_size, cursor
    bint jammed


cdef inline uint64_t hash_of(uint64_t seed, int64_t key) noexcept nogil:
    return mix(<uint64_t>key ^ seed)


cdef inline int64_t key_of(uint64_t seed, uint64_t hash) noexcept nogil:
    return unmix(hash) ^ seed


cdef inline Bucket* home(const Index* index, uint64_t hash) noexcept nogil:
    cdef uint64_t moved = -<uint64_t>(hash > index.cursor)
    return index.buckets + multiply_high(hash, index.size & moved | index.old_size & ~moved)


cdef inline uint64_t scale_hash(uint64_t hash, uint32_t size) noexcept nogil:
    """hash * size / 2**64. It multiplies 32-bit halves, which vector instructions can do."""
    cdef uint64_t high = hash >> 32, low = <uint32_t>hash
    return high * size + (low * size >> 32) >> 32


cdef inline void find_homes(
    Index index, const uint64_t* hashes, Py_ssize_t n, Bucket** homes
) noexcept nogil:
    cdef uint64_t size
    cdef Py_ssize_t i
    for i in range(n):
        size = index.size if hashes[i] > index.cursor else index.old_size
        homes[i] = index.buckets + scale_hash(hashes[i], size)


cdef inline Bucket* last_bucket(const Index* index) noexcept nogil:
    return index.buckets + index.size + SPARE - 1


cdef inline const Bucket* probe_limit(const Bucket* start, const Bucket* end) noexcept nogil:
    """The bucket at which a search from `start` gives up."""
    return start + min(end - start, <Py_ssize_t>LONGEST_RUN)


cdef inline unsigned matches(const Bucket* bucket, uint64_t hash) noexcept nogil:
    return match_five(bucket.hashes, hash) & ((1u << (bucket.count & 7)) - 1)


cdef inline bint look(const Bucket* bucket, uint64_t hash, int64_t* slot) noexcept nogil:
    """Write the slot, or -1, without a branch. True if the search goes on in the next bucket."""
    cdef int64_t count = bucket.count, found = matches(bucket, hash)
    slot[0] = bucket.slots[lowest_bit(found | 1 << (ENTRIES - 1))] | (found - 1) >> 63
    return (found << 16 | count) == ENTRIES


cdef void probe(
    const Index* shared, const uint64_t* hashes, Py_ssize_t n, int64_t rows, int64_t* slots
) noexcept nogil:
    """Find up to CHUNK hashes. One that spilled is prefetched again and retried next round."""
    cdef Index index = shared[0]
    cdef Bucket* at[CHUNK + AHEAD]
    cdef uint32_t pending[CHUNK]
    cdef int32_t beyond[CHUNK]  # how far past the entries in use the first match is
    cdef uint8_t spills[CHUNK + LINE]
    cdef uint32_t entry
    cdef Py_ssize_t i, j, count, waiting, more, rounds = 0
    find_homes(index, hashes, n, at)
    for i in range(min(n, AHEAD)):
        prefetch(at[i])
    for i in range(AHEAD):
        at[n + i] = index.buckets
    for i in range(n):  # whatever vectorises is left to the next loop
        prefetch(at[i + AHEAD])
        entry = lowest_bit(match_five(at[i].hashes, hashes[i]) | 1 << ENTRIES)
        pending[i] = (&at[i].slots[0])[entry]  # past the last one is still in the bucket
        beyond[i] = entry - at[i].count
    for i in range(n):
        slots[i], spills[i] = <int64_t>pending[i] if beyond[i] < 0 else -1, beyond[i] == 0
    waiting = list_flagged(spills, n, pending)
    for j in range(waiting):
        prefetch(at[pending[j]] + 1)
    while waiting and rounds < LONGEST_RUN:
        count, waiting, rounds = waiting, 0, rounds + 1
        for j in range(count):
            i = pending[j]
            at[i] += at[i] < last_bucket(&index)
            more = look(at[i], hashes[i], &slots[i])
            prefetch(at[i] + more)
            pending[waiting] = i
            waiting += more
    for i in range(n):  # a mapped index may be damaged
        slots[i] = slots[i] if slots[i] < rows else -1


cdef inline void find_keys(
    const Index* index, const int64_t* keys, Py_ssize_t n, int64_t rows, int64_t* slots
) noexcept nogil:
    """The slots of up to CHUNK keys, -1 for those that are absent."""
    cdef uint64_t hashes[CHUNK]
    cdef uint64_t seed = index.seed
    cdef Py_ssize_t i
    for i in range(n):
        hashes[i] = hash_of(seed, keys[i])
    probe(index, hashes, n, rows, slots)


cdef inline Bucket* locate(const Index* index, uint64_t hash) noexcept nogil:
    """The bucket that holds `hash`, or the one at which the search for it ends."""
    cdef Bucket* bucket = home(index, hash)
    cdef const Bucket* end = probe_limit(bucket, last_bucket(index))
    while not matches(bucket, hash) and bucket.count == ENTRIES and bucket < end:
        bucket += 1
    return bucket


cdef inline void touch_page(Bucket* bucket) noexcept nogil:
    """Write before reading. A new page that is read first faults twice and flushes every TLB."""
    bucket.zero = 0
    keep_order()


cdef inline bint place_before(
    Bucket* bucket, const Bucket* end, uint64_t hash, uint32_t slot
) noexcept nogil:
    """Add an entry at `bucket` or after it. False if it finds no room before `end`."""
    cdef uint32_t count
    end = probe_limit(bucket, end)
    while bucket < end:
        touch_page(bucket)
        count = bucket.count
        if count < ENTRIES:
            bucket.hashes[count], bucket.slots[count], bucket.count = hash, slot, count + 1
            return True
        bucket += 1
    return False


cdef inline void place(Index* index, uint64_t hash, uint32_t slot) noexcept nogil:
    if not index.jammed and not place_before(home(index, hash), last_bucket(index), hash, slot):
        index.jammed = True


cdef struct Entries:
    uint64_t hashes[CHUNK]
    uint32_t slots[CHUNK]
    Bucket* at[CHUNK + AHEAD]  # the next bucket to try: at first, the home


cdef inline Py_ssize_t place_many(
    Entries* entries, Py_ssize_t n, const Bucket* end, uint32_t* unplaced, bint may_repeat
) noexcept nogil:
    """`place_before` for many entries, in rounds like `probe`.

    Lists the slots that found no room in `unplaced`, and returns their number. If `may_repeat`, it
    checks for a repeated hash and returns -1 on finding one.
    """
    cdef Bucket dummy
    cdef Bucket* bucket
    cdef Bucket* target
    cdef uint64_t hash
    cdef uint32_t slot, entry
    cdef unsigned repeats = 0
    cdef bint full
    cdef Py_ssize_t i, waiting, count = 0, rounds = 0
    while n and not repeats:
        waiting, rounds = 0, rounds + 1
        for i in range(min(n, <Py_ssize_t>AHEAD)):
            prefetch_to_write(entries.at[i])
        for i in range(AHEAD):
            entries.at[n + i] = entries.at[0]
        for i in range(n):
            prefetch_to_write(entries.at[i + AHEAD])
            bucket, hash, slot = entries.at[i], entries.hashes[i], entries.slots[i]
            if bucket >= end or rounds > LONGEST_RUN:
                unplaced[count] = slot
                count += 1
                continue
            if may_repeat:  # the caller has touched the pages, so this read need not wait
                repeats |= matches(bucket, hash)
            else:
                touch_page(bucket)
            full = bucket.count == ENTRIES
            entry = bucket.count & (full - 1)
            target = &dummy if full else bucket
            target.hashes[entry], target.slots[entry], target.count = hash, slot, entry + 1
            prefetch_to_write(bucket + full)
            entries.at[waiting], entries.hashes[waiting] = bucket + 1, hash
            entries.slots[waiting] = slot
            waiting += full
        n = waiting
    return -1 if repeats else count


cdef void unjam(Index* index, const int64_t* keys, Py_ssize_t n) noexcept nogil:
    """Give keys[i] slot i, if the index is jammed. This needs no memory, so it cannot fail."""
    cdef Py_ssize_t i
    while index.jammed:
        index.seed = mix(index.seed + 1)  # so that it changes even if the system gives no entropy
        getentropy(&index.seed, sizeof(index.seed))
        index.old_size, index.cursor, index.jammed = index.size, 0, False
        memset(index.buckets, 0, (index.size + SPARE) * sizeof(Bucket))
        for i in range(n):
            prefetch(home(index, hash_of(index.seed, keys[min(i + AHEAD, n - 1)])))
            place(index, hash_of(index.seed, keys[i]), i)


cdef inline void remove_entry(Bucket* bucket, int entry) noexcept nogil:
    bucket.count -= 1
    bucket.hashes[entry] = bucket.hashes[bucket.count]
    bucket.slots[entry] = bucket.slots[bucket.count]
    bucket.hashes[bucket.count] = 0  # the index is saved, and an erased key must not be in it


cdef inline void remove(Index* index, uint64_t hash) noexcept nogil:
    """Remove an entry that exists. Spilled entries move back, so no tombstone is needed."""
    cdef Bucket* hole = locate(index, hash)
    cdef Bucket* later = hole
    cdef const Bucket* end = probe_limit(home(index, hash), last_bucket(index))
    cdef unsigned found = matches(hole, hash)
    cdef bint spills = hole.count == ENTRIES
    cdef int entry
    if index.jammed:
        return
    remove_entry(hole, lowest_bit(found))
    while spills:
        if later == end:
            index.jammed = True
            return
        later += 1
        spills, found = later.count == ENTRIES, 0
        for entry in range(ENTRIES):
            found |= (home(index, later.hashes[entry]) <= hole) << entry
        found &= (1u << later.count) - 1
        if found:
            entry = lowest_bit(found)
            place_before(hole, later, later.hashes[entry], later.slots[entry])
            remove_entry(later, entry)
            hole = later
