from libc.stdint cimport int64_t, uint16_t, uint64_t


cdef extern from "intrinsics.h" namespace "st" nogil:
    const Py_ssize_t VECTOR, FLOAT16_LANES

    void prefetch(const void* address)
    void prefetch_to_write(const void* address)
    void prefetch_far(const void* address)
    void keep_order()
    int64_t take_next(int64_t* counter)
    int lowest_bit(uint64_t x)
    int count_bits(uint64_t x)
    float float_at(const char* address)
    uint64_t reverse_bytes(uint64_t x)
    uint64_t multiply_high(uint64_t a, uint64_t b)
    uint64_t divide_high(uint64_t a, uint64_t b)
    unsigned match_five(const uint64_t* words, uint64_t word)

    void add_vector[T](T* to, T* row, T weight)
    void add_32_bytes[T](T* to, T* row, T weight)
    void add_16_bytes[T](T* to, T* row, T weight)
    void keep_magnitudes[T](T* top, const float* row)
    void stream_line(float* to, const float* line)
    void end_streams()
    T sum_of_squares[T](T* row, Py_ssize_t width)
    void widen_vector(float* to, const uint16_t* row)
    void narrow_vector(uint16_t* to, const float* row)
    void decode_16(
        float* to, const char* codes, int bits, float scale, float bias, bint adds, float weight
    )
    void decode_8(
        float* to, const char* codes, int bits, float scale, float bias, bint adds, float weight
    )

    ctypedef struct FloatMode:
        pass

    FloatMode use_ieee_mode()
    void restore_mode(FloatMode mode)
    int instruction_level()
