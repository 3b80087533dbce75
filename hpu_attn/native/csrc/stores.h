// A cache write in one pass; see `KVCache.store`.
#pragma once

#include <algorithm>

#include "simd.h"

namespace {

struct TokenStore {
  const char* key;
  int64_t key_pitch;  // in elements
  const char* value;
  int64_t value_pitch;
  char *key_cache, *value_cache;
  const int64_t* slots;
  int64_t tokens, cache_slots, heads, size, dtype;

  bool fits() const {
    return std::all_of(slots, slots + tokens, [&](int64_t slot) { return 0 <= slot && slot < cache_slots; });
  }

  void run() const {
    if (dtype == kFloat32) copy<uint32_t>(0x7F800000);
    else copy<uint16_t>(dtype == kBfloat16 ? 0x7F80 : 0x7C00);
  }

  // A number is not finite if it has all the bits of `exponent`.
  template <class T>
  void copy(T exponent) const {
    for (int64_t token = 0; token < tokens; ++token)
      for (int64_t at = 0; at < heads * size; at += size) {
        const T* own_key = reinterpret_cast<const T*>(key) + token * key_pitch + at;
        const T* own_value = reinterpret_cast<const T*>(value) + token * value_pitch + at;
        T* to_key = reinterpret_cast<T*>(key_cache) + slots[token] * heads * size + at;
        T* to_value = reinterpret_cast<T*>(value_cache) + slots[token] * heads * size + at;
        T largest = 0;
        for (int64_t d = 0; d < size; ++d) largest = std::max<T>(largest, own_value[d] & exponent);
        if (largest == exponent) {
          std::fill_n(to_key, size, T(exponent | exponent >> 1));  // NaN
          std::fill_n(to_value, size, T(0));
        } else {
          std::memcpy(to_key, own_key, size * sizeof(T));
          std::memcpy(to_value, own_value, size * sizeof(T));
        }
      }
  }
};

}  // namespace
