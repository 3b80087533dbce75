// The C interface that attention/native.py calls. The callers have checked every shape and type.
#include <new>
#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "decode.h"
#include "groups.h"
#include "prefill.h"
#ifdef __AMX_BF16__
#include "matrix.h"
#endif

namespace {

// Calls `kernel` with the problem and a value of the cache's type. Fails if memory runs out.
template <class Kernel>
int attend(int64_t dtype, Problem problem, Kernel kernel) try {
  if (!problem.window) problem.window = INT32_MAX;
  auto run = [&](auto element) {
    problem.scale *= kUnit<decltype(element)>, problem.value_scale *= kUnit<decltype(element)>;
    kernel(problem, element);
  };
  switch (dtype) {
    case kFloat32: run(float{}); break;
    case kBfloat16: run(Bf16{}); break;
    case kFloat16: run(F16{}); break;
    case kFloat8: run(Fp8{}); break;
  }
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// Whether each number of the type is also a bfloat16.
template <class T>
constexpr bool kFitsBfloat16 = std::is_same_v<T, Bf16> || std::is_same_v<T, Fp8>;

}  // namespace

// What decode and prefill both take. A window or softcap of 0 is none.
#define PARAMETERS                                                                                  \
  void *out, float *lse, const void *query, const void *key, const void *value,                     \
      const float *slopes, const float *sinks, const int64_t *windows, int64_t dtype,               \
      int64_t tokens, int64_t heads, int64_t size, int64_t kv_heads, int64_t value_size,            \
      int64_t window, float scale, float softcap, float value_scale, int64_t threads, int64_t narrow
#define PROBLEM                                                                                     \
  Problem{out, lse, query, key, value, slopes, sinks, windows, tokens, heads, size, kv_heads,       \
          value_size, window, scale, softcap, value_scale, threads, narrow != 0}

extern "C" {

int supports_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // All these have F16C.
#else
  return 0;
#endif
}

int supports_avx512() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#else
  return 0;
#endif
}

int supports_avx512_bf16() {
#ifdef __x86_64__
  return supports_avx512() && __builtin_cpu_supports("avx512bf16");
#else
  return 0;
#endif
}

// Linux lets a process use the matrix unit once it has asked, and refuses where there is none.
int supports_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return supports_avx512_bf16() && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return 0;
#endif
}

int decode(PARAMETERS, const int64_t* gathered_blocks, const int64_t* rows, const int64_t* query_offsets,
           const int64_t* shared_blocks, const int64_t* shared_offsets, int64_t sliced, int64_t entries,
           int64_t queries, int64_t shared, int64_t block_size) {
  const DecodeIndex index{gathered_blocks, rows, query_offsets, sliced, entries, queries, block_size,
                          {shared_blocks, shared_offsets, shared, block_size}};
  return attend(dtype, PROBLEM, [&](const Problem& p, auto x) {
    using T = decltype(x);
#if defined(__AMX_BF16__)  // On these CPUs a vector's dot product is slower than two multiply-adds.
    if constexpr (kFitsBfloat16<T>)
      if (p.narrow) return run_decode<T, FloatQuery<T>, MatrixPanel>(p, index);
#elif defined(__AVX512BF16__)
    if (dtype == kBfloat16 && p.narrow) return run_decode<Bf16, Bfloat16Query>(p, index);
#endif
    run_decode<T>(p, index);
  });
}

int prefill(PARAMETERS, const int64_t* slots, const int64_t* first_keys, const int64_t* query_lens,
            int64_t queries, int64_t context) {
  const PrefillIndex index{slots, first_keys, query_lens, queries, context};
  return attend(dtype, PROBLEM, [&](const Problem& p, auto x) {
    using T = decltype(x);
#ifdef __AMX_BF16__
    if constexpr (kFitsBfloat16<T>)
      if (p.narrow) return run_prefill<T, MatrixPanel>(p, index);
#endif
    run_prefill<T>(p, index);
  });
}

// So many multiply-adds of single floats, in twelve chains, which is enough to keep any core busy.
// `one` must be 1, which the compiler cannot know. Each then adds 1 to `done`.
int multiply_adds(float* done, float one, int64_t count, int64_t threads) {
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    const Vec factor = splat(one);
    Vec sums[12];
    UNROLL for (int i = 0; i < 12; ++i) sums[i] = splat(i);
    for (int64_t left = count / threads; left > 0; left -= 12 * W)
      UNROLL for (Vec& sum : sums) sum = sum * factor + factor;
    UNROLL for (int i = 0; i < 12; ++i) total += sum_of(sums[i] - float(i));
  }
  *done = total;
  return true;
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
