from libc.stdint cimport uint16_t, uint32_t, uint64_t


cdef extern from "formulas.h" namespace "st" nogil:
    float float_of(uint32_t bits)
    uint64_t mix(uint64_t x)
    uint64_t unmix(uint64_t x)

    uint64_t stream(uint64_t seed, uint64_t key, uint64_t step)
    uint32_t random_word(uint64_t stream, uint32_t j)
    float open_unit(uint32_t word)
    float normal_radius(uint32_t word)
    float normal_sine(uint64_t stream, uint32_t word)
    double first_value(float unit, double shift, double scale)

    float from_bfloat16(uint16_t x)
    uint16_t to_bfloat16(float x)
    float from_float16(uint16_t x)
    uint16_t to_float16(float x)
    uint32_t noise(uint64_t stream, uint32_t j)
    uint16_t dither_bfloat16(float x, uint32_t noise)
    float dither_float16(float x, uint32_t noise)

    T decayed[T](T w, T g, T weight_decay)
    T sgd[T](T w, T g, T lr)
    T momentum[T](T w, T g, T* buffer, T lr, T mu, bint nesterov)
    T adagrad_rate[T](T square, T* sum, T lr, T eps)
    T adam[T](T w, T g, T* mean, T* square, T lr, T rate1, T rate2, T eps, T keep)
    T ftrl[T](T w, T g, T* z, T* n, T lr, T beta, T l1, T l2)
