// Compiled once for each instruction set. The build defines the table's name and the vector width.
#include "ops/cpu/copy_lanes.h"
#include "ops/cpu/pool_lanes.h"
#include "ops/cpu/scan_lanes.h"
#include "ops/cpu/simd.h"

namespace recfuse::cpu {

extern const SimdKernels RECFUSE_SIMD_TABLE;
const SimdKernels RECFUSE_SIMD_TABLE{RECFUSE_SIMD_NAME, copyColumns, scanRow, sumLengths, pool};

}  // namespace recfuse::cpu
