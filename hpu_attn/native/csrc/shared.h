// A decode's shared blocks: each is read once for all its readers, as a prefill reads its context.
#pragma once

#include "panels.h"

namespace {

// See SharedIndex in planning/decode.py.
struct SharedIndex {
  const int64_t *blocks, *query_offsets;
  int64_t count, block_size;

  int64_t offset(int64_t token, int64_t block) const { return query_offsets[token * count + block]; }
};

// Blocks that follow one another in all their readers' sequences.
struct Prefix {
  std::vector<int64_t> slots;
  std::vector<Reader> readers;  // in the order of their tokens
};

std::vector<Prefix> list_prefixes(const Problem& p, const SharedIndex& index) {
  std::vector<Prefix> prefixes;
  for (int64_t block = 0; block < index.count; ++block) {
    bool follows = block > 0;
    for (int64_t token = 0; follows && token < p.tokens; ++token) {
      const int64_t before = index.offset(token, block - 1), offset = index.offset(token, block);
      follows = std::max<int64_t>(before - index.block_size, -1) == std::max<int64_t>(offset, -1);
    }
    if (!follows) {
      prefixes.emplace_back();
      for (int64_t token = 0; token < p.tokens; ++token)
        if (const int64_t own = index.offset(token, block); own >= 0)
          prefixes.back().readers.push_back({token, std::max<int64_t>(0, own - p.window_of(token) + 1), own});
    }
    for (int64_t s = 0; s < index.block_size; ++s)
      prefixes.back().slots.push_back(index.blocks[block] * index.block_size + s);
  }
  return prefixes;
}

// Adds to `partials`, which has each head of each token. A task owns its heads of its tokens.
template <class T, class Panel>
void read_shared(const Problem& p, const SharedIndex& index, Partials& partials) {
  const std::vector<Prefix> prefixes = list_prefixes(p, index);
  const int64_t shares = p.kv_heads % p.threads ? p.threads : 1, group = p.group();
  auto run = [&](Panels<T, Panel>& panels, int64_t task) {
    auto add = [&](int64_t token, int64_t head, float row_max, float row_sum, const float* values) {
      partials.at(token * p.heads + head).add(row_max, row_sum, values, p.padded_value_size());
    };
    for (const Prefix& prefix : prefixes) {
      auto first_row = [&](int64_t share) {
        auto before = [&](const Reader& reader) { return reader.token < p.tokens * share / shares; };
        return group * (std::partition_point(prefix.readers.begin(), prefix.readers.end(), before) - prefix.readers.begin());
      };
      const int64_t end = first_row(task % shares + 1);
      for (int64_t r = first_row(task % shares); r < end; r += Panels<T, Panel>::kMostRows)
        panels.run(task / shares, r, std::min(r + Panels<T, Panel>::kMostRows, end), prefix.slots.data(),
                   prefix.slots.size(), [&](int64_t i) { return prefix.readers[i]; }, add);
    }
  };
  run_tasks<Panels<T, Panel>>(p.threads, p.kv_heads * shares, run, p);
}

}  // namespace
