// A panel's two products on Intel's matrix unit (AMX), for bfloat16 queries over bfloat16 or FP8.
// Each of its eight registers holds 16 vectors. A lane of a factor is a word of two bfloat16 numbers,
// whose products are exact and add up in float32.
#pragma once

#include <atomic>

#include "panels.h"

namespace {

// Sets the thread's registers up while it lives, and then puts back what torch had set.
class MatrixUnit {
 public:
  MatrixUnit() {
    _tile_storeconfig(&before);
    static constexpr Config kWhole{1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&kWhole);
  }
  ~MatrixUnit() { _tile_loadconfig(&before); }

 private:
  struct Config { uint8_t palette, reserved[15]; uint16_t row_bytes[16]; uint8_t rows[16]; } before;
};

// GCC does not know which memory the unit's loads read, so this keeps stores on their side of them.
INLINE void fence() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// A float's first 8 bits of precision, which are a bfloat16. A weight goes in as these and the rest.
INLINE Vec leading(Vec v) { return (Vec)((Bits)v & 0xFFFF0000u); }

// Words of the leading parts of a and b.
INLINE Vec paired(Vec a, Vec b) { return (Vec)((Bits)a >> 16 | (Bits)leading(b)); }

static_assert(kPanel == 2 * W && kChunk == 2 * W, "A product's sums are two registers by two.");

// As VectorPanel. Registers 0 to 3 hold the sums, 4 and 5 K or V, and 6 and 7 the panel's factors.
class MatrixPanel {
 public:
  using Unit = MatrixUnit;
  static constexpr int kKeys = 128;

  explicit MatrixPanel(const Problem& p)
      : size(p.padded_size()), value_size(p.padded_value_size()), keys(kKeys * size / 2), values(value_size * kKeys / 2) {}

  // A chunk's words take the place of its first half.
  void prepare(float* queries) const {
    for (float* chunk = queries; chunk < queries + size * kPanel; chunk += kChunk * kPanel)
      for (float* x = chunk; x < chunk + W * kPanel; x += W) store(x, paired(load(x), load(x + W * kPanel)));
  }

  // Both are laid out a register at a time. A word of V is one dimension of two keys.
  void take(const float* wide_keys, const float* wide_values, int64_t pitch, int64_t count) {
    float *key = keys, *value = values;
    for (int64_t first = 0; first < count; first += 2 * W) {
      for (int64_t d = 0; d < size; d += kChunk)
        for (int k = 0; k < 2 * W; ++k, key += W) {
          const Chunk chunk = widen(wide_keys + (first + k) * pitch + d);
          store(key, paired(chunk.low, chunk.high));
        }
      for (int64_t d = 0; d < value_size; d += W) {
        const float* from = wide_values + first * pitch + d;
        Vec words[W];
        UNROLL for (int k = 0; k < W; ++k) words[k] = paired(load(from + 2 * k * pitch), load(from + (2 * k + 1) * pitch));
        transpose(words);
        UNROLL for (int i = 0; i < W; ++i, value += W) store(value, words[i]);
      }
    }
  }

  void score(const float* queries, int64_t count, float* products) {
    fence();
    const float* key = keys;
    for (int64_t first = 0; first < count; first += 2 * W) {
      _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
      for (int64_t d = 0; d < size; d += kChunk, key += 2 * W * W) {
        load_shared(key);
        add_products(queries + d * kPanel, kRowBytes);
      }
      store_sums(products + first * kPanel);
    }
  }

  void weigh(float* weights, int64_t count, const float* kept, float* outs) {
    const int64_t whole = round_up(count, 2 * W);
    std::fill(weights + count * kPanel, weights + whole * kPanel, 0.f);
    for (float* row = weights; row < weights + whole * kPanel; row += 2 * kPanel)
      UNROLL for (int lane = 0; lane < kPanel; lane += W) {
        const Vec a = load(row + lane), b = load(row + kPanel + lane);
        store(row + lane, paired(a, b)), store(row + kPanel + lane, paired(a - leading(a), b - leading(b)));
      }
    if (const Chunk share = widen(kept); any((share.low != 1.f) | (share.high != 1.f)))
      for (float* x = outs; x < outs + value_size * kPanel; x += kPanel) store(x, load(x) * share.low), store(x + W, load(x + W) * share.high);
    fence();
    for (int64_t d = 0; d < value_size; d += 2 * W) {
      float* sums = outs + d * kPanel;
      _tile_loadd(0, sums, kRowBytes); _tile_loadd(1, sums + W, kRowBytes);
      _tile_loadd(2, sums + W * kPanel, kRowBytes); _tile_loadd(3, sums + W * kPanel + W, kRowBytes);
      for (int64_t first = 0; first < whole; first += 2 * W) {
        load_shared(values + first * value_size / 2 + d * W);
        UNROLL for (int part = 0; part < 2; ++part) add_products(weights + (first + part) * kPanel, 2 * kRowBytes);
      }
      store_sums(sums);
    }
  }

 private:
  static constexpr int64_t kRowBytes = kPanel * sizeof(float);

  static INLINE void load_shared(const float* from) {
    _tile_stream_loadd(4, from, sizeof(Vec)); _tile_stream_loadd(5, from + W * W, sizeof(Vec));
  }
  static INLINE void add_products(const float* panel, int64_t pitch) {
    _tile_loadd(6, panel, pitch); _tile_dpbf16ps(0, 4, 6); _tile_dpbf16ps(2, 5, 6);
    _tile_loadd(7, panel + W, pitch); _tile_dpbf16ps(1, 4, 7); _tile_dpbf16ps(3, 5, 7);
  }
  static INLINE void store_sums(float* to) {
    _tile_stored(0, to, kRowBytes); _tile_stored(2, to + W * kPanel, kRowBytes);
    _tile_stored(1, to + W, kRowBytes); _tile_stored(3, to + W * kPanel + W, kRowBytes);
  }

  const int64_t size, value_size;
  Floats keys, values;
};

}  // namespace
