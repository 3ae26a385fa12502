// What Cython cannot say: vector instructions, prefetches and the floating-point mode.
#pragma once

#include <cfenv>
#include <cstdint>

#include "formulas.h"

#if ST_X86
#include <immintrin.h>
#elif ST_ARM
#include <arm_neon.h>
#endif

namespace st {

// Without the empty asm, GCC deletes a loop or function that does nothing but prefetch.
ST_FN void prefetch(const void* at) { __builtin_prefetch(at); __asm__ volatile(""); }
ST_FN void prefetch_to_write(const void* at) { __builtin_prefetch(at, 1); __asm__ volatile(""); }
ST_FN void prefetch_far(const void* at) { __builtin_prefetch(at, 0, 2); __asm__ volatile(""); }

// The compiler moves no load or store across this.
ST_FN void keep_order() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }

ST_FN int64_t take_next(int64_t* counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
ST_FN int lowest_bit(uint64_t x) { return __builtin_ctzll(x); }
ST_FN int count_bits(uint64_t x) { return __builtin_popcountll(x); }
ST_FN int word_at(const char* at) { int word; memcpy(&word, at, 4); return word; }
ST_FN float float_at(const char* at) { float x; memcpy(&x, at, 4); return x; }
ST_FN uint64_t reverse_bytes(uint64_t x) { return __builtin_bswap64(x); }
ST_FN uint64_t multiply_high(uint64_t a, uint64_t b) { return (__uint128_t)a * b >> 64; }

// The largest x for which multiply_high(x, b) < a, where 0 < a < b.
ST_FN uint64_t divide_high(uint64_t a, uint64_t b) { return (((__uint128_t)a << 64) - 1) / b; }

// Bit i is set if words[i] == word, for five words at the start of 64 readable bytes.
ST_FN unsigned match_five(const uint64_t* words, uint64_t word) {
#if defined(__AVX512F__)
  return _mm512_cmpeq_epi64_mask(_mm512_loadu_si512(words), _mm512_set1_epi64(word)) & 31;
#elif defined(__AVX2__)
  __m256i four = _mm256_loadu_si256((const __m256i*)words);
  four = _mm256_cmpeq_epi64(four, _mm256_set1_epi64x(word));
  return _mm256_movemask_pd(_mm256_castsi256_pd(four)) | (words[4] == word) << 4;
#elif ST_ARM
  uint64x2_t wanted = vdupq_n_u64(word);
  uint32x4_t low = vreinterpretq_u32_u64(vceqq_u64(vld1q_u64(words), wanted));
  uint32x4_t high = vreinterpretq_u32_u64(vceqq_u64(vld1q_u64(words + 2), wanted));
  return vaddvq_u32(vuzp1q_u32(low, high) & uint32x4_t{1, 2, 4, 8}) | (words[4] == word) << 4;
#else
  return (words[0] == word) | (words[1] == word) << 1 | (words[2] == word) << 2 |
         (words[3] == word) << 3 | (words[4] == word) << 4;
#endif
}

#if defined(__AVX512F__)
enum { VECTOR = 64 };
#elif defined(__AVX2__)
enum { VECTOR = 32 };
#else
enum { VECTOR = 16 };
#endif

// to += weight * row, over one vector of BYTES.
template <int BYTES, class T> ST_FN void add_bytes(T* to, const T* row, T weight) {
  typedef T vector __attribute__((vector_size(BYTES), aligned(1), may_alias));
  *(vector*)to += weight * *(const vector*)row;
}
template <class T> ST_FN void add_vector(T* to, T* row, T w) { add_bytes<VECTOR>(to, row, w); }
template <class T> ST_FN void add_32_bytes(T* to, T* row, T w) { add_bytes<32>(to, row, w); }
template <class T> ST_FN void add_16_bytes(T* to, T* row, T w) { add_bytes<16>(to, row, w); }

// top = max(top, abs(row)), for as many floats as `top` holds. They order as their bits do.
template <class T> ST_FN void keep_magnitudes(T* top, const float* row) {
  constexpr int BYTES = sizeof(T) < VECTOR ? sizeof(T) : VECTOR;
  typedef int vector __attribute__((vector_size(BYTES), aligned(1), may_alias));
  for (unsigned j = 0; j < sizeof(T) / BYTES; j++) {
    vector known = ((vector*)top)[j], size = ((const vector*)row)[j] & 0x7fffffff;
    ((vector*)top)[j] = size > known ? size : known;
  }
}

// Writes a whole cache line past the caches, without reading it first. Call `end_streams` after.
ST_FN void stream_line(float* to, const float* line) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, _mm512_loadu_ps(line));
#elif defined(__AVX2__)
  for (int j = 0; j < 16; j += 8) _mm256_stream_ps(to + j, _mm256_loadu_ps(line + j));
#else
  memcpy(to, line, 64);
#endif
}
ST_FN void end_streams() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// In 64 bytes of lanes whatever the instruction set, so that the bits are the same on all.
template <class T> ST_FN T sum_of_squares(const T* row, long width) {
  typedef T line __attribute__((vector_size(64), aligned(1), may_alias));
  typedef T quarter __attribute__((vector_size(16)));
  union { line all; quarter parts[4]; } sum = {};
  long j = 0, lanes = 64 / sizeof(T);
  for (; j + lanes <= width; j += lanes) sum.all += *(const line*)(row + j) * *(const line*)(row + j);
  quarter four = (sum.parts[0] + sum.parts[2]) + (sum.parts[1] + sum.parts[3]);
  T total = four[0] + four[1];
  if constexpr (sizeof(T) == 4) total += four[2] + four[3];
  for (; j < width; j++) total += row[j] * row[j];
  return total;
}

// Convert FLOAT16_LANES elements. Without the instructions, the loops of formulas.h do it all.
#if defined(__AVX512F__)
enum { FLOAT16_LANES = 16 };
ST_FN void widen_vector(float* to, const u16* row) {
  _mm512_storeu_ps(to, _mm512_maskz_cvtph_ps(-1, _mm256_loadu_si256((const __m256i*)row)));
}
ST_FN void narrow_vector(u16* to, const float* row) {
  _mm256_storeu_si256((__m256i*)to, _mm512_maskz_cvtps_ph(-1, _mm512_loadu_ps(row), 0));
}
#elif defined(__F16C__)
enum { FLOAT16_LANES = 8 };
ST_FN void widen_vector(float* to, const u16* row) {
  _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)row)));
}
ST_FN void narrow_vector(u16* to, const float* row) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(_mm256_loadu_ps(row), 0));
}
#elif ST_ARM
enum { FLOAT16_LANES = 8 };
ST_FN void widen_vector(float* to, const u16* row) {
  float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(row));
  vst1q_f32(to, vcvt_f32_f16(vget_low_f16(halves)));
  vst1q_f32(to + 4, vcvt_high_f32_f16(halves));
}
ST_FN void narrow_vector(u16* to, const float* row) {
  float16x8_t halves = vcvt_high_f16_f32(vcvt_f16_f32(vld1q_f32(row)), vld1q_f32(row + 4));
  vst1q_u16(to, vreinterpretq_u16_f16(halves));
}
#else
enum { FLOAT16_LANES = 0 };
ST_FN void widen_vector(float*, const u16*) {}
ST_FN void narrow_vector(u16*, const float*) {}
#endif

// to = codes * scale + bias, or if `adds`, to += weight * that, for 16 or 8 signed codes of `bits`.
// Without the instructions, the loop of rows/codes.pxi does it all.
#if defined(__AVX512F__)
ST_FN void decode_16(float* to, const char* codes, int bits, float scale, float bias, bool adds, float weight) {
  __m512 values;
  if (bits == 8) {
    __m512i wide = _mm512_maskz_cvtepi8_epi32(-1, _mm_loadu_si128((const __m128i*)codes));
    values = _mm512_maskz_cvtepi32_ps(-1, wide) * scale + bias;
  } else {  // the low four bits of each lane choose one of the row's 16 values
    __m512 grid = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1) * scale + bias;
    __m512i words = _mm512_mask_set1_epi32(_mm512_set1_epi32(word_at(codes)), 0xff00, word_at(codes + 4));
    __m512i shifts = _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28);
    values = _mm512_maskz_permutexvar_ps(-1, _mm512_maskz_srlv_epi32(-1, words, shifts), grid);
  }
  _mm512_storeu_ps(to, adds ? _mm512_loadu_ps(to) + weight * values : values);
}
#else
ST_FN void decode_16(float*, const char*, int, float, float, bool, float) {}
#endif
#if defined(__AVX2__)
ST_FN void decode_8(float* to, const char* codes, int bits, float scale, float bias, bool adds, float weight) {
  __m256i wide, shifts = _mm256_setr_epi32(28, 24, 20, 16, 12, 8, 4, 0);
  if (bits == 8) wide = _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)codes));
  else wide = _mm256_srai_epi32(_mm256_sllv_epi32(_mm256_set1_epi32(word_at(codes)), shifts), 28);
  __m256 values = _mm256_cvtepi32_ps(wide) * scale + bias;
  _mm256_storeu_ps(to, adds ? _mm256_loadu_ps(to) + weight * values : values);
}
#else
ST_FN void decode_8(float*, const char*, int, float, float, bool, float) {}
#endif

// Switches this thread to IEEE rounding and subnormals, and back.
// torch.set_flush_denormal changes the mode of one thread alone.
#if ST_X86
typedef unsigned FloatMode;
ST_FN FloatMode use_ieee_mode() {
  FloatMode mode = _mm_getcsr();
  if (mode & 0xe040) _mm_setcsr(mode & ~0xe040);
  return mode;
}
ST_FN void restore_mode(FloatMode mode) { if (mode & 0xe040) _mm_setcsr(mode); }
#elif ST_ARM
typedef uint64_t FloatMode;  // FPCR, in which zero is IEEE's mode
ST_FN void set_mode(FloatMode mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
ST_FN FloatMode use_ieee_mode() {
  FloatMode mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  if (mode) set_mode(0);
  return mode;
}
ST_FN void restore_mode(FloatMode mode) { if (mode) set_mode(mode); }
#else
typedef std::fenv_t FloatMode;
ST_FN FloatMode use_ieee_mode() {
  FloatMode mode;
  std::fegetenv(&mode);
  std::fesetenv(FE_DFL_ENV);
  return mode;
}
ST_FN void restore_mode(FloatMode mode) { std::fesetenv(&mode); }
#endif

// The best build of the kernels that this processor runs: 0 baseline, 1 AVX2, 2 AVX-512.
ST_FN int instruction_level() {
#if ST_X86
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return 0;
  return 1 + (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512vl"));
#else
  return 0;
#endif
}

}  // namespace st
