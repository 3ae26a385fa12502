# XXH3-64 of up to 240 bytes, by its published formulas, for a little-endian processor. Calling the
# xxhash package through Python costs several times as much as hashing so little.

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from sparsetable._store.cpu.intrinsics cimport multiply_high, reverse_bytes


# As much of the standard secret as short input uses.
cdef bytes SECRET_BYTES = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578"
    "825ad07dccff7221b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea3"
    "71644897a20df94e3819ef46a9deacd8a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931"
    "c89f7ec9d9787364eac5ac8334d3ebc3"
)
cdef const uint8_t* SECRET = SECRET_BYTES


cdef enum:
    LONGEST_SHORT = 240


cdef inline uint64_t word32(const uint8_t* at) noexcept nogil:
    cdef uint32_t word
    memcpy(&word, at, 4)
    return word


cdef inline uint64_t word64(const uint8_t* at) noexcept nogil:
    cdef uint64_t word
    memcpy(&word, at, 8)
    return word


cdef inline uint64_t folded_product(uint64_t a, uint64_t b) noexcept nogil:
    return a * b ^ multiply_high(a, b)


cdef inline uint64_t avalanche(uint64_t x) noexcept nogil:
    x = (x ^ x >> 37) * 0x165667919E3779F9ULL
    return x ^ x >> 32


cdef inline uint64_t long_avalanche(uint64_t x) noexcept nogil:
    x = (x ^ x >> 33) * 0xC2B2AE3D27D4EB4FULL
    x = (x ^ x >> 29) * 0x165667B19E3779F9ULL
    return x ^ x >> 32


cdef inline uint64_t secret_pair(int at) noexcept nogil:
    return word64(SECRET + at) ^ word64(SECRET + at + 8)


cdef inline uint64_t mix_16_bytes(const uint8_t* text, int at, uint64_t seed) noexcept nogil:
    return folded_product(
        word64(text) ^ (word64(SECRET + at) + seed),
        word64(text + 8) ^ (word64(SECRET + at + 8) - seed),
    )


cdef inline uint64_t short_xxh3(const uint8_t* text, uint64_t n, uint64_t seed) noexcept nogil:
    cdef uint64_t i, x, y
    if n == 0:
        return long_avalanche(seed ^ secret_pair(56))
    if n <= 3:
        x = text[n - 1] | n << 8 | <uint64_t>text[0] << 16 | <uint64_t>text[n >> 1] << 24
        return long_avalanche(x ^ ((word32(SECRET) ^ word32(SECRET + 4)) + seed))
    if n <= 8:
        seed ^= reverse_bytes(<uint32_t>seed)
        x = (word32(text) << 32 | word32(text + n - 4)) ^ (secret_pair(8) - seed)
        x = (x ^ (x << 49 | x >> 15) ^ (x << 24 | x >> 40)) * 0x9FB21C651E98DF25ULL
        x = (x ^ ((x >> 35) + n)) * 0x9FB21C651E98DF25ULL
        return x ^ x >> 28
    if n <= 16:
        x = word64(text) ^ (secret_pair(24) + seed)
        y = word64(text + n - 8) ^ (secret_pair(40) - seed)
        return avalanche(n + reverse_bytes(x) + y + folded_product(x, y))
    x = n * 0x9E3779B185EBCA87ULL
    if n <= 128:
        for i in range((n + 31) // 32):
            x += mix_16_bytes(text + 16 * i, 32 * i, seed)
            x += mix_16_bytes(text + n - 16 * i - 16, 32 * i + 16, seed)
        return avalanche(x)
    for i in range(8):
        x += mix_16_bytes(text + 16 * i, 16 * i, seed)
    x = avalanche(x)
    for i in range(8, n // 16):
        x += mix_16_bytes(text + 16 * i, 16 * (i - 8) + 3, seed)
    return avalanche(x + mix_16_bytes(text + n - 16, 119, seed))
