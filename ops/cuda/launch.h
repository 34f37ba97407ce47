// The entry points of launch.cu, which includes nothing of torch.
#pragma once

#include <cuda_runtime_api.h>

#include "ops/offsets/scan_cuda.h"

namespace recfuse::cuda {

// For RegroupKernel, GatherKernel and PoolKernel.
template <class Kernel>
cudaError_t launchItems(const Kernel& kernel, cudaStream_t stream);

cudaError_t launchScans(const ScanKernel& kernel, cudaStream_t stream);

// As CUB's calls: with no workspace, it only reports how many bytes it needs.
cudaError_t launchLongScan(const ScanRow& row, void* workspace, size_t& bytes, cudaStream_t stream);

}  // namespace recfuse::cuda
