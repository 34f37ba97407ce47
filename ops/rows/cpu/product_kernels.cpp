#include "ops/rows/cpu/product_kernels.h"

#include <torch/library.h>

#include <atomic>

namespace recfuse::rows {
namespace {

using cpu::Simd;
using enum Precision;

// The first that fits is taken.
constexpr ProductKernel kProductKernels[] = {
#ifdef __x86_64__
    {"avx512 with vnni", Int8, Dot::FusedBytes, Simd::Avx512,
     [] { return __builtin_cpu_supports("avx512vnni") != 0; }},
    {"avx512", Int8, Dot::Bytes, Simd::Avx512},
    {"avx2 with vnni", Int8, Dot::FusedBytes, Simd::Avx2,
     [] { return __builtin_cpu_supports("avxvnni") != 0; }},
    {"avx2", Int8, Dot::Bytes, Simd::Avx2},
    {"avx512 with bf16", Bfloat16, Dot::FusedHalves, Simd::Avx512,
     [] { return __builtin_cpu_supports("avx512bf16") != 0; }},
#endif
    {"emulated", Int8, Dot::Bytes},
    {"emulated", Bfloat16, Dot::Halves},
};

std::atomic<bool> alwaysEmulates = false;

std::string nameOfKernel(const std::string& precision) {
  const ProductKernel* kernel = precision == nameOf(Int8)       ? findProductKernel(Int8, false)
                                : precision == nameOf(Bfloat16) ? findProductKernel(Bfloat16, false)
                                                                : nullptr;
  return kernel != nullptr ? kernel->name : "";
}

}  // namespace

const ProductKernel* findProductKernel(Precision precision, bool emulates) {
  for (const ProductKernel& kernel : kProductKernels) {
    if (kernel.precision == precision && kernel.isSupported() &&
        (kernel.set ? kernel.set == cpu::simd() : emulates || alwaysEmulates))
      return &kernel;
  }
  return nullptr;
}

TORCH_LIBRARY_FRAGMENT(recfuse, library) {
  library.def("product_kernel(str precision) -> str", nameOfKernel);
}

// For tests. It holds for the weights that are packed from then on.
TORCH_LIBRARY_FRAGMENT(recfuse_tools, library) {
  library.def("emulate_precisions", [](bool emulates) { alwaysEmulates = emulates; });
}

}  // namespace recfuse::rows
