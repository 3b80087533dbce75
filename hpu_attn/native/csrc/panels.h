// Flash attention of many rows over the same keys, for prefill and for shared blocks. A row is one
// head of one query, and rows lie along the vector lanes. So the softmax needs no reduction across
// lanes, and Q.K and P.V are one loop.
#pragma once

#include "problem.h"

namespace {

// AVX-512 has twice the registers, and a panel of three of its vectors would not stay in the L1 cache.
constexpr int kVectors = W == 16 ? 2 : 3, kAcross = W == 16 ? 8 : 4;
constexpr int kPanel = kVectors * W;        // rows computed together
constexpr int kPanels = W == 16 ? 16 : 12;  // panels that share each widened tile of K and V

// c[j] = c[j] * kept + sum over i of a[i * along + j * across] * b[i], for kAcross j. The rows of b and
// c are panels. Twelve sums, three rows of b and one broadcast fill AVX2's sixteen registers.
template <bool Accumulate>
INLINE void multiply(const float* a, int64_t along, int64_t across, const float* b, int64_t count,
                     float* c, const float* kept) {
  Vec sums[kAcross][kVectors] = {};
  _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; ++i, a += along, b += kPanel) {
    Vec row[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) row[v] = load(b + v * W);
    UNROLL for (int j = 0; j < kAcross; ++j)
      UNROLL for (int v = 0; v < kVectors; ++v) sums[j][v] += row[v] * a[j * across];
  }
  UNROLL for (int j = 0; j < kAcross; ++j)
    UNROLL for (int v = 0; v < kVectors; ++v) {
      float* to = c + j * kPanel + v * W;
      store(to, Accumulate ? load(to) * load(kept + v * W) + sums[j][v] : sums[j][v]);
    }
}

// W rows of W floats become columns.
NOINLINE void copy_transposed(const float* from, int64_t from_pitch, float* to, int64_t to_pitch) {
  Vec square[W];
  UNROLL for (int i = 0; i < W; ++i) square[i] = load(from + i * from_pitch);
  transpose(square);
  UNROLL for (int i = 0; i < W; ++i) store(to + i * to_pitch, square[i]);
}

// A panel's two products in vector registers.
class VectorPanel {
 public:
  struct Unit {};                   // what a thread must set up first
  static constexpr int kKeys = 64;  // in a tile

  explicit VectorPanel(const Problem& p) : size(p.padded_size()), value_size(p.padded_value_size()) {}

  // These two come before the products: once for each panel, and once for each tile of widened K and V.
  void prepare(float*) const {}
  void take(const float* wide_keys, const float* wide_values, int64_t pitch, int64_t) {
    keys = wide_keys, values = wide_values, this->pitch = pitch;
  }

  void score(const float* queries, int64_t count, float* products) const {
    for (int64_t k = 0; k < count; k += kAcross) multiply<false>(keys + k * pitch, 1, pitch, queries, size, products + k * kPanel, nullptr);
  }

  // outs = outs * kept + weights . values
  void weigh(const float* weights, int64_t count, const float* kept, float* outs) const {
    for (int64_t d = 0; d < value_size; d += kAcross) multiply<true>(values + d, pitch, 1, weights, count, outs + d * kPanel, kept);
  }

 private:
  const float *keys = nullptr, *values = nullptr;
  int64_t size, value_size, pitch = 0;
};

// A query sees the keys from `oldest` to `own`, which is also where its own position would lie.
struct Reader { int64_t token, oldest, own; };

template <class T, class Products>
class Panels {
 public:
  static constexpr int64_t kMostRows = kPanels * kPanel;

  explicit Panels(const Problem& problem)
      : p(problem), size(p.padded_size()), pitch(size + kChunk),
        queries(kPanels * size * kPanel), outs(kPanels * size * kPanel),
        keys(kKeys * pitch), values(kKeys * pitch), weights(kKeys * kPanel), spare(size), rows(W * size), products(p) {}

  // Rows [begin, end) of one KV head, at most kMostRows, over keys in `slots[:stop]`. Row r is head
  // r % group of `reader(r / group)`. `take` gets each row's token, head, maximum and sum, and its
  // weighted values, in the lanes' order.
  template <class ReaderOf, class Take>
  void run(int64_t kv_head, int64_t begin, int64_t end, const int64_t* slots, int64_t stop, ReaderOf reader,
           Take take) {
    [[maybe_unused]] typename Products::Unit unit;
    const int64_t count = round_up(end - begin, kPanel) / kPanel;
    int64_t first = stop, last = 0;
    for (int64_t i = 0; i < count; ++i) {
      start_panel(i, kv_head, begin + i * kPanel, end, reader);
      first = std::min(first, panels[i].first_oldest), last = std::max(last, panels[i].last_own);
    }
    stop = std::min(stop, last + 1);
    for (int64_t at = first; at < stop; at += kKeys) {
      const int64_t width = std::min<int64_t>(kKeys, stop - at), next = std::min<int64_t>(kKeys, stop - at - width);
      widen_tile(kv_head, slots + at, width);
      products.take(keys, values, pitch, width);
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t k = next * i / count; k < next * (i + 1) / count; ++k) request(kv_head, slots[at + width + k]);
        attend_tile(i, at, width);
      }
    }
    for (int64_t r = begin; r < end; ++r) {
      const int64_t i = (r - begin) / kPanel, lane = (r - begin) % kPanel;
      if (lane % W == 0)
        for (int64_t d = 0; d < p.padded_value_size(); d += W) copy_transposed(outs + (i * size + d) * kPanel + lane, kPanel, rows + d, size);
      take(reader(r / p.group()).token, kv_head * p.group() + r % p.group(), panels[i].row_max[lane],
           panels[i].row_sum[lane], rows + lane % W * size);
    }
  }

 private:
  static constexpr int kKeys = Products::kKeys;

  struct Panel {
    float row_max[kPanel], row_sum[kPanel], slope[kPanel];
    int32_t own[kPanel], oldest[kPanel];  // from first_oldest
    int64_t first_oldest, last_oldest, first_own, last_own;
  };

  template <class ReaderOf>
  void start_panel(int64_t i, int64_t kv_head, int64_t begin, int64_t end, ReaderOf reader_of) {
    Panel& panel = panels[i];
    Reader readers[kPanel];
    panel.first_oldest = panel.first_own = INT64_MAX, panel.last_oldest = panel.last_own = 0;
    for (int64_t lane = 0; lane < kPanel; ++lane) {
      // Spare lanes repeat the last row.
      const int64_t r = std::min(begin + lane, end - 1), head = kv_head * p.group() + r % p.group();
      const auto [token, oldest, own] = readers[lane] = reader_of(r / p.group());
      panel.first_oldest = std::min(panel.first_oldest, oldest), panel.last_oldest = std::max(panel.last_oldest, oldest);
      panel.first_own = std::min(panel.first_own, own), panel.last_own = std::max(panel.last_own, own);
      panel.row_max[lane] = kLowest, panel.row_sum[lane] = 0, panel.slope[lane] = p.slopes ? p.slopes[head] : 0;
      float* row = rows + lane % W * size;
      std::fill_n(row + size - kChunk, kChunk, 0.f);
      to_lanes<T>(p.query_row(token, head, spare), p.size, row);
      if (lane % W == W - 1)
        for (int64_t d = 0; d < size; d += W) copy_transposed(rows + d, size, queries + (i * size + d) * kPanel + lane / W * W, kPanel);
    }
    for (int64_t lane = 0; lane < kPanel; ++lane) {
      panel.own[lane] = readers[lane].own - panel.first_oldest;
      panel.oldest[lane] = readers[lane].oldest - panel.first_oldest;
    }
    products.prepare(queries + i * size * kPanel);
    std::fill_n(outs + i * size * kPanel, size * kPanel, 0.f);
  }

  // One head's keys lie far apart, so the next tile's are requested, a few before each panel.
  INLINE void request(int64_t kv_head, int64_t slot) const {
    for (int64_t d = 0; d < p.size; d += 64 / sizeof(T))
      for (const void* stored : {p.key, p.value}) __builtin_prefetch(static_cast<const T*>(stored) + slot * p.slot_size() + kv_head * p.size + d, 0, 2);
  }

  void widen_tile(int64_t kv_head, const int64_t* slots, int64_t count) {
    const T *key = static_cast<const T*>(p.key) + kv_head * p.size, *value = static_cast<const T*>(p.value) + kv_head * p.size;
    for (int64_t k = 0; k < count; ++k) {
      widen_row(key + slots[k] * p.slot_size(), p.size, keys + k * pitch);
      widen_row(value + slots[k] * p.slot_size(), p.value_size, values + k * pitch);
    }
  }

  INLINE void widen_row(const T* from, int64_t count, float* to) const {
    for (int64_t d = 0; d < count; d += kChunk) {
      const Chunk chunk = d + kChunk <= count ? widen(from + d) : widen(padded(from + d, count - d).elements);
      store(to + d, chunk.low), store(to + d + W, chunk.high);
    }
  }

  NOINLINE void attend_tile(int64_t i, int64_t at, int64_t width) {
    Panel& panel = panels[i];
    const int64_t count = std::min(width, panel.last_own + 1 - at);
    if (count <= 0 || at + count <= panel.first_oldest) return;
    products.score(queries + i * size * kPanel, count, weights);
    float kept[kPanel];
    const bool all_visible = at >= panel.last_oldest && at + count - 1 <= panel.first_own;
    if (all_visible && !p.slopes) update_softmax<false>(panel, at, count, kept);
    else update_softmax<true>(panel, at, count, kept);
    products.weigh(weights, count, kept, outs + i * size * kPanel);
  }

  template <bool ByPosition>
  NOINLINE void update_softmax(Panel& panel, int64_t at, int64_t count, float* kept) {
    const Problem p = this->p;
    for (int lane = 0; lane < kPanel; lane += W) {
      float* column = weights + lane;
      const Vec before = load(panel.row_max + lane), slope = load(panel.slope + lane);
      const Ints own = load<Ints>(panel.own + lane), oldest = load<Ints>(panel.oldest + lane);
      Ints position = Ints{} + int32_t(at - panel.first_oldest);
      Vec row_max = before, row_sum = {};
      for (int64_t k = 0; k < count; ++k, position += 1) {
        const Vec bias = ByPosition ? slope * __builtin_convertvector(position - own, Vec) : Vec{};
        Vec logit = p.logit(load(column + k * kPanel), bias);
        if (ByPosition) logit = (position >= oldest) & (position <= own) ? logit : splat(-INFINITY);
        store(column + k * kPanel, logit);
        row_max = larger(row_max, logit);
      }
      row_max = row_max > before + kSlack ? row_max : before;
      for (int64_t k = 0; k < count; ++k) {
        const Vec weight = exp(load(column + k * kPanel) - row_max);
        store(column + k * kPanel, weight);
        row_sum += weight;
      }
      const Vec share = exp(before - row_max);
      store(kept + lane, share), store(panel.row_max + lane, row_max);
      store(panel.row_sum + lane, load(panel.row_sum + lane) * share + row_sum);
    }
  }

  const Problem& p;
  const int64_t size, pitch;  // the pitch is no power of two, so that rows spread over cache sets
  Floats queries, outs, keys, values, weights, spare, rows;
  Products products;
  Panel panels[kPanels];
};

}  // namespace
