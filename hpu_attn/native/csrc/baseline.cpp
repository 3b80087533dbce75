// The C interface that hpu_attn.native calls. The callers have checked every shape and type. Each function
// takes one struct, whose fields `_ARGUMENTS` there lists, and returns whether it succeeded.
#include <new>
#ifdef __AMX_BF16__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "decode.h"
#include "groups.h"
#include "layers.h"
#include "linear.h"
#include "prefill.h"
#include "stores.h"
#ifdef __AMX_BF16__
#include "matrix.h"
#endif

namespace {

template <class Run>
bool has_memory_for(Run run) try {
  run();
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// Calls `kernel` with the problem and a value of the cache's type. A window or softcap of 0 is none.
template <class Kernel>
bool attend(int64_t dtype, Problem problem, Kernel kernel) {
  if (!problem.window) problem.window = INT32_MAX;
  auto run = [&](auto element) {
    problem.scale *= kUnit<decltype(element)>, problem.value_scale *= kUnit<decltype(element)>;
    kernel(problem, element);
  };
  return has_memory_for([&] {
    switch (dtype) {
      case kFloat32: return run(float{});
      case kBfloat16: return run(Bf16{});
      case kFloat16: return run(F16{});
      case kFloat8: return run(Fp8{});
    }
  });
}

// Whether each number of the type is also a bfloat16.
template <class T>
constexpr bool kFitsBfloat16 = std::is_same_v<T, Bf16> || std::is_same_v<T, Fp8>;

}  // namespace

extern "C" {

// Linux lets a process use the matrix unit once it has asked, and may refuse.
int is_permitted() {
#if defined(__AMX_BF16__) && defined(SYS_arch_prctl)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

int decode(const void* arguments) {
  struct Call { Problem problem; DecodeIndex index; int64_t dtype; };
  const Call call = load<Call>(arguments);
  return attend(call.dtype, call.problem, [&](const Problem& p, auto x) {
    using T = decltype(x);
#if defined(__AMX_BF16__)  // On these CPUs a vector's dot product is slower than two multiply-adds.
    if constexpr (kFitsBfloat16<T>)
      if (p.narrow) return run_decode<T, FloatQuery<T>, MatrixPanel>(p, call.index);
#elif defined(__AVX512BF16__)
    if (call.dtype == kBfloat16 && p.narrow) return run_decode<Bf16, Bfloat16Query>(p, call.index);
#endif
    run_decode<T>(p, call.index);
  });
}

int prefill(const void* arguments) {
  struct Call { Problem problem; PrefillIndex index; int64_t dtype; };
  const Call call = load<Call>(arguments);
  return attend(call.dtype, call.problem, [&](const Problem& p, auto x) {
    using T = decltype(x);
#ifdef __AMX_BF16__
    if constexpr (kFitsBfloat16<T>)
      if (p.narrow) return run_prefill<T, MatrixPanel>(p, call.index);
#endif
    run_prefill<T>(p, call.index);
  });
}

// Fails, having written nothing, if a slot is out of range.
int store_tokens(const void* arguments) {
  const TokenStore call = load<TokenStore>(arguments);
  if (!call.fits()) return false;
  call.run();
  return true;
}

int find_groups(const void* arguments) {
  struct Call { Groups groups; const int64_t* slots; int64_t tokens, block_size; };
  const Call call = load<Call>(arguments);
  call.groups.find(call.slots, call.tokens, call.block_size);
  return true;
}

// Fails, having written nothing, if a group is out of range.
int copy_groups(const void* arguments) {
  struct Call { Groups groups; const char* source; char* cache; int64_t tokens, slots, row_bytes, pitch; };
  const Call call = load<Call>(arguments);
  if (!call.groups.fit(call.tokens, call.slots)) return false;
  call.groups.copy(call.source, call.cache, call.row_bytes, call.pitch);
  return true;
}

int linear(const void* arguments) {
  const Linear call = load<Linear>(arguments);
  return has_memory_for([&] {
    if (!call.narrow_weight) return run_linear<FloatProduct>(call);
#ifdef __AVX512BF16__
    if (call.x.narrow) return run_linear<Bfloat16Product>(call);
#endif
    run_linear<WidenedProduct>(call);
  });
}

int rms_norm(const void* arguments) {
  return has_memory_for([&] { load<RmsNorm>(arguments).run(); });
}

// Also fails, having written nothing, if a position is out of range.
int rotate(const void* arguments) {
  const Rotation call = load<Rotation>(arguments);
  return call.fits() && has_memory_for([&] { call.run(); });
}

int silu_and_multiply(const void* arguments) {
  return has_memory_for([&] { load<SiluAndMultiply>(arguments).run(); });
}

// So many multiply-adds of single floats, in twelve chains, which is enough to keep any core busy.
// `one` must be 1, which the compiler cannot know. Each then adds 1 to `done`.
int multiply_adds(const void* arguments) {
  struct Call { float* done; float one; int64_t count, threads; };
  const Call call = load<Call>(arguments);
  float total = 0;
#pragma omp parallel num_threads(call.threads) reduction(+ : total)
  {
    const Vec factor = splat(call.one);
    Vec sums[12];
    UNROLL for (int i = 0; i < 12; ++i) sums[i] = splat(i);
    for (int64_t left = call.count / call.threads; left > 0; left -= 12 * W)
      UNROLL for (Vec& sum : sums) sum = sum * factor + factor;
    UNROLL for (int i = 0; i < 12; ++i) total += sum_of(sums[i] - float(i));
  }
  *call.done = total;
  return true;
}

}  // extern "C"
