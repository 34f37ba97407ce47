// The scans of recfuse::offsets, which other ops run on their own lengths.
#pragma once

#include "ops/core/fused_op.h"
#include "ops/offsets/scan_reference.h"

namespace recfuse {

// Makes the output, and returns the job that fills it. Empty where only the reference will do.
std::optional<ScanJob> prepareScan(const ScanSpec& spec, const at::Tensor& lengths,
                                   c10::Device device, Outputs& outputs, size_t slot);

// On a GPU, all in one launch, or two if some row is long.
void runScans(c10::ArrayRef<ScanJob> jobs, c10::Device device);

void scanInto(const ScanSpec& spec, const at::Tensor& lengths, Outputs& outputs, size_t slot);

}  // namespace recfuse
