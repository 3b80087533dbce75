// Vectors of floats, and loads that widen the cache's types. Written with the vector extensions of
// GCC and Clang, so the same code is AVX-512, AVX2, SSE2 or NEON by the compiler's flags.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>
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

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define NOINLINE __attribute__((noinline))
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
// Stops it from keeping what it has loaded through `pointer`.
INLINE const float* unknown(const float* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}
INLINE Vec splat(float x) { return x - Vec{}; }
// Keeps `a` where `b` is NaN. Such a logit still reaches the output, through its weight.
INLINE Vec larger(Vec a, Vec b) { return b > a ? b : a; }

// exp(x) for x < 80, to within 2 ulp and the rounding of x. It gives 0 for -inf and NaN for NaN.
INLINE Vec exp(Vec x) {
  const float rounder = 12582912.f + 127;  // 1.5 * 2^23: adding it leaves the integer in the low bits
  const Vec power = x * 1.44269504f, shifted = power + rounder, rest = power - (shifted - rounder);
  Vec series = splat(1.32647273e-3f);  // the minimax polynomial of 2^rest
  for (float c : {9.67151299e-3f, 5.55073358e-2f, 0.240222424f, 0.693147004f, 1.f}) series = series * rest + c;
  return x < -87.f ? Vec{} : series * (Vec)((Bits)shifted << 23);
}

INLINE Vec tanh(Vec x) {
  Vec size = x < 0.f ? -x : x, e = exp(-2.f * size), far = (1.f - e) / (1.f + e);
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

// Lane i of the result is lane `from(i)` of a and b, laid end to end.
template <class From, int... I>
INLINE Vec shuffled(Vec a, Vec b, From from, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, from(I)...);
#else
  return __builtin_shuffle(a, b, Ints{from(I)...});
#endif
}
template <class From>
INLINE Vec shuffled(Vec a, Vec b, From from) { return shuffled(a, b, from, std::make_integer_sequence<int, W>{}); }

// Each lane changes places with the one that is `Apart` away.
template <int Apart>
INLINE Vec swapped(Vec v) { return shuffled(v, v, [](int i) { return i ^ Apart; }); }

// Runs of `Run` lanes, from a and from b in turns.
template <int Run>
INLINE Vec blended(Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC would pick a shuffle, which competes with the products.
  return _mm256_blend_ps(a, b, Run == 1 ? 0xAA : Run == 2 ? 0xCC : 0xF0);
#else
  return shuffled(a, b, [](int i) { return i & Run ? W + i : i; });
#endif
}

// Lane i is the sum of the lanes of v[i].
template <int Count = W>
INLINE Vec lane_sums(const Vec* v) {
  if constexpr (Count == 1) {
    return *v;
  } else {
    constexpr int Half = Count / 2;
    const Vec a = lane_sums<Half>(v), b = lane_sums<Half>(v + Half);
    if constexpr (Half == 1 && W < 16) return blended<1>(a, b) + swapped<1>(blended<1>(b, a));
    else return blended<Half>(a, b) + shuffled(a, b, [](int i) { return (i & Half ? W : 0) + (i ^ Half); });
  }
}

// Lane i of v[j] changes places with lane j of v[i].
template <int Apart = W / 2>
INLINE void transpose(Vec* v) {
  UNROLL for (int i = 0; i < W; ++i) {
    if (i & Apart) continue;
    const Vec a = v[i], b = v[i + Apart];
    v[i] = shuffled(a, b, [](int lane) { return lane & Apart ? W + lane - Apart : lane; });
    v[i + Apart] = shuffled(a, b, [](int lane) { return lane & Apart ? W + lane : lane + Apart; });
  }
  if constexpr (Apart > 1) transpose<Apart / 2>(v);
}

// Combines the lanes that are a multiple of `Period` apart. Each of them gets the result.
template <int Period, class Combine>
INLINE Vec across(Vec v, Combine combine) {
  if constexpr (Period == W) return v;
  else return across<2 * Period>(combine(v, swapped<Period>(v)), combine);
}

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// A chunk is 2W consecutive elements. `widen` loads one as two vectors, in whichever order is
// cheapest for the type, and `lane_of` says where element i of a row lands.
constexpr int kChunk = 2 * W;
struct Chunk { Vec low, high; };

template <class T>
constexpr int lane_of(int i) { return i; }
template <>
constexpr int lane_of<Bf16>(int i) { return i / kChunk * kChunk + i % 2 * W + i % kChunk / 2; }

// A row of floats, put into that order and taken out of it.
template <class T>
INLINE void to_lanes(const float* row, int64_t size, float* lanes) {
  int64_t d = 0;
  for (; d + kChunk <= size; d += kChunk) {
    const Vec a = load(row + d), b = load(row + d + W);
    store(lanes + d, std::is_same_v<T, Bf16> ? shuffled(a, b, [](int i) { return 2 * i; }) : a);
    store(lanes + d + W, std::is_same_v<T, Bf16> ? shuffled(a, b, [](int i) { return 2 * i + 1; }) : b);
  }
  for (; d < size; ++d) lanes[lane_of<T>(d)] = row[d];
}

template <class T>
INLINE void from_lanes(const float* lanes, int64_t size, float factor, float* row) {
  int64_t d = 0;
  for (; d + kChunk <= size; d += kChunk) {
    const Vec a = load(lanes + d) * factor, b = load(lanes + d + W) * factor;
    store(row + d, shuffled(a, b, [](int i) { return lane_of<T>(i); }));
    store(row + d + W, shuffled(a, b, [](int i) { return lane_of<T>(W + i); }));
  }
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

typedef int16_t Shorts __attribute__((vector_size(2 * kChunk)));

// A chunk of FP8 as float16. Only a key can be NaN, since the cache keeps its values finite.
template <bool Finite>
INLINE Shorts to_halves(const Fp8* from) {
#if defined(__AVX512F__)
  const Shorts bytes = (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  const Shorts bytes = (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  typedef int8_t Bytes __attribute__((vector_size(kChunk)));
  const Shorts bytes = __builtin_convertvector(load<Bytes>(from), Shorts);
#endif
  typedef uint16_t Halves __attribute__((vector_size(2 * kChunk)));
  const Halves moved = (Halves)bytes << 7;  // The sign is now also the exponent's top bit, which must go.
  if (Finite) return (Shorts)(moved & 0xBFFF);
  return (Shorts)(moved ^ ((moved + 0x80) & 0x4000));  // The sum carries into it from FP8's NaN alone.
}

INLINE Chunk widen(const Fp8* from) {
  const Shorts halves = to_halves<false>(from);
  return widen(reinterpret_cast<const F16*>(&halves));
}

// The end of a row whose size is no multiple of a chunk, filled up with zeros.
template <class T>
struct Padded { T elements[kChunk]; };

template <class T>
NOINLINE Padded<T> padded(const T* from, int64_t count) {
  Padded<T> chunk{};
  std::memcpy(chunk.elements, from, count * sizeof(T));
  return chunk;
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
