// The hash, first values, rounding and optimizer rules, one element at a time.
//
// Written for both a CPU and a CUDA compiler. Only +, -, *, / and sqrt are used, which IEEE 754
// defines to the bit, so contraction must be off (-ffp-contract=off, --fmad=false). mix() and the
// first values are part of the stored format: tests/test_first_values.py pins them.
#pragma once

#ifdef __CUDACC__
#define ST_FN __device__ __forceinline__
#else
#include <cmath>
#include <cstring>
#define ST_FN static inline __attribute__((always_inline))
#endif

namespace st {

#ifndef __CUDACC__
using std::fabs;
using std::sqrt;
#endif

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

ST_FN u32 bits_of(float x) { u32 bits; memcpy(&bits, &x, 4); return bits; }
ST_FN float float_of(u32 bits) { float x; memcpy(&x, &bits, 4); return x; }

// ---- Hashing

// A bijection in which every input bit reaches every output bit.
ST_FN u64 mix(u64 x) {
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93ULL;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93ULL;
  return x ^ x >> 32;
}

ST_FN u64 unmix(u64 x) {
  x = (x ^ x >> 32) * 0xcfee444d8b59a89bULL;
  x = (x ^ x >> 32) * 0xcfee444d8b59a89bULL;
  return x ^ x >> 32;
}

// ---- Random numbers, as pure functions. 32-bit arithmetic fills twice the vector lanes.

ST_FN u32 mix32(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352dU;
  x = (x ^ x >> 15) * 0x846ca68bU;
  return x ^ x >> 16;
}

// Names the random numbers of one row: step 0 for its first value, later steps for rounding.
ST_FN u64 stream(u64 seed, u64 key, u64 step) {
  return mix(mix(key + mix(seed + 0x9e3779b97f4a7c15ULL)) ^ (seed + step * 0x9e3779b97f4a7c15ULL));
}

ST_FN u32 random_word(u64 stream, u32 j) {
  return mix32(mix32((u32)stream + j * 0x9e3779b9U) ^ (u32)(stream >> 32));
}

// In (0, 1): the odd multiples of 2**-24.
ST_FN float open_unit(u32 word) { return (float)(int)(word >> 8 | 1) * 0x1p-24f; }

// The natural logarithm: x = m * 2**e with m near 1, and the series of 2 atanh((m-1) / (m+1)).
ST_FN float logarithm(float x) {
  int e = (int)(bits_of(x) - 0x3f3504f3U) >> 23;
  float m = float_of(bits_of(x) - ((u32)e << 23)), s = (m - 1) / (m + 1), q = s * s;
  return (float)e * 0.69314718f + s * (2 + q * (2.f / 3 + q * (2.f / 5 + q * (2.f / 7))));
}

// Taylor's series, good for |x| <= pi / 2.
ST_FN float sine(float x) {
  float q = x * x;
  return x * (1 + q * (-1.f / 6 + q * (1.f / 120 + q * (-1.f / 5040 + q * (1.f / 362880)))));
}

ST_FN float unit_uniform(u64 stream, u32 j) { return open_unit(random_word(stream, j)); }

// Box and Muller's transform, in its two factors. The result lies within 5.8 of zero.
ST_FN float normal_radius(u32 word) { return sqrt(-2 * logarithm(open_unit(word))); }

ST_FN float normal_sine(u64 stream, u32 word) {
  return sine((open_unit(mix32(word + (u32)stream)) - 0.5f) * 3.14159265f);
}

ST_FN float unit_normal(u64 stream, u32 j) {
  u32 word = random_word(stream, j);
  return normal_radius(word) * normal_sine(stream, word);
}

ST_FN double first_value(float unit, double shift, double scale) { return shift + scale * unit; }

// ---- Half precision. No float32 subnormal occurs, so flush-to-zero modes change nothing.

ST_FN float from_bfloat16(u16 x) { return float_of((u32)x << 16); }

ST_FN u16 to_bfloat16(float x) {
  u32 bits = bits_of(x);
  return x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

ST_FN float from_float16(u16 x) {
  u32 size = (u32)(x & 0x7fff) << 13;
  u32 normal = size + (size >= 0x0f800000 ? 0x70000000 : 0x38000000);
  u32 subnormal = bits_of(float_of(size + 0x38800000) - 0x1p-14f);
  return float_of((size < 0x00800000 ? subnormal : normal) | (u32)(x & 0x8000) << 16);
}

ST_FN u16 to_float16(float x) {
  u32 size = bits_of(x) & 0x7fffffff;
  u32 normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  u32 subnormal = bits_of(float_of(size) + 0.5f) - 0x3f000000;
  u32 beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  u32 half = size >= 0x47800000 ? beyond : size < 0x38800000 ? subnormal : normal;
  return half | (bits_of(x) >> 16 & 0x8000);
}

// Rounding noise needs only to be uniform, and independent in pairs: its top bits are.
ST_FN u32 noise(u64 stream, u32 j) { return (u32)stream + j * (u32)(stream >> 32); }

// Stochastic rounding gives one of the two nearest half-precision numbers, x on average.
ST_FN u16 dither_bfloat16(float x, u32 noise) { return (bits_of(x) + (noise >> 16)) >> 16; }

// The result is a float32 that float16 holds exactly, and is never infinite.
ST_FN float dither_float16(float x, u32 noise) {
  float lift = fabs(x) < 0x1p-14f ? 0x1p-14f : 0;  // gives a subnormal the spacing that it needs
  float size = float_of((bits_of(fabs(x) + lift) + (noise >> 19)) & ~0x1fffU) - lift;
  return float_of(bits_of(size < 65504 ? size : 65504) | (bits_of(x) & 0x80000000));
}

// ---- Optimizers. Each takes a value w and its summed gradient g, and returns the new value.

template <class T> ST_FN T decayed(T w, T g, T weight_decay) { return g + weight_decay * w; }

template <class T> ST_FN T sgd(T w, T g, T lr) { return w - lr * g; }

template <class T> ST_FN T momentum(T w, T g, T* buffer, T lr, T mu, bool nesterov) {
  T b = *buffer = mu * *buffer + g;
  return sgd(w, nesterov ? g + mu * b : b, lr);
}

// The learning rate of one element or, given the mean of its squares, of one row.
template <class T> ST_FN T adagrad_rate(T square, T* sum, T lr, T eps) {
  T root = sqrt(*sum += square) + eps;
  return root > 0 ? lr / root : 0;
}

// lr includes the bias corrections. keep is what decoupled weight decay leaves of w.
template <class T> ST_FN T adam(T w, T g, T* mean, T* square, T lr, T rate1, T rate2, T eps, T keep) {
  T m = *mean += (g - *mean) * rate1;
  T v = *square += (g * g - *square) * rate2;
  return sgd(w * keep, m / (sqrt(v) + eps), lr);
}

// FTRL-Proximal. A w other than zero determines z, so z is derived from it: a row that was set
// from outside, or rounded to half precision, trains on from the value that it has.
template <class T> ST_FN T ftrl(T w, T g, T* z, T* n, T lr, T beta, T l1, T l2) {
  T stiffness = (beta + sqrt(*n += g * g)) / lr + l2;
  T resting = *z > l1 ? l1 : *z < -l1 ? -l1 : *z;
  T next = g - w * stiffness + (w > 0 ? -l1 : w < 0 ? l1 : resting);
  T value = fabs(next) <= l1 ? 0 : ((next > 0 ? l1 : -l1) - next) / stiffness;
  bool moves = lr > 0 && stiffness > 0;
  *z = moves ? next : *z;
  return moves ? value : w;
}

}  // namespace st
