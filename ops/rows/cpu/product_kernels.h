// Which processor multiplies how, in int8 and bfloat16.
#pragma once

#include "ops/precision.h"
#include "ops/rows/cpu/kernels/product_jobs.h"

namespace recfuse::rows {

struct ProductKernel {
  const char* name;
  Precision precision;
  Dot dot;
  // Empty for one that does the arithmetic of the others on any processor, but slower than float32.
  std::optional<cpu::Simd> set;
  bool (*isSupported)() = [] { return true; };
};

// The fastest for the instruction set in use. Null if float32 is faster, unless it `emulates`.
const ProductKernel* findProductKernel(Precision precision, bool emulates);

}  // namespace recfuse::rows
