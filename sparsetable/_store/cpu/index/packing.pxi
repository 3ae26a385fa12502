# Copying an index to the fewest buckets that it may have, a piece at a time, for a saved table.
#
# Homes keep their order at any size. So a piece's entries come from one stretch of the source,
# and the copy needs no more memory than the piece.
#
# Uses: arrays, index/buckets


cdef inline uint64_t packed_size(Py_ssize_t rows) noexcept nogil:
    """Buckets at the highest load, which is 17 bytes a row."""
    return 4 * rows // 15 + 1


cdef bint pack_piece(
    Index source, uint64_t size, uint64_t start, uint64_t stop, Bucket* piece, const Bucket* end
) noexcept nogil:
    """Add the entries whose homes among `size` are from `start` to `stop`. False if one finds none.

    `piece` is bucket `start`, and has what spilled from earlier pieces.
    """
    cdef uint64_t low = divide_high(start, size) + 1 if start else 0
    cdef uint64_t high = divide_high(stop, size) if stop < size else UINT64_MAX
    cdef const Bucket* bucket = home(&source, low)
    cdef const Bucket* last = home(&source, high)
    cdef uint64_t hashes[CHUNK + ENTRIES]
    cdef uint32_t slots[CHUNK + ENTRIES]
    cdef Bucket* target
    cdef Py_ssize_t i, n
    while last.count == ENTRIES and last < last_bucket(&source):
        last += 1
    while bucket <= last:
        n = 0
        while n <= CHUNK and bucket <= last:
            memcpy(&hashes[n], bucket.hashes, sizeof(bucket.hashes))
            memcpy(&slots[n], bucket.slots, sizeof(bucket.slots))
            n += min(bucket.count, <uint16_t>ENTRIES)
            bucket += 1
        for i in range(n):
            if low <= hashes[i] <= high:
                target = piece + (multiply_high(hashes[i], size) - start)
                if not place_before(target, end, hashes[i], slots[i]):
                    return False
    return True
