// The scans of recfuse::offsets, which other ops run on their own lengths.
#pragma once

#include "ops/core/fused_op.h"
#include "ops/offsets/scan_reference.h"

namespace recfuse {

// All in one launch on a GPU, as far as they fit.
void runScans(c10::ArrayRef<ScanJob> jobs, c10::Device device);

void scanInto(const ScanSpec& spec, const at::Tensor& lengths, Outputs& outputs, size_t slot);

// The int64 offsets of all the elements of contiguous int32 or int64 `lengths`, with the total.
at::Tensor flatOffsets(const at::Tensor& lengths);

}  // namespace recfuse
