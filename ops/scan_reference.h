// A scan in ATen calls, for the fused ops' odd cases and the fb:: library.
#pragma once

#include "ops/scan_plan.h"
#include "ops/tensors.h"

namespace recfuse {

bool rankFits(const ScanSpec& spec, int64_t rank);

at::Tensor scanReference(const ScanSpec& spec, const at::Tensor& lengths);

}  // namespace recfuse
