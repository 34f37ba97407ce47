// What the kernels of a lookup take.
#pragma once

#include "ops/core/kernel_types.h"
#include "ops/cpu/simd.h"

namespace recfuse {

// Pools `width` columns of one table into `output`, a row for each bag.
struct PoolJob {
  Matrix table;
  Matrix output;
  Integers ids;  // null if item i is row i of the table
  Integers bounds;
  const char* weights;  // of the table's type, or null
  int64_t tableRows;
  int64_t idStep;  // in elements
  int64_t idCount;
  int64_t bags;
  int32_t width;
  int32_t feature;
  Bounds boundsKind;
  Pooling pooling;
  int64_t paddingId = -1;  // it is left out of its bag
  float ifEmpty = 0;
  // Otherwise a maximum keeps a NaN only if it comes first, as aten::embedding_bag does.
  bool keepsNan = false;
};

// The job's bounds must be in order and within its ids. For other tables than float32, it must be
// a plain sum or mean of ids. False if an id is not in the table.
RECFUSE_SIMD_FUNCTION(poolBags, bool(const PoolJob& job));

}  // namespace recfuse
