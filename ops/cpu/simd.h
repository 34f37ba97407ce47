// Inner loops are compiled once for each instruction set, and chosen at run time.
//
// A header declares one with RECFUSE_SIMD_FUNCTION, and a file named *_simd.cpp defines it in the
// namespace recfuse::RECFUSE_SIMD. Callers then use it as a plain function.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace recfuse::cpu {

// Wide is AVX-512's vector width in portable code. Only the tests have it.
enum class Simd : uint8_t { Portable, Avx2, Avx512, Wide };

// The widest set that this processor has, or the one that RECFUSE_SIMD names.
Simd simd();
const char* nameOf(Simd set);

// Empty if the name is unknown or the processor lacks the set.
std::optional<Simd> findSimd(std::string_view name);

// For tests. Not thread-safe.
void useSimd(Simd set);

template <class Function>
struct SimdFunction {
  Function* versions[4];

  template <class... Args>
  auto operator()(const Args&... args) const {
    return versions[static_cast<size_t>(simd())](args...);
  }
};

}  // namespace recfuse::cpu

// Weak, since a build has only the sets of its architecture.
#define RECFUSE_SIMD_VERSION(set, name)                        \
  namespace set {                                              \
  __attribute__((weak, visibility("hidden"))) name##Type name; \
  }

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a name and a type
#define RECFUSE_SIMD_FUNCTION(name, ...)                   \
  using name##Type = __VA_ARGS__;                          \
  namespace portable {                                     \
  name##Type name;                                         \
  }                                                        \
  RECFUSE_SIMD_VERSION(avx2, name)                         \
  RECFUSE_SIMD_VERSION(avx512, name)                       \
  RECFUSE_SIMD_VERSION(wide, name)                         \
  inline constexpr cpu::SimdFunction<name##Type> name {    \
    {                                                      \
      portable::name, avx2::name, avx512::name, wide::name \
    }                                                      \
  }
// NOLINTEND(bugprone-macro-parentheses)
