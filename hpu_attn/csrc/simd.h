// Vectors of floats, and loads that widen the cache's types. Written with the vector extensions of
// GCC and Clang, so the same code is AVX-512, AVX2, SSE2 or NEON by the compiler's flags.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>
#ifdef __AVX2__
#pragma GCC diagnostic push  // GCC 12 warns of its own AVX-512 header.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace {

#if defined(__AVX512F__)
constexpr int W = 16;
#elif defined(__AVX2__)
constexpr int W = 8;
#else
constexpr int W = 4;
#endif
typedef float Vec __attribute__((vector_size(4 * W)));
typedef int32_t Ints __attribute__((vector_size(4 * W)));
typedef uint32_t Bits __attribute__((vector_size(4 * W)));

enum Dtype { kFloat32, kBfloat16, kFloat16, kFloat8 };
struct Bf16 { uint16_t bits; };
struct F16 { uint16_t bits; };
struct Fp8 { uint8_t bits; };

INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

template <class V = Vec>
INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
// Not memcpy, after which the compiler would have to reload every pointer and size.
INLINE void store(float* to, Vec v) {
  typedef float Unaligned __attribute__((vector_size(4 * W), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = v;
}
// Stops the compiler from loading `v` again for each use.
INLINE Vec in_register(Vec v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}
INLINE Vec splat(float x) { return x - Vec{}; }
// Keeps `a` where `b` is NaN. Such a logit still reaches the output, through its weight.
INLINE Vec larger(Vec a, Vec b) { return b > a ? b : a; }

// exp(x) for x <= 0, to within 2 ulp. It gives 0 for -inf and NaN for NaN.
INLINE Vec exp_negative(Vec x) {
  const float rounder = 12582912.f;  // 1.5 * 2^23: adding it leaves the integer in the low bits
  Vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact
  Vec series = splat(1.f / 5040);
  for (float c : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + c;
  Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.f ? Vec{} : series * power;
}

INLINE Vec tanh(Vec x) {
  Vec size = x < 0.f ? -x : x, e = exp_negative(-2.f * size), far = (1.f - e) / (1.f + e);
  // 1 - e cancels near zero, where the series is exact enough instead.
  Vec square = x * x, series = splat(62.f / 2835);
  for (float c : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = series * square + c;
  return size < 0.25f ? x * series : (x < 0.f ? -far : far);
}

INLINE float sum_of(Vec v) {
  float sum = 0;
  UNROLL for (int i = 0; i < W; ++i) sum += v[i];
  return sum;
}

// The lane sums of eight vectors.
INLINE void sum_lanes(const Vec (&v)[8], float* sums) {
#if defined(__AVX512F__)
  auto pairs = [](Vec a, Vec b) -> Vec {
    return _mm512_mask_blend_ps(0xAAAA, a, b) + _mm512_permute_ps(_mm512_mask_blend_ps(0xAAAA, b, a), 0xB1);
  };
  auto quads = [](Vec a, Vec b) -> Vec { return _mm512_mask_blend_ps(0xCCCC, a, b) + _mm512_shuffle_ps(a, b, 0x4E); };
  Vec a = quads(pairs(v[0], v[1]), pairs(v[2], v[3])), b = quads(pairs(v[4], v[5]), pairs(v[6], v[7]));
  Vec both = _mm512_shuffle_f32x4(a, b, 0x44) + _mm512_shuffle_f32x4(a, b, 0xEE);
  Vec total = _mm512_shuffle_f32x4(both, both, 0x08) + _mm512_shuffle_f32x4(both, both, 0x0D);
  _mm256_storeu_ps(sums, _mm512_castps512_ps256(total));
#elif defined(__AVX2__)
  auto pairs = [](Vec a, Vec b) -> Vec {
    return _mm256_blend_ps(a, b, 0xAA) + _mm256_permute_ps(_mm256_blend_ps(b, a, 0xAA), 0xB1);
  };
  auto quads = [](Vec a, Vec b) -> Vec {
    return _mm256_blend_ps(a, b, 0xCC) + _mm256_shuffle_ps(a, b, 0x4E);
  };
  Vec a = quads(pairs(v[0], v[1]), pairs(v[2], v[3])), b = quads(pairs(v[4], v[5]), pairs(v[6], v[7]));
  store(sums, _mm256_blend_ps(a, b, 0xF0) + _mm256_permute2f128_ps(a, b, 0x21));
#else
  for (int i = 0; i < 8; ++i) sums[i] = (v[i][0] + v[i][1]) + (v[i][2] + v[i][3]);
#endif
}

// A chunk is 2W consecutive elements. `widen` loads one as two vectors, in whichever order is
// cheapest for the type, and `lane_of` says where element i of a row lands.
constexpr int kChunk = 2 * W;
struct Chunk { Vec low, high; };

template <class T>
INLINE int64_t lane_of(int64_t i) { return i; }
template <>
INLINE int64_t lane_of<Bf16>(int64_t i) { return i / kChunk * kChunk + i % 2 * W + i % kChunk / 2; }

// A row of floats, put into that order and taken out of it. Whole chunks unroll to plain moves.
template <class T>
INLINE void to_lanes(const float* __restrict row, int64_t size, float* __restrict lanes) {
  int64_t d = 0;
  for (; d + kChunk <= size; d += kChunk)
    UNROLL for (int i = 0; i < kChunk; ++i) lanes[d + lane_of<T>(i)] = row[d + i];
  for (; d < size; ++d) lanes[lane_of<T>(d)] = row[d];
}

template <class T>
INLINE void from_lanes(const float* __restrict lanes, int64_t size, float factor, float* __restrict row) {
  int64_t d = 0;
  for (; d + kChunk <= size; d += kChunk)
    UNROLL for (int i = 0; i < kChunk; ++i) row[d + i] = lanes[d + lane_of<T>(i)] * factor;
  for (; d < size; ++d) row[d] = lanes[lane_of<T>(d)] * factor;
}

// FP8 is widened as if it were float16, which leaves it 256 times too small.
template <class T>
constexpr float kUnit = 1.f;
template <>
constexpr float kUnit<Fp8> = 256.f;

INLINE Chunk widen(const float* from) { return {load(from), load(from + W)}; }

INLINE Chunk widen(const Bf16* from) {
  Bits pairs = load<Bits>(from);
  return {(Vec)(pairs << 16), (Vec)(pairs & 0xFFFF0000u)};
}

INLINE Vec widen_halves(const void* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  typedef uint16_t Halves __attribute__((vector_size(2 * W)));
  Bits half = __builtin_convertvector(load<Halves>(from), Bits), size = half & 0x7FFF;
  Vec tiny = __builtin_convertvector((Ints)size, Vec) * 0x1p-24f;
  Bits normal = (size << 13) + (size >= 0x7C00 ? Bits{} + (224u << 23) : Bits{} + (112u << 23));
  return (Vec)((size < 0x400 ? (Bits)tiny : normal) | (half & 0x8000) << 16);
#endif
}

INLINE Chunk widen(const F16* from) { return {widen_halves(from), widen_halves(from + W)}; }

INLINE Chunk widen(const Fp8* from) {
  typedef int16_t Shorts __attribute__((vector_size(2 * kChunk)));
#if defined(__AVX512F__)
  Shorts bytes = (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  Shorts bytes = (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  typedef int8_t Bytes __attribute__((vector_size(kChunk)));
  Shorts bytes = __builtin_convertvector(load<Bytes>(from), Shorts);
#endif
  Shorts halves = (bytes * 128) & int16_t(0xBF80);
  halves |= (bytes & 0x7F) == 0x7F;  // FP8's one NaN
  return widen(reinterpret_cast<const F16*>(&halves));
}

// The end of a row whose size is no multiple of a chunk.
template <class T>
Chunk widen_tail(const T* from, int64_t count) {
  T padded[kChunk] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return widen(padded);
}

INLINE void from_bfloat16(const uint16_t* __restrict from, int64_t count, float* __restrict to) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = uint32_t(from[i]) << 16;
    to[i] = load<float>(&bits);
  }
}

// To the nearest, and ties to even.
INLINE void to_bfloat16(const float* __restrict from, int64_t count, uint16_t* __restrict to) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = load<uint32_t>(from + i), rounded = bits + 0x7FFF + (bits >> 16 & 1);
    to[i] = ((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC00000 : rounded) >> 16;
  }
}

// Floats aligned for vectors.
class Floats {
 public:
  explicit Floats(int64_t count) : vectors_(round_up(count, W) / W) {}
  operator float*() { return reinterpret_cast<float*>(vectors_.data()); }

 private:
  std::vector<Vec> vectors_;
};

}  // namespace
