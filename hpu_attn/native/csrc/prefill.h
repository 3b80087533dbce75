// Prefill: flash attention over paged context.
#pragma once

#include "panels.h"

namespace {

// See PrefillIndex in planning/prefill.py. Keys are numbered as `slots` lists them.
struct PrefillIndex {
  const int64_t *slots, *first_keys, *query_lens;
  int64_t queries, context;

  int64_t first_key(int64_t token) const { return token / queries * (context + queries) + first_keys[token / queries]; }
  int64_t own_key(int64_t token) const { return (token / queries + 1) * context + token; }
};

template <class T, class Panel = VectorPanel>
void run_prefill(const Problem& p, const PrefillIndex& index) {
  const int64_t per_thread = round_up(p.tokens * p.heads / (2 * p.threads) + 1, kPanel);
  const int64_t most = std::min(Panels<T, Panel>::kMostRows, per_thread);
  struct Rows { int64_t kv_head, begin, end; };  // all of one sequence
  std::vector<Rows> tasks;
  for (int64_t begin = 0; begin < p.tokens; begin += index.queries) {
    const int64_t end = begin + index.query_lens[begin / index.queries];
    for (int64_t token = end; token < begin + index.queries; ++token) p.write_zeros(token);
    for (int64_t g = 0; g < p.kv_heads; ++g)
      for (int64_t r = begin * p.group(); r < end * p.group(); r += most)
        tasks.push_back({g, r, std::min(r + most, end * p.group())});
  }
  struct Worker {
    Panels<T, Panel> panels;
    Floats row;
    explicit Worker(const Problem& p) : panels(p), row(p.size) {}
  };
  auto reader = [&](int64_t token) {
    const int64_t own = index.own_key(token);
    return Reader{token, std::max(index.first_key(token), own - p.window_of(token) + 1), own};
  };
  auto run = [&](Worker& worker, int64_t i) {
    auto write = [&](int64_t token, int64_t head, float row_max, float row_sum, const float* values) {
      from_lanes<T>(values, p.value_size, p.finish(token, head, row_max, row_sum), worker.row);
      p.write_row(token, head, worker.row);
    };
    // Backwards: later rows see more keys, and the threads should finish on short tasks.
    const Rows& rows = tasks[tasks.size() - 1 - i];
    worker.panels.run(rows.kv_head, rows.begin, rows.end, index.slots, INT64_MAX, reader, write);
  };
  run_tasks<Worker>(p.threads, tasks.size(), run, p);
}

}  // namespace
