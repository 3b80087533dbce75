// One call's arguments, and the softmax steps that decode and prefill share.
#pragma once

#include <algorithm>

#include "simd.h"
#include "tasks.h"

namespace {

constexpr float kLowest = -3e38f;  // finite, so that row_max - row_max is 0
constexpr float kSlack = 8;        // A logit may pass its row's maximum by so much, which spares most tiles a rescaling.

struct Problem {
  void* out;               // [tokens, heads, value_size]
  float* lse;              // [tokens, heads]
  const void* query;       // [tokens, heads, size]
  const void *key, *value; // [slots, kv_heads, size]; a value is the first value_size of those
  const float *slopes, *sinks;  // [heads] or null
  const int64_t* windows;       // [tokens], none above `window`, or null
  int64_t tokens, heads, size, kv_heads, value_size, window;
  float scale, softcap, value_scale;
  int64_t threads;
  bool narrow;  // whether the query and output are bfloat16 rather than float32

  int64_t group() const { return heads / kv_heads; }
  int64_t slot_size() const { return kv_heads * size; }
  int64_t padded_size() const { return round_up(size, kChunk); }
  int64_t padded_value_size() const { return round_up(value_size, kChunk); }
  int64_t window_of(int64_t token) const { return windows ? windows[token] : window; }

  // One head of one query as floats, which may be put in `spare`.
  const float* query_row(int64_t token, int64_t head, float* spare) const {
    const int64_t at = (token * heads + head) * size;
    if (!narrow) return static_cast<const float*>(query) + at;
    from_bfloat16(static_cast<const uint16_t*>(query) + at, size, spare);
    return spare;
  }

  void write_row(int64_t token, int64_t head, const float* row) const {
    const int64_t at = (token * heads + head) * value_size;
    if (narrow) to_bfloat16(row, value_size, static_cast<uint16_t*>(out) + at);
    else std::copy_n(row, value_size, static_cast<float*>(out) + at);
  }

  void write_zeros(int64_t token) const {
    const int64_t bytes = heads * value_size * (narrow ? 2 : 4);
    std::memset(static_cast<char*>(out) + token * bytes, 0, bytes);
    std::fill_n(lse + token * heads, heads, 0.f);
  }

  // `bias` is ALiBi's, which comes after the cap.
  INLINE Vec logit(Vec product, Vec bias) const {
    if (softcap > 0) return tanh(product * (scale / softcap)) * softcap + bias;
    return product * scale + bias;
  }

  // Writes the log-sum-exp, and returns what turns the head's weighted values into its output.
  float finish(int64_t token, int64_t head, float row_max, float row_sum) const {
    float total = row_max + std::log(row_sum);
    if (sinks) {
      const float larger = std::max(total, sinks[head]);
      total = larger + std::log(std::exp(total - larger) + std::exp(sinks[head] - larger));
      row_sum += std::exp(sinks[head] - row_max);
    }
    lse[token * heads + head] = total;
    return value_scale / row_sum;
  }
};

// One head's softmax over some of its keys. The weighted values are in the lanes' order.
struct Partial {
  float *row_max, *row_sum, *values;

  void add(float other_max, float other_sum, const float* other, int64_t size) const {
    const float both = std::max(*row_max, other_max);
    const float a = std::exp(*row_max - both), b = std::exp(other_max - both);
    for (int64_t d = 0; d < size; ++d) values[d] = values[d] * a + other[d] * b;
    *row_sum = *row_sum * a + other_sum * b, *row_max = both;
  }
};

// The partials of so many heads, which begin with no key.
class Partials {
 public:
  Partials(int64_t heads, int64_t size)
      : row_max(round_up(heads, W)), row_sum(round_up(heads, W)), values(heads * size), size(size) {
    std::fill_n(&row_max[0], round_up(heads, W), kLowest);
  }
  void clear(int64_t count) {
    std::fill_n(&row_max[0], round_up(count, W), kLowest), std::fill_n(&row_sum[0], round_up(count, W), 0.f);
    std::fill_n(&values[0], count * size, 0.f);
  }
  Partial at(int64_t head) { return {row_max + head, row_sum + head, values + head * size}; }

  Floats row_max, row_sum, values;
  int64_t size;
};

}  // namespace
