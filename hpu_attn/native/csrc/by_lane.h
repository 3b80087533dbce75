// A decode's two products with a query head in each lane, as drafts and latents have enough heads for.
// K and V are widened once for all of them, and no lanes have to be added up.
#pragma once

#include "products.h"

namespace {

// With fewer than 512 bits, fours of heads are as quick.
constexpr int kMostHeads = W == 16 ? W : 4;

// The chunk at `d` of each slot, as `read` gives it.
template <class T, class Operand, class Read>
INLINE void read_column(Slots<T> slots, size_t d, Operand* to, Read read) {
  const T* from = slots.first + d;
  if (d + kChunk <= slots.size) {
    _Pragma("GCC unroll 4") for (size_t i = 0; i < slots.count; ++i) to[i] = read(from + i * slots.pitch);
  } else {
    for (size_t i = 0; i < slots.count; ++i) to[i] = read(padded(from + i * slots.pitch, slots.size - d).elements);
  }
}

// As `score`. `query` holds the heads' first words, then their second ones, and so on.
template <class Stored, class Query, class T>
INLINE void score_by_lane(const float* query, Slots<T> keys, Prefetcher& ahead, float* products) {
  constexpr int Words = Query::kVectors * W;
  decltype(Query::operand(keys.first)) column[W];
  if (keys.count < W) std::memset(column, 0, sizeof column);
  for (size_t first = 0; first < keys.count; first += W) {
    const Slots<T> some{keys.first + first * keys.pitch, std::min<size_t>(W, keys.count - first), keys.pitch, keys.size};
    Vec sums[W] = {};
    const float* q = query;
    for (size_t d = 0; d < keys.size; d += kChunk) {
      read_column(some, d, column, [](const T* from) INLINED { return Query::operand(from); });
      const float* words = reinterpret_cast<const float*>(column);
      _Pragma("GCC unroll 1") for (const float* stop = words + Words; words < stop;)
        ahead.between<4, W * kChunk * sizeof(Stored) / Words>([&](int) INLINED {
          const Vec part = in_register(load(q));
          UNROLL for (int i = 0; i < W; ++i) sums[i] = Query::add(sums[i], part, words + i * Words);
          q += W, ++words;
        });
    }
    UNROLL for (int i = 0; i < W; ++i) store(products + (first + i) * W, sums[i]);
  }
}

// As `weigh`, but `out` is by dimension and then by head.
template <class Stored, class T>
INLINE void weigh_by_lane(const float* weights, Slots<T> values, Prefetcher& ahead, float* out) {
  Chunk column[kMostSlots];
  for (size_t d = 0; d < values.size; d += kChunk) {
    read_column(values, d, column, [](const T* from) INLINED { return widen(from); });
    _Pragma("GCC unroll 1") for (int half = 0; half < 2; ++half, out += W * W) {
      Vec sums[W];
      UNROLL for (int i = 0; i < W; ++i) sums[i] = load(out + i * W);
      const float *words = reinterpret_cast<const float*>(column) + half * W, *weight = weights;
      auto add_slot = [&](int) INLINED {
        const Vec own = in_register(load(weight));
        UNROLL for (int i = 0; i < W; ++i) sums[i] += own * words[i];
        words += kChunk, weight += W;
      };
      size_t left = values.count;
      for (; left >= 4; left -= 4) ahead.between<4, W * sizeof(Stored)>(add_slot);
      _Pragma("GCC unroll 1") for (; left > 0; --left) add_slot(0);
      UNROLL for (int i = 0; i < W; ++i) store(out + i * W, sums[i]);
    }
  }
}

}  // namespace
