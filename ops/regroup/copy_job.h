// What the kernels of a regrouping take.
#pragma once

#include "ops/core/kernel_types.h"
#include "ops/cpu/simd.h"

namespace recfuse {

// Columns to copy in every row. Between two of F32, F16 and BF16 the copy converts.
struct CopyRun {
  int32_t source;
  int32_t sourceColumn;
  int32_t destination;
  int32_t destinationColumn;
  int32_t width;
};

// While it copies run i, it prefetches later rows of that source from column aheadColumns[i].
RECFUSE_SIMD_FUNCTION(copyColumns,
                      void(const CopyRun* runs, const int32_t* aheadColumns, size_t runCount,
                           const Matrix* inputs, const Matrix* outputs, int64_t firstRow,
                           int64_t endRow, int64_t rowTile));

}  // namespace recfuse
