// Prefill: flash attention over paged context. A row is one head of one query, and rows lie along
// the vector lanes. So the softmax needs no reduction across lanes, and Q.K and P.V are one loop.
#pragma once

#include "problem.h"

namespace {

constexpr int kVectors = 3, kPanel = kVectors * W;  // rows computed together
constexpr int kPanels = 12;                         // panels that share each widened tile of K and V
constexpr int kKeys = 64;                           // keys in a tile

// c[j] = c[j] * kept + sum over i of a[i * along + j * across] * b[i], for four j. The rows of b and
// c are panels. Twelve sums, three rows of b and one broadcast fill AVX2's sixteen registers.
template <bool Accumulate>
INLINE void multiply(const float* a, int64_t along, int64_t across, const float* b, int64_t count,
                     float* c, const float* kept) {
  Vec sums[4][kVectors] = {};
  _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; ++i, a += along, b += kPanel) {
    Vec row[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) row[v] = load(b + v * W);
    UNROLL for (int j = 0; j < 4; ++j)
      UNROLL for (int v = 0; v < kVectors; ++v) sums[j][v] += row[v] * a[j * across];
  }
  UNROLL for (int j = 0; j < 4; ++j)
    UNROLL for (int v = 0; v < kVectors; ++v) {
      float* to = c + j * kPanel + v * W;
      store(to, Accumulate ? load(to) * load(kept + v * W) + sums[j][v] : sums[j][v]);
    }
}

// See PrefillIndex in planning/prefill.py. Keys are numbered as `slots` lists them.
struct PrefillIndex {
  const int64_t *slots, *first_keys, *query_lens;
  int64_t queries, context;

  int64_t first_key(int64_t token) const { return token / queries * (context + queries) + first_keys[token / queries]; }
  int64_t own_key(int64_t token) const { return (token / queries + 1) * context + token; }
};

// Rows [begin, end) of one KV head, all of one sequence. Row r is head r % group of query r / group.
struct Rows { int64_t kv_head, begin, end; };

template <class T>
class Prefiller {
 public:
  explicit Prefiller(const Problem& problem)
      : p(problem), size(p.padded_size()), pitch(size + kChunk),
        queries(kPanels * size * kPanel), outs(kPanels * size * kPanel),
        keys(kKeys * pitch), values(kKeys * pitch), weights(kKeys * kPanel), spare(size) {}

  void run(const PrefillIndex& index, const Rows& rows) {
    this->index = index;
    const int64_t count = round_up(rows.end - rows.begin, kPanel) / kPanel;
    for (int64_t i = 0; i < count; ++i) start_panel(rows, i);
    const int64_t stop = panels[count - 1].last_own + 1;
    for (int64_t at = panels[0].first_oldest; at < stop; at += kKeys) {
      widen_tile(rows.kv_head, at, std::min<int64_t>(kKeys, stop - at));
      for (int64_t i = 0; i < count; ++i) attend_tile(i, at);
    }
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const int64_t i = (r - rows.begin) / kPanel, lane = (r - rows.begin) % kPanel;
      const int64_t head = head_of(rows, r);
      const float factor = p.normaliser(head, panels[i].row_max[lane], panels[i].row_sum[lane]);
      const float* from = outs + i * size * kPanel + lane;
      for (int64_t d = 0; d < p.size; ++d) spare[d] = from[lane_of<T>(d) * kPanel] * factor;
      p.write_row(r / p.group(), head, spare);
    }
  }

 private:
  struct Panel {
    float row_max[kPanel], row_sum[kPanel], slope[kPanel];
    int32_t own[kPanel], oldest[kPanel];  // from first_oldest
    int64_t first_oldest, last_oldest, first_own, last_own;
  };

  int64_t head_of(const Rows& rows, int64_t r) const { return rows.kv_head * p.group() + r % p.group(); }
  int64_t oldest(int64_t token) const { return std::max(index.first_key(token), index.own_key(token) - p.window + 1); }

  void start_panel(const Rows& rows, int64_t i) {
    Panel& panel = panels[i];
    const int64_t begin = rows.begin + i * kPanel, last = std::min(begin + kPanel, rows.end) - 1;
    panel.first_oldest = oldest(begin / p.group()), panel.last_oldest = oldest(last / p.group());
    panel.first_own = index.own_key(begin / p.group()), panel.last_own = index.own_key(last / p.group());
    for (int64_t lane = 0; lane < kPanel; ++lane) {
      // Spare lanes repeat the last row.
      const int64_t r = std::min(begin + lane, last), token = r / p.group(), head = head_of(rows, r);
      panel.row_max[lane] = kLowest, panel.row_sum[lane] = 0, panel.slope[lane] = p.slopes ? p.slopes[head] : 0;
      panel.own[lane] = index.own_key(token) - panel.first_oldest;
      panel.oldest[lane] = oldest(token) - panel.first_oldest;
      const float* query = p.query_row(token, head, spare);
      float* to = queries + i * size * kPanel + lane;
      for (int64_t d = 0; d < p.size; ++d) to[lane_of<T>(d) * kPanel] = query[d];
    }
    std::fill_n(outs + i * size * kPanel, size * kPanel, 0.f);
  }

  void widen_tile(int64_t kv_head, int64_t at, int64_t count) {
    for (int64_t k = 0; k < count; ++k) {
      const int64_t offset = index.slots[at + k] * p.slot_size() + kv_head * p.size;
      widen_row(static_cast<const T*>(p.key) + offset, keys + k * pitch);
      widen_row(static_cast<const T*>(p.value) + offset, values + k * pitch);
    }
  }

  INLINE void widen_row(const T* from, float* to) const {
    for (int64_t d = 0; d < p.size; d += kChunk) {
      const Chunk chunk = d + kChunk <= p.size ? widen(from + d) : widen_tail(from + d, p.size - d);
      store(to + d, chunk.low), store(to + d + W, chunk.high);
    }
  }

  void attend_tile(int64_t i, int64_t at) {
    Panel& panel = panels[i];
    const int64_t count = std::min<int64_t>(kKeys, panel.last_own + 1 - at);
    if (count <= 0 || at + count <= panel.first_oldest) return;
    for (int64_t k = 0; k < count; k += 4)
      multiply<false>(keys + k * pitch, 1, pitch, queries + i * size * kPanel, size, weights + k * kPanel, nullptr);
    float kept[kPanel];
    const bool all_visible = at >= panel.last_oldest && at + count - 1 <= panel.first_own;
    if (all_visible && !p.slopes) update_softmax<false>(panel, at, count, kept);
    else update_softmax<true>(panel, at, count, kept);
    for (int64_t d = 0; d < size; d += 4)
      multiply<true>(values + d, pitch, 1, weights, count, outs + (i * size + d) * kPanel, kept);
  }

  template <bool ByPosition>
  void update_softmax(Panel& panel, int64_t at, int64_t count, float* kept) {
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
      for (int64_t k = 0; k < count; ++k) {
        const Vec weight = exp_negative(load(column + k * kPanel) - row_max);
        store(column + k * kPanel, weight);
        row_sum += weight;
      }
      const Vec share = exp_negative(before - row_max);
      store(kept + lane, share), store(panel.row_max + lane, row_max);
      store(panel.row_sum + lane, load(panel.row_sum + lane) * share + row_sum);
    }
  }

  const Problem& p;
  const int64_t size, pitch;  // the pitch is no power of two, so that rows spread over cache sets
  PrefillIndex index{};
  Floats queries, outs, keys, values, weights, spare;
  Panel panels[kPanels];
};

template <class T>
void run_prefill(const Problem& p, const PrefillIndex& index) {
  const int64_t per_thread = round_up(p.tokens * p.heads / (2 * p.threads) + 1, kPanel);
  const int64_t most = std::min<int64_t>(kPanels * kPanel, per_thread);
  std::vector<Rows> tasks;
  for (int64_t begin = 0; begin < p.tokens; begin += index.queries) {
    const int64_t end = begin + index.query_lens[begin / index.queries];
    for (int64_t token = end; token < begin + index.queries; ++token) p.write_zeros(token);
    for (int64_t g = 0; g < p.kv_heads; ++g)
      for (int64_t r = begin * p.group(); r < end * p.group(); r += most)
        tasks.push_back({g, r, std::min(r + most, end * p.group())});
  }
  // Backwards: later rows see more keys, and the threads should finish on short tasks.
  run_tasks<Prefiller<T>>(p, tasks.size(), [&](Prefiller<T>& worker, int64_t i) {
    worker.run(index, tasks[tasks.size() - 1 - i]);
  });
}

}  // namespace
