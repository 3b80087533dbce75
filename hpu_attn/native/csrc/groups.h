// Grouped cache writes; cache/grouped.py defines them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace {

struct Groups {
  int32_t *length, *token, *slot;
  int64_t capacity;

  void find(const int64_t* slots, int64_t tokens, int64_t block_size) const {
    for (int32_t* column : {length, token, slot}) std::fill_n(column, capacity, 0);
    for (int64_t t = 0, g = -1; t < tokens; ++t) {
      if (slots[t] < 0) continue;
      if (t == 0 || slots[t] != slots[t - 1] + 1 || slots[t] % block_size == 0)
        ++g, token[g] = t, slot[g] = slots[t];
      ++length[g];
    }
  }

  bool fit(int64_t tokens, int64_t slots) const {
    for (int64_t g = 0; g < capacity; ++g) {
      const int64_t n = length[g];
      if (n && (n < 0 || token[g] < 0 || slot[g] < 0 || token[g] + n > tokens || slot[g] + n > slots))
        return false;
    }
    return true;
  }

  // The source's rows are `pitch` bytes apart, as K is inside a fused QKV projection.
  void copy(const char* source, char* cache, int64_t row_bytes, int64_t pitch) const {
    for (int64_t g = 0; g < capacity; ++g) {
      const int64_t run = pitch == row_bytes ? length[g] : 1;
      for (int64_t i = 0; i < length[g]; i += run)
        std::memmove(cache + (slot[g] + i) * row_bytes, source + (token[g] + i) * pitch, run * row_bytes);
    }
  }
};

}  // namespace
