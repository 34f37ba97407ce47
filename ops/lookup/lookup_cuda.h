// What the GPU kernels of a lookup take.
#pragma once

#include "ops/cuda/kernel.h"
#include "ops/lookup/pool_job.h"

namespace recfuse::cuda {

// Pools `width` columns of one table, with 2^laneBits lanes for each bag.
struct LookupJob {
  const char* table;
  char* output;  // null for a feature that is only checked
  char* ids;
  char* bounds;
  const char* weights;  // of the table's type, or null
  int64_t tableRows;
  int64_t tableStride;
  int64_t outputStride;
  // In elements. Ids with no bounds may be a matrix, of `idColumns` columns.
  int64_t idStep;
  int64_t idRowStep;
  int64_t paddingId;  // left out of its bag; -1 for none
  int32_t idColumns;  // 0 unless they are one
  int32_t idCount;
  int32_t bags;
  int32_t width;
  int32_t feature;
  int32_t totalAt;  // if not 0, the entry of the bounds that must equal idCount
  Number idType;    // I32, I64, or F32 that is cast to int64
  Number outputType;
  bool wideBounds;
  Bounds boundsKind;  // not Lengths
  Pooling pooling;
  uint8_t laneBits;

  int64_t blocks() const {
    return ((int64_t{bags} << laneBits) + kBlockThreads - 1) / kBlockThreads;
  }
};

// For tables of F32, F16 and BF16.
inline JobKernel<LookupJob> lookupKernels[3];

}  // namespace recfuse::cuda
