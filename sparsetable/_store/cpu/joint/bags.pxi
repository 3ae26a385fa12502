# The bags of many features, and copying them from the caller.
#
# Uses: nothing


cdef struct Feature:
    # As `Features` is given them. Features that share a table are side by side.
    int64_t table, column, width, pooling, has_padding, padding_key


cdef struct Source:
    const int64_t* keys
    const int64_t* offsets  # or NULL: every bag has `length` keys
    const char* weights  # or NULL
    Py_ssize_t length, first, count, start  # it has keys[first:first + count], to go at `start`


cdef struct FeatureBags:
    const Feature* features
    Py_ssize_t n, samples, itemsize, total
    int64_t* keys  # or NULL, until they are copied
    int64_t* offsets  # samples + 1 for each feature, into all of `keys`
    char* weights  # or NULL


cdef inline int64_t* offsets_of(const FeatureBags* bags, Py_ssize_t feature) noexcept nogil:
    return bags.offsets + feature * (bags.samples + 1)


cdef inline Py_ssize_t table_count(const FeatureBags* bags) noexcept nogil:
    return bags.features[bags.n - 1].table + 1


cdef inline const int64_t* keys_for(const FeatureBags* bags, const Source* source) noexcept nogil:
    """What one feature's offsets point into: the copy if there is one, or the caller's keys."""
    if bags.keys:
        return bags.keys
    return source.keys + (source.first - source.start)


cdef struct Pack:
    FeatureBags* bags
    const Source* sources
    Py_ssize_t faulty


cdef void pack_task(void* context, Py_ssize_t f, int thread) noexcept nogil:
    cdef Pack* job = <Pack*>context
    cdef FeatureBags bags = job.bags[0]
    cdef Source source = job.sources[f]
    cdef int64_t* offsets = offsets_of(&bags, f)
    cdef Py_ssize_t i, size = bags.itemsize
    cdef int64_t signs = 0
    if source.offsets:
        for i in range(1, bags.samples):
            offsets[i] = <uint64_t>source.offsets[i] + <uint64_t>(source.start - source.first)
    else:
        for i in range(1, bags.samples):
            offsets[i] = source.start + i * source.length
    offsets[0], offsets[bags.samples] = source.start, source.start + source.count
    for i in range(bags.samples):  # the copy is checked, since the caller may change its own
        signs |= offsets[i] | <int64_t>(<uint64_t>offsets[i + 1] - <uint64_t>offsets[i])
    if signs < 0:
        job.faulty = f
    if source.weights:
        memcpy(bags.weights + source.start * size, source.weights + source.first * size,
               source.count * size)
    for i in range(source.start, source.start + source.count if bags.weights else 0):
        if not source.weights and size == 4:
            (<float*>bags.weights)[i] = 1
        elif not source.weights:
            (<double*>bags.weights)[i] = 1


cdef void copy_keys_task(void* context, Py_ssize_t f, int thread) noexcept nogil:
    cdef Pack* job = <Pack*>context
    cdef Source source = job.sources[f]
    memcpy(job.bags.keys + source.start, source.keys + source.first, 8 * source.count)
