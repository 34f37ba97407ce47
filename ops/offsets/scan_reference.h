// A scan in ATen calls, for the fused ops' odd cases and the fb:: library.
#pragma once

#include "ops/core/tensors.h"
#include "ops/offsets/scan_plan.h"

namespace recfuse {

bool rankFits(const ScanSpec& spec, int64_t rank);

at::Tensor scanReference(const ScanSpec& spec, const at::Tensor& lengths);

}  // namespace recfuse
