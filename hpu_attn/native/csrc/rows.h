// Rows of float32 or bfloat16, as the layers around attention read and write them.
#pragma once

#include <algorithm>

#include "simd.h"

namespace {

struct Rows {
  void* first;  // null if there are none
  int64_t pitch;
  bool narrow;  // whether they are bfloat16

  template <class T>
  T* at(int64_t row) const { return static_cast<T*>(first) + row * pitch; }

  INLINE void read(int64_t row, int64_t column, int64_t count, float* to) const {
    if (narrow) from_bfloat16(at<uint16_t>(row) + column, count, to);
    else std::copy_n(at<float>(row) + column, count, to);
  }

  INLINE void write(int64_t row, int64_t column, int64_t count, const float* from) const {
    if (narrow) to_bfloat16(from, count, at<uint16_t>(row) + column);
    else std::copy_n(from, count, at<float>(row) + column);
  }
};

}  // namespace
