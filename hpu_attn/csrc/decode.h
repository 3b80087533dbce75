// Decode: one pass over K and V in the order that they lie in memory, all heads of a slot at once.
// Memory sets the pace, so each tile of slots is prefetched while the one before is computed.
// A row's further queries are so many more heads of each KV head.
#pragma once

#include <optional>

#include "shared.h"

namespace {

// See DecodeIndex in planning/decode.py.
struct DecodeIndex {
  const int64_t *gathered_blocks, *rows, *query_offsets;
  int64_t sliced, entries, queries, block_size;
  SharedIndex shared;
};

// Consecutive slots that a row sees, and how far the first of them lies behind its first query.
struct Tile { int64_t slot, count, distance; };

// Requests the next tile's cache lines a few at a time, between the sums.
struct Prefetcher {
  const char *next, *end;
  int slowdown;  // log2 of how often a tile is gone through, over which the requests are spread
  template <int Bytes>
  INLINE void advance() {
    UNROLL for (int i = 0; i < Bytes; i += 64) __builtin_prefetch(next + i);
    next = std::min(next + (Bytes >> slowdown), end);
  }
};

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

template <class T>
class Decoder {
 public:
  static constexpr int kMostSlots = 64;

  Decoder(const Problem& problem, int64_t queries)
      : p(problem), size(p.padded_size()), stride(p.slot_size()), width(round_up(p.heads * queries, W)),
        query(width * size), spare(size), slopes(width), later(width), windows(width), weights((kMostSlots + 8) * width) {}

  void run(const Row& row, const Tile* tile, const Tile* end, Partials& state) {
    queries = row.queries, width = round_up(p.heads * queries, W);
    for (slowdown = 0; (2 << slowdown) <= (p.group() * queries + 3) / 4 && slowdown < 3;) ++slowdown;
    row.for_heads(p, [&](int64_t i, int64_t q, int64_t head) {
      to_lanes<T>(p.query_row(row.token + q, head, spare), p.size, query + i * size);
      slopes[i] = p.slopes ? p.slopes[head] : 0, later[i] = q, windows[i] = p.window_of(row.token + q);
    });
    state.clear(p.heads * queries);
    const T *key = static_cast<const T*>(p.key), *value = static_cast<const T*>(p.value);
    for (; tile != end; ++tile) {
      const Tile& next = tile + 1 != end ? tile[1] : *tile;
      const T *keys = key + tile->slot * stride, *values = value + tile->slot * stride;
      ahead = lines_of(value, *tile);
      for_head_groups([&](auto heads, int64_t head, int64_t offset) {
        score<heads()>(keys + offset, tile->count, head);
      });
      const bool all_visible = tile->distance + 1 >= tile->count && tile->distance < row.common_reach;
      if (all_visible) update_softmax<false>(*tile, state);
      else update_softmax<true>(*tile, state);
      ahead = lines_of(key, next);
      for_head_groups([&](auto heads, int64_t head, int64_t offset) {
        weigh<heads()>(values + offset, tile->count, head, state.values + head * size);
      });
    }
  }

 private:
  Prefetcher lines_of(const T* base, const Tile& tile) const {
    const T* first = base + tile.slot * stride;
    return {(const char*)first, (const char*)(first + tile.count * stride), slowdown};
  }

  // Up to four query heads share each load of their KV head.
  template <class Visit>
  INLINE void for_head_groups(Visit visit) {
    const int64_t group = p.group() * queries;
    for (int64_t g = 0; g < p.kv_heads; ++g)
      for (int64_t r = 0; r < group; r += 4) {
        const int64_t head = g * group + r, offset = g * p.size;
        switch (group - r) {
          case 1: visit(std::integral_constant<int, 1>{}, head, offset); break;
          case 2: visit(std::integral_constant<int, 2>{}, head, offset); break;
          case 3: visit(std::integral_constant<int, 3>{}, head, offset); break;
          default: visit(std::integral_constant<int, 4>{}, head, offset);
        }
      }
  }

  // weights[slot][head] = q . k, for `Heads` heads and as many slots at once as make eight sums.
  template <int Heads>
  void score(const T* keys, int64_t count, int64_t head) {
    constexpr int Slots = 8 / Heads;
    const int64_t size = this->size, whole = p.size / kChunk * kChunk;
    const int64_t width = this->width, stride = this->stride;
    const float* q = query + head * size;
    float* out = weights + head;
    Prefetcher ahead = this->ahead;
    for (int64_t s = 0; s < count; s += Slots) {
      const T* rows[Slots];
      UNROLL for (int i = 0; i < Slots; ++i) rows[i] = keys + std::min(s + i, count - 1) * stride;
      Vec sums[8] = {};
      auto add = [&](int64_t d, auto read) __attribute__((always_inline)) {
        // Two slots at a time, low halves first: no sum waits for itself, and q is loaded once.
        UNROLL for (int i = 0; i < Slots; i += 2) {
          const Chunk a = read(rows[i] + d), b = read(rows[i + 1] + d);
          UNROLL for (int half = 0; half < 2; ++half)
            UNROLL for (int h = 0; h < Heads; ++h) {
              const Vec part = in_register(load(q + h * size + d + half * W));
              sums[i * Heads + h] += part * (half ? a.high : a.low);
              sums[(i + 1) * Heads + h] += part * (half ? b.high : b.low);
            }
        }
      };
      for (int64_t d = 0; d < whole; d += kChunk) {
        ahead.advance<Slots * kChunk * sizeof(T)>();
        add(d, [](const T* from) { return widen(from); });
      }
      if (whole < size) add(whole, [&](const T* from) { return widen_tail(from, p.size - whole); });
      float products[8];
      sum_lanes(sums, products);
      UNROLL for (int i = 0; i < Slots; ++i)
        std::memcpy(out + (s + i) * width, products + i * Heads, Heads * sizeof(float));
    }
    this->ahead = ahead;
  }

  // Turns the products into weights. The lanes are heads, so nothing is reduced across a vector.
  template <bool Masked>
  void update_softmax(const Tile& tile, Partials& state) {
    const Problem p = this->p;
    const int64_t width = this->width, count = tile.count;
    for (int64_t h = 0; h < width; h += W) {
      float* column = weights + h;
      const Vec before = load(state.row_max + h), slope = load(slopes + h);
      Vec row_max = before, row_sum = {}, back = splat(-tile.distance) - load(later + h);
      for (int64_t s = 0; s < count; ++s, back += 1.f) {
        Vec logit = p.logit(load(column + s * width), slope * back);
        if (Masked) logit = (back <= 0.f) & (back > -load(windows + h)) ? logit : splat(-INFINITY);
        store(column + s * width, logit);
        row_max = larger(row_max, logit);
      }
      for (int64_t s = 0; s < count; ++s) {
        const Vec weight = exp_negative(load(column + s * width) - row_max);
        store(column + s * width, weight);
        row_sum += weight;
      }
      const Vec kept = exp_negative(before - row_max);
      store(state.row_max + h, row_max);
      store(state.row_sum + h, load(state.row_sum + h) * kept + row_sum);
      for (int64_t i = 0; i < std::min<int64_t>(W, p.heads * queries - h); ++i)
        if (kept[i] != 1.f)
          for (float *v = state.values + (h + i) * size, *end = v + size; v < end; v += W)
            store(v, load(v) * kept[i]);
    }
  }

  // out[head] += weights[:, head] . values, as many chunks at once as make about eight sums.
  template <int Heads>
  void weigh(const T* values, int64_t count, int64_t head, float* out) {
    constexpr int Chunks = Heads == 3 ? 1 : 4 / Heads;
    auto whole = [](const T* from) { return widen(from); };
    int64_t d = 0;
    for (; d + Chunks * kChunk <= p.value_size; d += Chunks * kChunk)
      weigh_chunks<Heads, Chunks>(values + d, count, head, out + d, whole);
    for (; d + kChunk <= p.value_size; d += kChunk)
      weigh_chunks<Heads, 1>(values + d, count, head, out + d, whole);
    if (d < p.value_size)
      weigh_chunks<Heads, 1>(values + d, count, head, out + d,
                             [&](const T* from) { return widen_tail(from, p.value_size - d); });
  }

  template <int Heads, int Chunks, class Read>
  INLINE void weigh_chunks(const T* values, int64_t count, int64_t head, float* out, Read read) {
    Chunk sums[Heads][Chunks] = {};
    const float* weight = weights + head;
    Prefetcher ahead = this->ahead;
    auto add = [&]() __attribute__((always_inline)) {
      UNROLL for (int c = 0; c < Chunks; ++c) {
        const Chunk v = read(values + c * kChunk);
        UNROLL for (int h = 0; h < Heads; ++h) {
          sums[h][c].low += v.low * weight[h];
          sums[h][c].high += v.high * weight[h];
        }
      }
      values += stride, weight += width;
    };
    for (int64_t s = 1; s < count; s += 2) {
      ahead.advance<2 * Chunks * kChunk * sizeof(T)>();
      add(), add();
    }
    if (count % 2) add();
    this->ahead = ahead;
    UNROLL for (int h = 0; h < Heads; ++h)
      UNROLL for (int c = 0; c < Chunks; ++c) {
        float* to = out + h * size + c * kChunk;
        store(to, load(to) + sums[h][c].low);
        store(to + W, load(to + W) + sums[h][c].high);
      }
  }

  const Problem& p;
  const int64_t size, stride;
  int64_t width, queries = 1;
  Floats query, spare, slopes, later, windows, weights;  // `later`: by how much a head's query follows the first
  Prefetcher ahead{};
  int slowdown = 0;
};

// Each row's tiles, oldest first, so that a result does not depend on the path or on where the
// blocks lie. Row i has tiles [starts[i], starts[i + 1]).
void list_tiles(const Problem& p, const DecodeIndex& index, int64_t most, std::vector<Row>& rows,
                std::vector<Tile>& tiles, std::vector<int64_t>& starts) {
  for (int64_t token = 0; token < p.tokens; token += index.queries) rows.push_back({token, 0});
  struct Read { int64_t row, offset, block; };
  std::vector<Read> reads;
  for (int64_t e = 0; e < index.entries; ++e) {
    const int64_t* offsets = index.query_offsets + e * index.queries;
    int64_t last = index.queries - 1;  // A row's last real query sees each of its blocks.
    while (last >= 0 && offsets[last] < 0) --last;
    if (last < 0) continue;
    rows[index.rows[e]].queries = last + 1;
    reads.push_back({index.rows[e], offsets[last] - last, e < index.sliced ? e : index.gathered_blocks[e - index.sliced]});
  }
  for (int64_t token = 0; token < p.tokens; ++token)
    for (int64_t block = 0; block < index.shared.count; ++block)
      if (index.shared.offset(token, block) >= 0) {
        Row& row = rows[token / index.queries];
        row.queries = std::max(row.queries, token - row.token + 1);
        break;
      }
  for (Row& row : rows)
    for (int64_t q = 0; q < row.queries; ++q) {
      row.reach = std::max(row.reach, p.window_of(row.token + q) - q);
      row.common_reach = std::min(row.common_reach, p.window_of(row.token + q) - q);
    }
  auto earlier = [](const Read& a, const Read& b) { return a.row != b.row ? a.row < b.row : a.offset > b.offset; };
  if (!std::is_sorted(reads.begin(), reads.end(), earlier)) std::sort(reads.begin(), reads.end(), earlier);
  starts.assign(rows.size() + 1, 0);
  for (const auto& [row, offset, block] : reads) {
    const int64_t stop = std::min(index.block_size, offset + rows[row].queries);
    for (int64_t s = std::max<int64_t>(0, offset + 1 - rows[row].reach); s < stop; s += most) {
      tiles.push_back({block * index.block_size + s, std::min(most, stop - s), offset - s});
      ++starts[row + 1];
    }
  }
  for (size_t i = 0; i < rows.size(); ++i) starts[i + 1] += starts[i];
}

// Merges a row's `count` states, and what its tokens have of the shared blocks, into its output.
template <class T>
void finish_row(const Problem& p, const Row& row, Partials* states, int64_t count, Partials* shared, float* spare) {
  row.for_heads(p, [&](int64_t i, int64_t q, int64_t head) {
    const Partial total = states->at(i);
    auto add = [&](Partial x) { total.add(*x.row_max, *x.row_sum, x.values, 1, p.padded_value_size()); };
    for (int64_t other = 1; other < count; ++other) add(states[other].at(i));
    if (shared) add(shared->at((row.token + q) * p.heads + head));
    from_lanes<T>(total.values, p.value_size, p.finish(row.token + q, head, *total.row_max, *total.row_sum), spare);
    p.write_row(row.token + q, head, spare);
  });
}

template <class T>
void run_decode(const Problem& p, const DecodeIndex& index) {
  constexpr int64_t kTileBytes = 16384, kLeastTaskBytes = 262144;
  const int64_t slot_bytes = p.slot_size() * sizeof(T), size = p.padded_size();
  const int64_t tile_slots = std::clamp<int64_t>(kTileBytes / slot_bytes / 8 * 8, 16, Decoder<T>::kMostSlots);
  std::vector<Row> rows;
  std::vector<Tile> tiles;
  std::vector<int64_t> starts;
  list_tiles(p, index, tile_slots, rows, tiles, starts);
  std::optional<Partials> of_shared;
  if (index.shared.count) read_shared<T>(p, index.shared, of_shared.emplace(p.tokens * p.heads, size));
  Partials* shared = of_shared ? &*of_shared : nullptr;

  // A row that is more than a small share of the work is cut up, so that all threads help.
  const int64_t least = kLeastTaskBytes / (std::min(tile_slots, index.block_size) * slot_bytes) + 1;
  const int64_t share = std::max<int64_t>(least, tiles.size() / (p.threads > 1 ? 4 * p.threads : 1));
  struct Task { int64_t row, begin, end, state; };  // state -1: the task is the whole row
  struct Cut { int64_t row, state, count; };
  std::vector<Task> tasks;
  std::vector<Cut> cuts;
  std::vector<Partials> states;
  for (int64_t row = 0; row < int64_t(rows.size()); ++row) {
    for (int64_t q = rows[row].queries; q < index.queries; ++q) p.write_zeros(rows[row].token + q);
    const int64_t begin = starts[row], count = starts[row + 1] - begin;
    const int64_t pieces = std::max<int64_t>(rows[row].queries > 0, round_up(count, share) / share);
    if (pieces > 1) cuts.push_back({row, int64_t(states.size()), pieces});
    for (int64_t i = 0; i < pieces; ++i) {
      tasks.push_back({row, begin + count * i / pieces, begin + count * (i + 1) / pieces, pieces > 1 ? int64_t(states.size()) : -1});
      if (pieces > 1) states.emplace_back(p.heads * rows[row].queries, size);
    }
  }

  struct Worker {
    Decoder<T> decoder;
    Partials state;
    Floats spare;
    Worker(const Problem& p, int64_t queries)
        : decoder(p, queries), state(p.heads * queries, p.padded_size()), spare(p.size) {}
  };
  Floats spare(p.size);
  auto run = [&](Worker& worker, int64_t i) {
    const Task& task = tasks[i];
    Partials& state = task.state < 0 ? worker.state : states[task.state];
    worker.decoder.run(rows[task.row], tiles.data() + task.begin, tiles.data() + task.end, state);
    if (task.state < 0) finish_row<T>(p, rows[task.row], &state, 1, shared, worker.spare);
  };
  run_tasks<Worker>(p, tasks.size(), run, index.queries);
  for (const Cut& cut : cuts) finish_row<T>(p, rows[cut.row], &states[cut.state], cut.count, shared, spare);
}

}  // namespace
