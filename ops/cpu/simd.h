// The inner loops, compiled once for each instruction set and chosen at run time.
#pragma once

#include <cstddef>

#include "ops/core/kernel_types.h"

namespace recfuse::cpu {

struct SimdKernels {
  const char* name;
  // While it copies run i, it prefetches later rows of that source from column aheadColumns[i].
  void (*copyColumns)(const CopyRun* runs, const int32_t* aheadColumns, size_t runCount,
                      const Matrix* inputs, const Matrix* outputs, int64_t firstRow, int64_t endRow,
                      int64_t rowTile);
  void (*scanRow)(const ScanJob& job, int64_t row);
  // The sum, or -1 if a length is negative or does not fit in 31 bits.
  int64_t (*sumLengths)(Integers lengths, int64_t count);
  // The job's bounds must be in order and within its ids. False if an id is not in the table.
  bool (*pool)(const PoolJob& job);
};

extern const SimdKernels kPortable;
extern const SimdKernels kAvx2;
extern const SimdKernels kAvx512;

// The widest set that this processor has, or the one that RECFUSE_SIMD names.
const SimdKernels& simd();

// Null if the name is unknown or the processor lacks the set.
const SimdKernels* findSimd(const char* name);

// For tests. Not thread-safe.
void useSimd(const SimdKernels& kernels);

}  // namespace recfuse::cpu
