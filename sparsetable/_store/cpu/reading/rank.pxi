# Finding the rows that rank low enough to be evicted.
#
# Uses: arrays


cdef int64_t SCRAMBLE = base.SCRAMBLE


cdef enum:
    RANK_WORDS = 256  # in one task


cdef struct Rank:
    const uint64_t* usage
    const int64_t* keys
    Py_ssize_t n
    int bits
    uint64_t rank
    int64_t tie_break
    uint64_t* low  # output: a bit for each slot


cdef inline uint64_t rotated(uint64_t x, int bits) noexcept nogil:
    return x >> bits | x << (-bits & 63)


cdef void mark_task(void* context, Py_ssize_t task, int thread) noexcept nogil:
    cdef Rank job = (<Rank*>context)[0]
    cdef Py_ssize_t word
    cdef uint64_t i, n, rank, low, tied
    cdef int64_t tie_break
    for word in range(task * RANK_WORDS, min((task + 1) * RANK_WORDS, pieces(job.n, 64))):
        n, low, tied = min(64, job.n - 64 * word), 0, 0
        for i in range(n):
            rank = rotated(job.usage[64 * word + i], job.bits)
            low |= <uint64_t>(rank < job.rank) << i
            tied |= <uint64_t>(rank == job.rank) << i
        while tied:
            i = lowest_bit(tied)
            tie_break = <uint64_t>job.keys[64 * word + i] * SCRAMBLE
            low |= <uint64_t>(tie_break <= job.tie_break) << i
            tied &= tied - 1
        job.low[word] = low


def ranked_up_to(
    cnp.ndarray usage not None, cnp.ndarray keys not None, int bits, uint64_t max_rank,
    int64_t tie_break,
):
    """The slots where (rank, key * SCRAMBLE) <= (max_rank, tie_break), and their ranks.

    A row's rank is its usage, rotated right by `bits`.
    """
    cdef Py_ssize_t i, word, count = 0, n = cnp.PyArray_SIZE(usage)
    cdef cnp.ndarray marks = np.empty(pieces(n, 64), np.uint64)
    cdef Rank job = Rank(
        usage=<uint64_t*>data_of(usage), keys=integers_of(keys), n=n, bits=bits, rank=max_rank,
        tie_break=tie_break, low=<uint64_t*>data_of(marks),
    )
    cdef PyThreadState* state = release_gil(n)
    run(mark_task, &job, pieces(n, 64 * RANK_WORDS), threads_for(n))
    for word in range(pieces(n, 64)):
        count += count_bits(job.low[word])
    restore_gil(state)

    cdef cnp.ndarray slots = np.empty(count, np.int64), ranks = np.empty(count, np.uint64)
    cdef int64_t* slot = integers_of(slots)
    cdef uint64_t* rank = <uint64_t*>data_of(ranks)
    cdef uint64_t low
    count = 0
    for word in range(pieces(n, 64)):
        low = job.low[word]
        while low:
            slot[count] = 64 * word + lowest_bit(low)
            count += 1
            low &= low - 1
    for i in range(count):
        prefetch(job.usage + slot[min(i + AHEAD, count - 1)])
        rank[i] = rotated(job.usage[slot[i]], bits)
    return slots, ranks
