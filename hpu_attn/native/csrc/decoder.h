// One row's softmax over its tiles, on one thread. A row's further queries are so many more heads of
// each KV head. Memory sets the pace, so each tile is prefetched while the one before is computed.
#pragma once

#include "by_lane.h"
#include "problem.h"

namespace {

// Consecutive slots that a row sees, and how far the first of them lies behind its first query.
struct Tile { int64_t slot, count, distance; };

// A row's heads are in this order: by KV head, by query, and within the group.
struct Row {
  int64_t token, queries;  // its first token, and how many of its tokens are real
  // Less than so far behind the first query, any of its queries sees a key, and all of them do.
  int64_t reach = 0, common_reach = INT64_MAX;

  template <class Visit>
  void for_heads(const Problem& p, Visit visit) const {
    for (int64_t g = 0, i = 0; g < p.kv_heads; ++g)
      for (int64_t q = 0; q < queries; ++q)
        for (int64_t head = g * p.group(); head < (g + 1) * p.group(); ++head) visit(i++, q, head);
  }
};

template <class T, class Query>
class Decoder {
 public:
  Decoder(const Problem& problem, int64_t queries)
      : p(problem), size(p.padded_size()), stride(p.slot_size()), bundles(p.kv_heads * round_up(p.group() * queries, 4) / 4),
        query(p.heads * queries * size), spare(size), packed(size), weights(kMostHeads * kMostSlots),
        halves(kIsFp8 ? kMostSlots * size : 0) {}

  void run(const Row& row, const Tile* tile, const Tile* end, Partials& state) {
    state.clear(p.heads * row.queries);
    int64_t count = 0;
    for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head)
      for (int64_t first = 0; first < p.group() * row.queries; first += bundles[count++].heads)
        start(bundles[count], row, kv_head, first, state);
    const int64_t per_kv_head = count / p.kv_heads;
    const T *key = static_cast<const T*>(p.key), *value = static_cast<const T*>(p.value);
    ahead.to_value = intptr_t(value) - intptr_t(key), ahead.pace = round_up(64, per_kv_head) / per_kv_head;
    for (; tile != end; ++tile) {
      ahead.key = reinterpret_cast<const char*>(key + tile[tile + 1 != end].slot * stride);
      const bool all_visible = tile->distance + 1 >= tile->count && tile->distance < row.common_reach;
      Bundle* bundle = bundles.data();
      for (int64_t at = tile->slot * stride, stop = at + stride; at < stop; at += p.size) {
        const auto keys = readable<false>(key + at, tile->count), values = readable<true>(value + at, tile->count);
        for (const Bundle* last = bundle + per_kv_head; bundle != last; ++bundle)
          with_constant(bundle->heads, [&](auto heads) { attend<heads()>(*bundle, *tile, all_visible, keys, values); });
      }
    }
    for (int64_t i = 0, head = 0; i < count; ++i)
      with_constant(bundles[i].heads, [&](auto heads) {
        const Vec row_sum = across<kLanes<heads()>>(bundles[i].row_sum, std::plus<>{});
        for (int h = 0; h < heads(); ++h, ++head) state.row_max[head] = bundles[i].row_max[h], state.row_sum[head] = row_sum[h];
        if (heads() > 4) put_by_head(bundles[i]);
      });
  }

 private:
  static constexpr bool kIsFp8 = std::is_same_v<T, Fp8>;
  using Read = std::conditional_t<kIsFp8, F16, T>;

  // Up to four heads of one KV head, or kMostHeads. The vectors' lanes are those of the logits.
  struct Bundle {
    Vec row_max, row_sum, slope, window;
    Vec position;  // of the lane's slot within its vector, less that of its query within the row
    float *query, *values;
    int heads;
  };

  template <class Visit>
  static INLINE void with_constant(int heads, Visit visit) {
    switch (heads) {
      case 1: return visit(std::integral_constant<int, 1>{});
      case 2: return visit(std::integral_constant<int, 2>{});
      case 3: return visit(std::integral_constant<int, 3>{});
      case 4: return visit(std::integral_constant<int, 4>{});
      default: return visit(std::integral_constant<int, kMostHeads>{});
    }
  }

  template <bool IsValue>
  INLINE const Read* readable(const T* stored, size_t count) {
    if constexpr (kIsFp8)
      return as_halves<IsValue>({stored, count, stride, size_t(IsValue ? p.value_size : p.size)}, halves + IsValue * kMostSlots * size / 2, size);
    else return stored;
  }

  template <int Heads>
  NOINLINE void attend(Bundle& bundle, const Tile& tile, bool all_visible, const Read* keys, const Read* values) {
    const size_t count = tile.count, pitch = kIsFp8 ? size : stride;
    Prefetcher ahead = this->ahead;
    const Slots<Read> k{keys, count, pitch, size_t(p.size)}, v{values, count, pitch, size_t(p.value_size)};
    if constexpr (Heads > 4) score_by_lane<T, Query>(bundle.query, k, ahead, weights);
    else score<T, Query, Heads>(bundle.query, k, ahead, weights);
    update_softmax<Heads>(bundle, tile, all_visible);
    if constexpr (Heads > 4) weigh_by_lane<T>(weights, v, ahead, bundle.values);
    else weigh<T, Heads>(weights, v, ahead, bundle.values, size);
    this->ahead.key = ahead.key;
  }

  // `first` counts among the row's heads of this KV head.
  void start(Bundle& bundle, const Row& row, int64_t kv_head, int64_t first, Partials& state) {
    const int64_t group = p.group(), at = (kv_head * group * row.queries + first) * size;
    const int left = group * row.queries - first, heads = left >= kMostHeads ? kMostHeads : std::min(left, 4);
    const int lanes = heads == 3 ? kLanes<3> : heads;
    bundle = {splat(kLowest), Vec{}, Vec{}, Vec{}, Vec{}, query + at, state.values + at, heads};
    for (int h = 0; h < heads; ++h) {
      const int64_t q = (first + h) / group, head = kv_head * group + (first + h) % group;
      Query::pack(p.query_row(row.token + q, head, spare), p.size, packed);
      const size_t vectors = size / kChunk * Query::kVectors;
      if (heads > 4) for (size_t i = 0; i < vectors * W; ++i) bundle.query[i * heads + h] = packed[i];
      else for (size_t v = 0; v < vectors; ++v) store(bundle.query + (v * heads + h) * W, load(packed + v * W));
      for (int i = h, slot = 0; i < W; i += lanes, ++slot) {
        bundle.slope[i] = p.slopes ? p.slopes[head] : 0;
        bundle.window[i] = p.window_of(row.token + q), bundle.position[i] = slot - q;
      }
    }
  }

  // The bundle's query has served, so its room is free.
  void put_by_head(Bundle& bundle) const {
    std::copy_n(bundle.values, W * size, bundle.query);
    for (int h = 0; h < W; ++h)
      for (size_t d = 0; d < size; ++d) bundle.values[h * size + d] = bundle.query[d * W + h];
  }

  // Turns the products into logits, and returns each lane's largest.
  template <int Heads>
  INLINE Vec to_logits(const Bundle& bundle, const Tile& tile, bool all_visible, float* begin, float* end) const {
    constexpr int AtOnce = W / kLanes<Heads>;
    Vec top = splat(kLowest);
    auto keep = [&](float* x, Vec logit) { store(x, logit), top = larger(top, logit); };
    if (all_visible && !p.slopes && !p.softcap && tile.count % AtOnce == 0) {
      const float scale = p.scale;
      for (float* x = begin; x < end; x += W) keep(x, load(x) * scale);
      return top;
    }
    const Problem p = this->p;
    Vec back = bundle.position - float(tile.distance), slot;
    UNROLL for (int i = 0; i < W; ++i) slot[i] = i / kLanes<Heads>;
    for (float* x = begin; x < end; x += W, back += float(AtOnce), slot += float(AtOnce)) {
      const Ints visible = (slot < float(tile.count)) & (back <= 0.f) & (back > -bundle.window);
      keep(x, visible ? p.logit(load(x), bundle.slope * back) : splat(-INFINITY));
    }
    return top;
  }

  // Turns the products into weights.
  template <int Heads>
  NOINLINE void update_softmax(Bundle& bundle, const Tile& tile, bool all_visible) {
    float *const begin = weights, *const end = begin + tile.count * kLanes<Heads>;
    const Vec top = to_logits<Heads>(bundle, tile, all_visible, begin, end);
    if (any(top > bundle.row_max + kSlack)) {
      const Vec row_max = larger(bundle.row_max, across<kLanes<Heads>>(top, larger)), kept = exp(bundle.row_max - row_max);
      bundle.row_max = row_max, bundle.row_sum *= kept;
      for (int h = 0; h < Heads; ++h)
        for (float *v = bundle.values + h * size, *stop = v + size; v < stop; v += W) store(v, load(v) * (Heads > 4 ? kept : splat(kept[h])));
    }
    const Vec row_max = bundle.row_max;
    Vec row_sum = {};
    for (float* x = begin; x < end; x += W) {
      const Vec weight = exp(load(x) - row_max);
      store(x, weight), row_sum += weight;
    }
    bundle.row_sum += row_sum;
  }

  const Problem& p;
  const size_t size, stride;
  std::vector<Bundle> bundles;
  Floats query, spare, packed, weights, halves;
  Prefetcher ahead{};
};

}  // namespace
