#include "ops/cpu/simd.h"

#include <c10/util/Exception.h>

#include <cstdlib>
#include <string_view>

namespace recfuse::cpu {
namespace {

const SimdKernels* chooseSimd() {
  const char* asked = std::getenv("RECFUSE_SIMD");  // NOLINT(concurrency-mt-unsafe)
  if (asked != nullptr && *asked != '\0') {
    const SimdKernels* kernels = findSimd(asked);
    TORCH_CHECK(kernels != nullptr, "recfuse: RECFUSE_SIMD=", asked,
                " is not one of portable, avx2 and avx512, or this processor lacks it");
    return kernels;
  }
  for (const char* name : {"avx512", "avx2"}) {
    if (const SimdKernels* kernels = findSimd(name)) return kernels;
  }
  return &kPortable;
}

const SimdKernels*& chosenSimd() {
  static const SimdKernels* kernels = chooseSimd();
  return kernels;
}

}  // namespace

const SimdKernels* findSimd(const char* name) {
  const std::string_view wanted = name;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  if (wanted == "avx2" && avx2) return &kAvx2;
  if (wanted == "avx512" && avx2 && avx512) return &kAvx512;
#endif
  return wanted == "portable" ? &kPortable : nullptr;
}

const SimdKernels& simd() { return *chosenSimd(); }

void useSimd(const SimdKernels& kernels) { chosenSimd() = &kernels; }

}  // namespace recfuse::cpu
