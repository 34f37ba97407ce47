// What the kernels of a lookup take.
#pragma once

#include "ops/core/kernel_types.h"
#include "ops/cpu/simd.h"

namespace recfuse {

// How the ids of a feature divide into bags.
enum class Bounds : uint8_t {
  Lengths,
  Offsets,    // one more entry than there are bags
  Starts,     // the last bag ends with the ids
  OnePerBag,  // aten::embedding
};

// Pools `width` columns of one table into `output`, a row for each bag.
struct PoolJob {
  Matrix table;
  Matrix output;
  Integers ids;
  Integers bounds;
  const char* weights;  // of the table's type, or null
  int64_t tableRows;
  int64_t idStep;  // in elements
  int64_t idCount;
  int64_t bags;
  int32_t width;
  int32_t feature;
  Bounds boundsKind;
  bool mean;
};

// The job's bounds must be in order and within its ids. False if an id is not in the table.
RECFUSE_SIMD_FUNCTION(poolBags, bool(const PoolJob& job));

}  // namespace recfuse
