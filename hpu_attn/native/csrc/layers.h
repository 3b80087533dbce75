// The layers that go through each row once. See layers.py.
#pragma once

#include "rows.h"
#include "tasks.h"

namespace {

// Calls `run` with each row's number and room for two rows of floats, which lie `pitch` apart.
template <class Run>
void for_rows(int64_t rows, int64_t size, int64_t threads, Run run) {
  if (!size) return;  // Some models have a layer of no width.
  constexpr int64_t kTaskElements = 32768;  // For fewer, a second thread is not worth waking.
  const int64_t per_task = kTaskElements / size + 1, pitch = round_up(size, W);
  auto run_task = [&](Floats& room, int64_t task) {
    for (int64_t row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) run(row, &room[0], pitch);
  };
  run_tasks<Floats>(threads, round_up(rows, per_task) / per_task, run_task, 2 * pitch);
}

struct RmsNorm {
  Rows out, added, x, residual, weight;
  float eps;
  int64_t rows, size, threads;

  void run() const {
    Floats factors(size);
    weight.read(0, 0, size, factors);
    for_rows(rows, size, threads, [&](int64_t row, float* own, int64_t pitch) {
      std::fill(own + size, own + pitch, 0.f);
      x.read(row, 0, size, own);
      if (residual.first) {
        float* other = own + pitch;
        residual.read(row, 0, size, other);
        for (int64_t i = 0; i < pitch; i += W) store(own + i, load(own + i) + load(other + i));
        added.write(row, 0, size, own);
      }
      Vec squares = {};
      for (int64_t i = 0; i < pitch; i += W) squares += load(own + i) * load(own + i);
      const float scale = 1 / std::sqrt(sum_of(squares) / size + eps);
      for (int64_t i = 0; i < pitch; i += W) store(own + i, load(own + i) * scale * load(factors + i));
      out.write(row, 0, size, own);
    });
  }
};

struct Rotation {
  Rows out, x, table;
  const int64_t* positions;
  int64_t rows, size, head_size, rotary_size, table_rows, threads;
  bool neox_style;

  bool fits() const {
    return std::all_of(positions, positions + rows, [&](int64_t at) { return 0 <= at && at < table_rows; });
  }

  void run() const {
    const int64_t pairs = rotary_size / 2;
    for_rows(rows, size, threads, [&](int64_t row, float* own, int64_t pitch) {
      float* cosines = own + pitch;
      x.read(row, 0, size, own);
      table.read(positions[row], 0, rotary_size, cosines);
      for (float* head = own; head < own + size; head += head_size) {
        if (neox_style) turn<1>(head, head + pairs, cosines, cosines + pairs, pairs);
        else turn<2>(head, head + 1, cosines, cosines + pairs, pairs);
      }
      out.write(row, 0, size, own);
    });
  }

  template <int Step>
  static INLINE void turn(float* __restrict first, float* __restrict second, const float* cosines, const float* sines, int64_t pairs) {
    for (int64_t i = 0; i < pairs; ++i) {
      const float a = first[i * Step], b = second[i * Step];
      first[i * Step] = a * cosines[i] - b * sines[i];
      second[i * Step] = b * cosines[i] + a * sines[i];
    }
  }
};

struct SiluAndMultiply {
  Rows out, x;
  int64_t rows, size, threads;

  void run() const {
    for_rows(rows, size, threads, [&](int64_t row, float* gates, int64_t pitch) {
      float* factors = gates + pitch;
      x.read(row, 0, size, gates);
      x.read(row, size, size, factors);
      for (int64_t i = 0; i < pitch; i += W) {
        const Vec gate = load(gates + i), small = exp(gate < 0.f ? gate : -gate);  // It cannot overflow.
        const Vec sigmoid = (gate < 0.f ? small : splat(1)) / (1.f + small);
        store(gates + i, gate * sigmoid * load(factors + i));
      }
      out.write(row, 0, size, gates);
    });
  }
};

}  // namespace
