// The C interface that device/native.py calls. The callers have checked every shape and type.
#include <new>

#include "decode.h"
#include "groups.h"
#include "prefill.h"

namespace {

template <class T>
void attend_as(Problem problem, bool prompt) {
  problem.scale *= kUnit<T>, problem.value_scale *= kUnit<T>;
  prompt ? prefill<T>(problem) : decode<T>(problem);
}

}  // namespace

extern "C" {

int supports_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // All these have F16C.
#else
  return 0;
#endif
}

// A window or softcap of 0 is none. Fails if memory runs out.
int attend(void* out, const void* query, const void* key, const void* value, const int64_t* index,
           const float* slopes, const float* sinks, int64_t prompt, int64_t dtype, int64_t tokens,
           int64_t heads, int64_t size, int64_t kv_heads, int64_t blocks, int64_t block_size,
           int64_t window, float scale, float softcap, float value_scale, int64_t threads,
           int64_t narrow) try {
  const Problem problem{out, query, key, value, index, slopes, sinks, tokens, heads, size, kv_heads,
                        blocks, block_size, window ? window : INT32_MAX, scale, softcap, value_scale,
                        threads, narrow != 0};
  switch (dtype) {
    case kFloat32: attend_as<float>(problem, prompt); break;
    case kBfloat16: attend_as<Bf16>(problem, prompt); break;
    case kFloat16: attend_as<F16>(problem, prompt); break;
    case kFloat8: attend_as<Fp8>(problem, prompt); break;
  }
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

int find_groups(const int64_t* slots, int32_t* length, int32_t* token, int32_t* slot, int64_t tokens,
                int64_t capacity, int64_t block_size) {
  Groups{length, token, slot, capacity}.find(slots, tokens, block_size);
  return true;
}

// Fails, having written nothing, if a group is out of range.
int copy_groups(const char* source, char* cache, int32_t* length, int32_t* token, int32_t* slot,
                int64_t capacity, int64_t tokens, int64_t slots, int64_t row_bytes, int64_t pitch) {
  const Groups groups{length, token, slot, capacity};
  if (!groups.fit(tokens, slots)) return false;
  groups.copy(source, cache, row_bytes, pitch);
  return true;
}

}  // extern "C"
