// A linear layer whose weight lies in panels of 32 output columns. A panel has a word of four bytes for
// each column, then the next word of each, and so on. So the weight is read as one stream, and a row's
// result does not depend on the rows beside it.
#pragma once

#include <memory>

#include "rows.h"
#include "tasks.h"

namespace {

constexpr int kColumns = 32;    // of a panel
constexpr int kDepthStep = 32;  // The depth is padded to a multiple of it.
constexpr int kLineWords = 16;  // in a cache line
constexpr int kRunLines = 8;    // of a row, which are added up apart, since one long sum would round more

struct Linear {
  Rows out, x, bias;
  const float* weight;
  bool narrow_weight;  // whether a word is two bfloat16 rather than one float32
  int64_t rows, columns, depth, threads;
};

// Each kind of product adds one word of the weight, for two vectors of columns, to so many rows' sums.
// A row of x has kInputs words for it. Each row's lie a line after the last one's.
struct FloatProduct {
  static constexpr int kNumbers = 1, kInputs = 1, kMostRows = W == 16 ? 12 : 6;

  template <int Count>
  static INLINE void add(Chunk* sums, const float* weight, const float* x) {
    const Vec low = in_register(load(weight)), high = in_register(load(weight + W));
    UNROLL for (int r = 0; r < Count; ++r) sums[r].low += low * x[r * kLineWords], sums[r].high += high * x[r * kLineWords];
  }
};

struct WidenedProduct {
  static constexpr int kNumbers = 2, kInputs = 2, kMostRows = W == 16 ? 12 : 6;

  template <int Count>
  static INLINE void add(Chunk* sums, const float* weight, const float* x) {
    UNROLL for (int half = 0; half < 2; ++half, ++x) {
      auto widened = [&](const float* pairs) INLINED {
        const Chunk both = widen(reinterpret_cast<const Bf16*>(pairs));
        return half ? both.high : both.low;
      };
      const Vec low = widened(weight), high = widened(weight + W);
      UNROLL for (int r = 0; r < Count; ++r) sums[r].low += low * x[r * kLineWords], sums[r].high += high * x[r * kLineWords];
      weight = unknown(weight);  // Else the words would stay in registers, which the sums need.
    }
  }
};

#ifdef __AVX512BF16__
struct Bfloat16Product {
  static constexpr int kNumbers = 2, kInputs = 1, kMostRows = 12;

  template <int Count>
  static INLINE void add(Chunk* sums, const float* weight, const float* x) {
    const Vec low = in_register(load(weight)), high = in_register(load(weight + W));
    UNROLL for (int r = 0; r < Count; ++r) {
      const __m512bh pair = (__m512bh)in_register((Vec)(Bits{} + load<uint32_t>(x + r * kLineWords)));
      sums[r].low = _mm512_dpbf16_ps(sums[r].low, (__m512bh)low, pair);
      sums[r].high = _mm512_dpbf16_ps(sums[r].high, (__m512bh)high, pair);
    }
  }
};
#endif

// One thread's work. It copies a block of x's rows in tiles, each of as many rows as the registers have
// sums for. A tile has a line of each row, then the next line of each, and so on.
template <class Product>
class Multiplier {
 public:
  static int64_t words(const Linear& p) { return round_up(p.depth, kDepthStep) / Product::kNumbers; }

  Multiplier(const Linear& problem, int64_t most_rows)
      : p(problem), row_words(words(p) * Product::kInputs), tiles(new Vec[most_rows * row_words / W]) {}

  void run(int64_t begin, int64_t end, int64_t first_panel, int64_t end_panel) {
    const int64_t count = round_up(end - begin, Product::kMostRows) / Product::kMostRows;
    auto first_row = [&](int64_t tile) { return begin + (end - begin) * tile / count; };
    auto tile_at = [&](int64_t row) { return reinterpret_cast<float*>(tiles.get()) + (row - begin) * row_words; };
    if (copied != begin)
      for (int64_t t = 0; t < count; ++t) copy_tile(first_row(t), first_row(t + 1) - first_row(t), tile_at(first_row(t)));
    copied = begin;

    const int64_t panel_words = words(p) * kColumns, passes = count * (kColumns / kChunk);
    pace = round_up(kColumns * 4, passes) / passes;
    for (int64_t panel = first_panel; panel < end_panel; ++panel) {
      const float* weight = p.weight + panel * panel_words;
      // One pass needs only a short lead. Several request the next panel between them.
      ahead = reinterpret_cast<const char*>(weight + (passes > 1 ? panel_words : 1024));
      for (int64_t part = 0; part < kColumns; part += kChunk)
        for (int64_t t = 0; t < count; ++t)
          multiply(first_row(t), first_row(t + 1) - first_row(t), tile_at(first_row(t)), weight + part, panel * kColumns + part);
    }
  }

 private:
  void copy_tile(int64_t first, int64_t count, float* tile) const {
    constexpr int64_t kPerLine = kLineWords * Product::kNumbers / Product::kInputs;
    for (int64_t d = 0; d < round_up(p.depth, kDepthStep); d += kPerLine)
      for (int64_t row = first; row < first + count; ++row, tile += kLineWords) {
        auto copy = [&](int64_t numbers) INLINED {
          if constexpr (kPerLine == kLineWords) p.x.read(row, d, numbers, tile);
          else std::memcpy(tile, p.x.at<uint16_t>(row) + d, 2 * numbers);
        };
        if (d + kPerLine <= p.depth) {
          copy(kPerLine);
        } else {
          std::fill_n(tile, kLineWords, 0.f);
          if (d < p.depth) copy(p.depth - d);
        }
      }
  }

  template <int Count = Product::kMostRows>
  INLINE void multiply(int64_t first, int64_t count, const float* tile, const float* weight, int64_t column) {
    if constexpr (Count > 1)
      if (count < Count) return multiply<Count - 1>(first, count, tile, weight, column);
    float results[Count * kChunk] = {};
    for (int64_t done = 0; done < row_words; done += kRunLines * kLineWords) {
      const int64_t length = std::min<int64_t>(kRunLines * kLineWords, row_words - done);
      add_run<Count>(tile + Count * done, length, weight + done / Product::kInputs * kColumns, results);
    }
    write(first, Count, column, results);
  }

  template <int Count>
  NOINLINE void add_run(const float* x, int64_t length, const float* weight, float* results) {
    Chunk sums[Count] = {};
    const char* ahead = this->ahead;
    const int64_t pace = this->pace;
    for (const float* end = x + Count * length; x < end; x += (Count - 1) * kLineWords)
      _Pragma("GCC unroll 2") for (const float* stop = x + kLineWords; x < stop; x += Product::kInputs) {
        __builtin_prefetch(ahead, 0, 2);
        if (W == 16) __builtin_prefetch(ahead + 64, 0, 2);
        Product::template add<Count>(sums, weight, x);
        weight += kColumns, ahead += pace;
      }
    UNROLL for (int r = 0; r < Count; ++r, results += kChunk) {
      store(results, load(results) + sums[r].low);
      store(results + W, load(results + W) + sums[r].high);
    }
    this->ahead = ahead;
  }

  NOINLINE void write(int64_t first, int64_t count, int64_t column, float* results) const {
    const int64_t width = std::min<int64_t>(kChunk, p.columns - column);
    if (width <= 0) return;
    float bias[kChunk] = {};
    if (p.bias.first) p.bias.read(0, column, width, bias);
    for (int64_t row = first; row < first + count; ++row, results += kChunk) {
      for (int i = 0; i < kChunk; i += W) store(results + i, load(results + i) + load(bias + i));
      if (width == kChunk) p.out.write(row, column, kChunk, results);
      else p.out.write(row, column, width, results);
    }
  }

  const Linear& p;
  const int64_t row_words;
  std::unique_ptr<Vec[]> tiles;
  int64_t copied = -1;  // the first row of the block that `tiles` holds
  const char* ahead = nullptr;
  int64_t pace = 0;  // bytes requested for each word
};

template <class Product>
void run_linear(const Linear& p) {
  if (!p.rows) return;
  constexpr int64_t kBlockBytes = 262144;  // of x, which stay in the L2 cache beside two panels
  const int64_t row_bytes = 4 * Multiplier<Product>::words(p) * Product::kInputs;
  const int64_t most_rows = round_up(std::max<int64_t>(kBlockBytes / row_bytes, 48), Product::kMostRows);
  const int64_t blocks = round_up(p.rows, most_rows) / most_rows, panels = round_up(p.columns, kColumns) / kColumns;
  // A task begins with a panel that nobody has requested, so there are few of them.
  const int64_t shares = std::min(panels, p.threads * (panels > 64 * p.threads ? 4 : 1));
  auto run = [&](Multiplier<Product>& multiplier, int64_t task) {
    const int64_t block = task / shares, share = task % shares;
    multiplier.run(p.rows * block / blocks, p.rows * (block + 1) / blocks, panels * share / shares, panels * (share + 1) / shares);
  };
  run_tasks<Multiplier<Product>>(p.threads, blocks * shares, run, p, std::min(p.rows, most_rows));
}

}  // namespace
