// A decode's two products, for up to four query heads that share each load of their KV head.
#pragma once

#include <algorithm>

#include "simd.h"

namespace {

constexpr int kMostSlots = 64;  // in a tile

// Logits lie by slot and then by head, so a vector holds a few slots. Three heads leave a lane idle.
template <int Heads>
constexpr int kLanes = Heads == 3 ? 4 : Heads;

// One KV head's keys or values in a tile.
template <class T>
struct Slots {
  const T* first;
  size_t count, pitch, size;
};

// A Xeon reads fastest if lines are requested only as far as its L2 cache. A Zen wants them in its L1 cache.
#if defined(__AVX512F__) && !defined(__AVX512BF16__)
constexpr bool kRequestsToL1 = false;
#else
constexpr bool kRequestsToL1 = true;
#endif

// Requests the next tile between the sums. Memory delivers two streams faster than one, so K and V
// take turns. The lines go singly, since the core stalls on a burst.
struct Prefetcher {
  const char* key;
  intptr_t to_value;
  size_t pace;  // in 64ths of the bytes consumed, as a tile may be gone through several times

  // Calls `step(0)` to `step(Steps - 1)`, each of which consumes so many bytes.
  template <int Steps, int Bytes, class Step>
  INLINE void between(Step step) {
    constexpr int Lines = (Steps * Bytes + 127) / 128 * 2;
    UNROLL for (int i = 0; i < Steps; ++i) {
      UNROLL for (int line = i * Lines / Steps; line < (i + 1) * Lines / Steps; ++line)
        __builtin_prefetch(key + line % 2 * to_value + line / 2 * 64, 0, kRequestsToL1 ? 3 : 1);
      step(i);
    }
    key += pace * (Steps * Bytes) / 128;
  }
};

// The query as floats, in the lanes' order. Each chunk of a key is widened, and meets two vectors.
template <class T>
struct FloatQuery {
  static constexpr int kVectors = 2;  // for each chunk
  static void pack(const float* row, int64_t size, float* to) { to_lanes<T>(row, size, to); }

  template <class Key>
  static INLINE Chunk operand(const Key* from) { return widen(from); }
  static INLINE Vec add(Vec sum, Vec query, const Chunk& key, int half) { return sum + query * (half ? key.high : key.low); }
  static INLINE Vec add(Vec sum, Vec query, const float* word) { return sum + query * *word; }
};

#ifdef __AVX512BF16__
// A bfloat16 query meets bfloat16 keys as they are. The products are exact, and their sums float32.
struct Bfloat16Query {
  static constexpr int kVectors = 1;
  static void pack(const float* row, int64_t size, float* to) {
    uint16_t chunk[kChunk];
    for (int64_t d = 0; d < size; d += kChunk, to += W) {
      std::fill_n(chunk, kChunk, 0);
      to_bfloat16(row + d, std::min<int64_t>(kChunk, size - d), chunk);
      store(to, load(chunk));
    }
  }

  static INLINE Vec operand(const Bf16* from) { return load(from); }
  static INLINE Vec add(Vec sum, Vec query, Vec key, int) { return _mm512_dpbf16_ps(sum, (__m512bh)query, (__m512bh)key); }
  static INLINE Vec add(Vec sum, Vec query, const float* pair) { return add(sum, query, (Vec)(Bits{} + load<uint32_t>(pair)), 0); }
};
#endif

// products[slot][head] = q . k, with one vector of sums for each of the result's lanes. `query` holds
// the heads' first vectors, then their second ones, and so on. `Stored` is the cache's type.
template <class Stored, class Query, int Heads, class T>
INLINE void score(const float* query, Slots<T> keys, Prefetcher& ahead, float* products) {
  constexpr int AtOnce = W / kLanes<Heads>, InRegisters = std::min(AtOnce, Heads > 2 ? 4 : 2);
  const size_t whole = keys.size / kChunk * kChunk, groups = (keys.count + AtOnce - 1) / AtOnce;
  const T* last = keys.first + (keys.count - 1) * keys.pitch;
  Vec unreduced[kMostSlots / AtOnce][W];  // With 16 registers, adding lanes up at once holds up the next slots.
  for (size_t group = 0; group < groups; ++group) {
    const T* rows[AtOnce];
    UNROLL for (int i = 0; i < AtOnce; ++i) rows[i] = std::min(keys.first + (group * AtOnce + i) * keys.pitch, last);
    Vec sums[W] = {};
    const float* q = query;
    size_t d = 0;
    auto add_chunk = [&](auto read) INLINED {
      UNROLL for (int first = 0; first < AtOnce; first += InRegisters) {
        decltype(read(rows[0])) key[InRegisters];
        UNROLL for (int i = 0; i < InRegisters; ++i) key[i] = read(rows[first + i] + d);
        UNROLL for (int v = 0; v < Query::kVectors * Heads; ++v) {
          const Vec part = in_register(load(q + v * W));
          UNROLL for (int i = 0; i < InRegisters; ++i) {
            Vec& sum = sums[(first + i) * kLanes<Heads> + v % Heads];
            sum = Query::add(sum, part, key[i], v / Heads);
          }
        }
      }
      q += Query::kVectors * Heads * W, d += kChunk;
    };
    auto add_whole = [&](int) INLINED { add_chunk([](const T* from) INLINED { return Query::operand(from); }); };
    while (d + 2 * kChunk <= whole) ahead.between<2, AtOnce * kChunk * sizeof(Stored)>(add_whole);
    if (d < whole) ahead.between<1, AtOnce * kChunk * sizeof(Stored)>(add_whole);
    if (__builtin_expect(d < keys.size, 0))
      add_chunk([&](const T* from) { return Query::operand(padded(from, keys.size - whole).elements); });
    if constexpr (W == 16) store(products + group * W, lane_sums(sums));
    else UNROLL for (int i = 0; i < W; ++i) unreduced[group][i] = sums[i];
  }
  if constexpr (W < 16)
    for (size_t group = 0; group < groups; ++group) store(products + group * W, lane_sums(unreduced[group]));
}

template <class Stored, int Heads, int Chunks, class T, class Read>
INLINE void weigh_chunks(const float* weight, Slots<T> values, size_t d, Prefetcher& ahead, float* out, size_t pitch, Read read) {
  Chunk sums[Heads][Chunks];
  UNROLL for (int h = 0; h < Heads; ++h)
    UNROLL for (int c = 0; c < Chunks; ++c) sums[h][c] = widen(out + h * pitch + d + c * kChunk);
  const T* row = values.first + d;
  auto add_slot = [&](int) INLINED {
    UNROLL for (int c = 0; c < Chunks; ++c) {
      const Chunk v = read(row + c * kChunk);
      UNROLL for (int h = 0; h < Heads; ++h) sums[h][c].low += v.low * weight[h], sums[h][c].high += v.high * weight[h];
    }
    row += values.pitch, weight += kLanes<Heads>;
  };
  size_t left = values.count;
  for (; left >= 4; left -= 4) ahead.between<4, Chunks * kChunk * sizeof(Stored)>(add_slot);
  _Pragma("GCC unroll 1") for (; left > 0; --left) add_slot(0);
  UNROLL for (int h = 0; h < Heads; ++h)
    UNROLL for (int c = 0; c < Chunks; ++c) {
      float* to = out + h * pitch + d + c * kChunk;
      store(to, sums[h][c].low), store(to + W, sums[h][c].high);
    }
}

// out[head] += weights[:, head] . values, for as many chunks at once as keep the registers full.
template <class Stored, int Heads, class T>
INLINE void weigh(const float* weights, Slots<T> values, Prefetcher& ahead, float* out, size_t pitch) {
  constexpr int Chunks = Heads == 1 ? 4 : Heads > 2 && W < 16 ? 1 : 2;
  auto whole = [](const T* from) INLINED { return widen(from); };
  auto last = [&](const T* from) { return widen(padded(from, values.size % kChunk).elements); };
  size_t d = 0;
  for (; d + Chunks * kChunk <= values.size; d += Chunks * kChunk)
    weigh_chunks<Stored, Heads, Chunks>(weights, values, d, ahead, out, pitch, whole);
  if constexpr (Chunks > 1)
    for (; d + kChunk <= values.size; d += kChunk) weigh_chunks<Stored, Heads, 1>(weights, values, d, ahead, out, pitch, whole);
  if (d < values.size) weigh_chunks<Stored, Heads, 1>(weights, values, d, ahead, out, pitch, last);
}

// FP8 is first copied as float16, which the products widen for nothing as they load it.
template <bool Finite>
INLINE const F16* as_halves(Slots<Fp8> from, float* buffer, size_t pitch) {
  const size_t whole = from.size / kChunk * kChunk;
  float* to = buffer;
  for (size_t s = 0; s < from.count; ++s, from.first += from.pitch, to += pitch / 2) {
    size_t d = 0;
    for (; d + 4 * kChunk <= whole; d += 4 * kChunk)
      UNROLL for (int i = 0; i < 4; ++i) store(to + d / 2 + i * W, (Vec)to_halves<Finite>(from.first + d + i * kChunk));
    for (; d < whole; d += kChunk) store(to + d / 2, (Vec)to_halves<Finite>(from.first + d));
    if (d < from.size) store(to + d / 2, (Vec)to_halves<Finite>(padded(from.first + d, from.size - d).elements));
  }
  return reinterpret_cast<const F16*>(buffer);
}

}  // namespace
