#pragma once

#include <cmath>

#include "ops/cuda/threads.h"
#include "ops/lookup/pool_job.h"

namespace recfuse::cuda {

// A thread sums one column of one bag, in the order of its ids. The jobs take no Bounds::Lengths.
struct PoolKernel {
  static constexpr int kMaxJobs = 28;

  int64_t jobCount;
  int64_t firstItems[kMaxJobs + 1];
  PoolJob jobs[kMaxJobs];

  RECFUSE_EVERYWHERE int64_t workItems() const { return firstItems[jobCount]; }

  template <class Memory>
  RECFUSE_EVERYWHERE void run(int64_t item) const {
    const int64_t index = findSegment(jobCount, item, [&](int64_t i) { return firstItems[i]; });
    const PoolJob& job = jobs[index];
    const int64_t bag = (item - firstItems[index]) / job.width;
    const int64_t column = item - firstItems[index] - bag * job.width;

    const bool single = job.boundsKind == Bounds::OnePerBag;
    const bool endsWithIds = job.boundsKind == Bounds::Starts && bag + 1 == job.bags;
    const int64_t start = single ? bag : integerAt(job.bounds, bag);
    const int64_t end = single        ? bag + 1
                        : endsWithIds ? job.idCount
                                      : integerAt(job.bounds, bag + 1);
    if (start < 0 || start > end || end > job.idCount) {
      return Memory::fail("the lengths do not fit the ids of feature", job.feature);
    }
    const Matrix table = job.table;
    float sum = single ? -0.0F : 0.0F;
    for (int64_t i = start; i < end; ++i) {
      const int64_t id = integerAt(job.ids, i * job.idStep);
      if (id < 0 || id >= job.tableRows) {
        return Memory::fail("an id is out of range in feature", job.feature);
      }
      const float value =
          readFloat(table.data + id * table.rowStride + column * table.elementSize, table.type);
      sum = job.weights == nullptr
                ? sum + value
                : fmaf(value, readFloat(job.weights + i * table.elementSize, table.type), sum);
    }
    if (job.mean && end > start) sum /= static_cast<float>(end - start);
    // A feature that no output uses is only checked.
    if (job.output.data == nullptr) return;
    storeFloat<Memory>(
        job.output.data + bag * job.output.rowStride + column * job.output.elementSize,
        job.output.type, roundFloat(sum, table.type));
  }
};

}  // namespace recfuse::cuda
