// Decode: one pass over K and V, cut into tiles of consecutive slots and shared out among threads.
#pragma once

#include <optional>

#include "decoder.h"
#include "shared.h"

namespace {

// See DecodeIndex in planning/decode.py.
struct DecodeIndex {
  const int64_t *gathered_blocks, *rows, *query_offsets;
  const int64_t *shared_blocks, *shared_offsets;
  int64_t sliced, entries, queries, shared_count, block_size;

  SharedIndex shared() const { return {shared_blocks, shared_offsets, shared_count, block_size}; }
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
    for (int64_t block = 0; block < index.shared_count; ++block)
      if (index.shared().offset(token, block) >= 0) {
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
    auto add = [&](Partial x) { total.add(*x.row_max, *x.row_sum, x.values, p.padded_value_size()); };
    for (int64_t other = 1; other < count; ++other) add(states[other].at(i));
    if (shared) add(shared->at((row.token + q) * p.heads + head));
    from_lanes<T>(total.values, p.value_size, p.finish(row.token + q, head, *total.row_max, *total.row_sum), spare);
    p.write_row(row.token + q, head, spare);
  });
}

// The next tile should fit the L1 cache. But with one head to a KV head, or with many, the products need 16 slots.
int64_t slots_of_tile(int64_t slot_bytes, int64_t heads_of_kv_head) {
  constexpr int64_t kTileBytes = 16384;
  const int64_t step = kRequestsToL1 && heads_of_kv_head > 1 && heads_of_kv_head <= 4 ? 8 : 16;
  return std::clamp<int64_t>(kTileBytes / slot_bytes / step * step, step, kMostSlots);
}

// A row with more tiles is cut up, so that all threads help. Each piece takes a few microseconds to start
// and to merge. So a small step has one piece for each thread, and a tiny one is not cut.
int64_t tiles_of_task(int64_t tiles, int64_t tile_work, int64_t threads) {
  constexpr int64_t kTinyWork = 1 << 19, kSmallWork = 1 << 22;  // in multiply-adds
  if (threads == 1) return tiles + 1;
  const int64_t even = round_up(tiles, threads) / threads;
  return std::max({kTinyWork / tile_work + 1, std::min(even, kSmallWork / tile_work), even / 4});
}

template <class T, class Query = FloatQuery<T>, class Panel = VectorPanel>
void run_decode(const Problem& p, const DecodeIndex& index) {
  const int64_t size = p.padded_size(), tile_slots = slots_of_tile(p.slot_size() * sizeof(T), p.group() * index.queries);
  std::vector<Row> rows;
  std::vector<Tile> tiles;
  std::vector<int64_t> starts;
  list_tiles(p, index, tile_slots, rows, tiles, starts);
  std::optional<Partials> of_shared;
  if (index.shared_count) read_shared<T, Panel>(p, index.shared(), of_shared.emplace(p.tokens * p.heads, size));
  Partials* shared = of_shared ? &*of_shared : nullptr;

  const int64_t tile_work = std::min(tile_slots, index.block_size) * p.heads * index.queries * (p.size + p.value_size);
  const int64_t share = tiles_of_task(tiles.size(), tile_work, p.threads);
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
    Decoder<T, Query> decoder;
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
  run_tasks<Worker>(p.threads, tasks.size(), run, p, index.queries);
  for (const Cut& cut : cuts) finish_row<T>(p, rows[cut.row], &states[cut.state], cut.count, shared, spare);
}

}  // namespace
