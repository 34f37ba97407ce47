// Gathers the lookups of one call for a GPU, and launches once for each dtype of tables.
#pragma once

#include <bit>

#include "ops/cuda/grid.h"
#include "ops/lookup/lookup_cuda.h"

namespace recfuse {

class LookupLaunch {
 public:
  // The job has a vector of integer ids. The caller may change that in the result.
  cuda::LookupJob& add(const PoolJob& job) {
    TORCH_CHECK(job.bags <= INT32_MAX, "recfuse: a lookup on a GPU takes fewer than 2^31 bags");
    const Matrix& table = job.table;
    const int64_t bytes = int64_t{job.width} * table.elementSize;
    const bool takesVectors =
        (reinterpret_cast<intptr_t>(table.data) | table.rowStride | bytes) % 16 == 0;
    const auto lanes =
        std::clamp<int64_t>(takesVectors ? bytes / 16 : job.width, 4, cuda::kWarpLanes);
    auto& jobs = jobs_[static_cast<int>(table.type) - static_cast<int>(Number::F32)];
    return jobs.emplace_back(cuda::LookupJob{
        .table = table.data,
        .output = job.output.data,
        .ids = job.ids.data,
        .bounds = job.bounds.data,
        .weights = job.weights,
        .tableRows = job.tableRows,
        .tableStride = table.rowStride,
        .outputStride = job.output.rowStride,
        .idStep = job.idStep,
        .paddingId = job.paddingId,
        .idCount = static_cast<int32_t>(job.idCount),
        .bags = static_cast<int32_t>(job.bags),
        .width = job.width,
        .feature = job.feature,
        .idType = job.ids.wide ? Number::I64 : Number::I32,
        .outputType = job.output.type,
        .wideBounds = job.bounds.wide,
        .boundsKind = job.boundsKind,
        .pooling = job.pooling,
        .laneBits = static_cast<uint8_t>(std::bit_width(static_cast<unsigned>(lanes - 1)))});
  }

  void run(c10::Device device) const {
    for (size_t i = 0; i < jobs_.size(); ++i)
      cuda::launchJobs<cuda::LookupJob>(device, cuda::lookupKernels[i], jobs_[i]);
  }

 private:
  std::array<std::vector<cuda::LookupJob>, std::size(cuda::lookupKernels)> jobs_;
};

}  // namespace recfuse
