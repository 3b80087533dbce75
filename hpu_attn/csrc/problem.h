// One call's arguments, and the softmax steps that decode and prefill share.
#pragma once

#include <algorithm>
#include <atomic>

#include "simd.h"

namespace {

constexpr float kLowest = -3e38f;  // finite, so that row_max - row_max is 0

struct Problem {
  void* out;               // [tokens, heads, size]
  const void* query;       // the same
  const void *key, *value; // [slots, kv_heads, size]
  const float *slopes, *sinks;  // [heads] or null
  int64_t tokens, heads, size, kv_heads, window;
  float scale, softcap, value_scale;
  int64_t threads;
  bool narrow;  // whether the query and output are bfloat16 rather than float32

  int64_t group() const { return heads / kv_heads; }
  int64_t slot_size() const { return kv_heads * size; }
  int64_t padded_size() const { return round_up(size, kChunk); }

  // One head of one query as floats, which may be put in `spare`.
  const float* query_row(int64_t token, int64_t head, float* spare) const {
    const int64_t at = (token * heads + head) * size;
    if (!narrow) return static_cast<const float*>(query) + at;
    from_bfloat16(static_cast<const uint16_t*>(query) + at, size, spare);
    return spare;
  }

  void write_row(int64_t token, int64_t head, const float* row) const {
    const int64_t at = (token * heads + head) * size;
    if (narrow) to_bfloat16(row, size, static_cast<uint16_t*>(out) + at);
    else std::copy_n(row, size, static_cast<float*>(out) + at);
  }

  void write_zeros(int64_t token) const {
    const int64_t bytes = heads * size * (narrow ? 2 : 4);
    std::memset(static_cast<char*>(out) + token * bytes, 0, bytes);
  }

  // `bias` is ALiBi's, which comes after the cap.
  INLINE Vec logit(Vec product, Vec bias) const {
    if (softcap > 0) return tanh(product * (scale / softcap)) * softcap + bias;
    return product * scale + bias;
  }

  // What turns a head's weighted values into its output.
  float normaliser(int64_t head, float row_max, float row_sum) const {
    if (sinks) row_sum += std::exp(sinks[head] - row_max);
    return value_scale / row_sum;
  }
};

// Runs tasks 0..count on up to `threads` threads, each of which takes the next task as it falls
// free. The workers are made beforehand, since an exception must not leave an OpenMP region.
template <class Worker, class Run>
void run_tasks(const Problem& problem, int64_t count, Run run) {
  const int64_t threads = std::max<int64_t>(1, std::min(problem.threads, count));
  std::vector<Worker> workers;
  workers.reserve(threads);
  for (int64_t i = 0; i < threads; ++i) workers.emplace_back(problem);
  std::atomic<int64_t> next_worker{0}, next_task{0};
  // Always the whole team: OpenMP ends and restarts threads whenever a team's size changes.
#pragma omp parallel num_threads(problem.threads) if (threads > 1)
  if (const int64_t mine = next_worker++; mine < threads)
    for (int64_t task; (task = next_task++) < count;) run(workers[mine], task);
}

}  // namespace
