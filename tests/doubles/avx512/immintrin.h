// Stands in for the compiler's header, so that the widest builds of the fused kernel run on any CPU.
// It has the few AVX-512 and AMX instructions that the kernel names, lane by lane, as Intel defines them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#define asm(...)  // No register holds these vectors.

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));

extern "C" {
int used_dot_products, used_matrix_unit;
}

inline int _mm512_movepi32_mask(__m512i a) {
  int mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (a[i] < 0) << i;
  return mask;
}

inline __m512i _mm512_cvtepi8_epi16(__m256i a) {
  int8_t bytes[32];
  std::memcpy(bytes, &a, sizeof a);
  __m512bh wide;
  for (int i = 0; i < 32; ++i) wide[i] = bytes[i];
  return (__m512i)wide;
}

inline __m512 _mm512_cvtph_ps(__m256i a) {
  __m512 wide;
  for (int i = 0; i < 16; ++i) {
    const int exponent = a[i] >> 10 & 31, fraction = a[i] & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                      : std::ldexp(fraction, -24);
    wide[i] = a[i] >> 15 ? -size : size;
  }
  return wide;
}

// Each lane adds its odd product and then its even one. Subnormal numbers count as zero.
inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  auto flushed = [](float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; };
  auto widened = [&](uint32_t bits) {
    float x;
    bits <<= 16;
    std::memcpy(&x, &bits, sizeof x);
    return flushed(x);
  };
  for (int i = 31; i >= 0; --i) sums[i / 2] = flushed(std::fma(widened(a[i]), widened(b[i]), flushed(sums[i / 2])));
  used_dot_products = 1;
  return sums;
}

// The matrix unit. Only the configuration in which every register has 16 whole rows is emulated.
inline thread_local __m512 tile_rows[8][16];
inline thread_local uint8_t tile_config[64];

inline __m512* tile(int i) {
  if (tile_config[0] != 1 || tile_config[16 + 2 * i] != 64 || tile_config[48 + i] != 16) __builtin_trap();
  return tile_rows[i];
}
inline void _tile_storeconfig(void* to) { std::memcpy(to, tile_config, 64); }
inline void _tile_loadconfig(const void* from) { std::memcpy(tile_config, from, 64); }
inline void _tile_zero(int i) { std::memset(tile(i), 0, sizeof *tile_rows); }

inline void _tile_loadd(int i, const void* from, long pitch) {
  for (int row = 0; row < 16; ++row) std::memcpy(tile(i) + row, static_cast<const char*>(from) + row * pitch, 64);
}
#define _tile_stream_loadd _tile_loadd

inline void _tile_stored(int i, void* to, long pitch) {
  for (int row = 0; row < 16; ++row) std::memcpy(static_cast<char*>(to) + row * pitch, tile(i) + row, 64);
}

// Word k of a's row meets row k of b.
inline void _tile_dpbf16ps(int sums, int a, int b) {
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < 16; ++k) {
      const __m512i word = __m512i{} + ((__m512i)tile(a)[row])[k];
      tile(sums)[row] = _mm512_dpbf16_ps(tile(sums)[row], (__m512bh)word, (__m512bh)tile(b)[k]);
    }
  used_matrix_unit = 1;
}
