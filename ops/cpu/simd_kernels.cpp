// Compiled once for each instruction set. The build defines the table's name and the vector width.
#include "ops/cpu/simd.h"
#include "ops/lookup/pool_lanes.h"
#include "ops/offsets/scan_lanes.h"
#include "ops/regroup/copy_lanes.h"

namespace recfuse::cpu {

extern const SimdKernels RECFUSE_SIMD_TABLE;
const SimdKernels RECFUSE_SIMD_TABLE{RECFUSE_SIMD_NAME, copyColumns, scanRow, sumLengths, pool};

}  // namespace recfuse::cpu
