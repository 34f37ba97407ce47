// What the kernels of a scan take.
#pragma once

#include "ops/core/kernel_types.h"
#include "ops/cpu/simd.h"

namespace recfuse {

enum class ScanKind : uint8_t { Complete, Exclusive, Inclusive };

// Running sums along each of `rows` dense rows. They wrap at 32 bits unless `wideSum`.
struct ScanJob {
  Integers input;
  Integers output;
  int64_t rows;
  int64_t length;
  ScanKind kind;
  bool wideSum;
};

RECFUSE_SIMD_FUNCTION(scanRow, void(const ScanJob& job, int64_t row));
// The sum, or -1 if a length is negative or does not fit in 31 bits.
RECFUSE_SIMD_FUNCTION(sumLengths, int64_t(Integers lengths, int64_t count));

}  // namespace recfuse
