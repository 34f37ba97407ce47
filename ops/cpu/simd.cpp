#include "ops/cpu/simd.h"

#include <c10/util/Exception.h>
#include <torch/library.h>

#include <array>
#include <cstdlib>

namespace recfuse::cpu {
namespace {

Simd chooseSimd() {
  const char* asked = std::getenv("RECFUSE_SIMD");  // NOLINT(concurrency-mt-unsafe)
  if (asked != nullptr && *asked != '\0') {
    const auto set = findSimd(asked);
    TORCH_CHECK(set, "recfuse: RECFUSE_SIMD=", asked,
                " is not one of portable, avx2 and avx512, or this processor lacks it");
    return *set;
  }
  return findSimd("avx512").value_or(findSimd("avx2").value_or(Simd::Portable));
}

Simd& chosenSimd() {
  static Simd set = chooseSimd();
  return set;
}

}  // namespace

std::optional<Simd> findSimd(std::string_view name) {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  if (name == "avx2" && avx2) return Simd::Avx2;
  if (name == "avx512" && avx2 && avx512) return Simd::Avx512;
#endif
  return name == "portable" ? std::optional(Simd::Portable) : std::nullopt;
}

const char* nameOf(Simd set) {
  return std::array{"portable", "avx2", "avx512", "wide"}.at(static_cast<size_t>(set));
}

Simd simd() { return chosenSimd(); }

void useSimd(Simd set) { chosenSimd() = set; }

TORCH_LIBRARY_FRAGMENT(recfuse, library) {
  library.def("simd() -> str", [] { return std::string(nameOf(simd())); });
}

}  // namespace recfuse::cpu
