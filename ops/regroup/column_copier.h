#pragma once

#include <c10/core/Device.h>
#include <c10/util/ArrayRef.h>

#include <vector>

#include "ops/core/content_cache.h"
#include "ops/regroup/column_plan.h"
#include "ops/regroup/copy_job.h"

namespace recfuse {

// Carries out the runs of a column plan on either device, in one pass over the rows.
class ColumnCopier {
 public:
  // Leaves out the runs of earlier sources. inputs[0] of copy() is then source `firstSource`.
  explicit ColumnCopier(const ColumnPlan& plan, size_t firstSource = 0);

  void copy(c10::ArrayRef<Matrix> inputs, c10::ArrayRef<Matrix> outputs, int64_t rows,
            c10::Device device) const;

 private:
  struct DeviceUnits;
  void copyOnGrid(c10::ArrayRef<Matrix> inputs, c10::ArrayRef<Matrix> outputs, int64_t rows,
                  c10::Device device) const;
  std::shared_ptr<const DeviceUnits> upload(int32_t unitWidth, c10::Device device) const;

  std::vector<CopyRun> runs_;
  // The runs read a row in an order that the processor cannot predict, so the kernel prefetches
  // the next rows from left to right.
  std::vector<int32_t> aheadColumns_;
  int64_t columns_ = 0;
  // By device and unit width.
  mutable ContentCache<DeviceUnits> uploaded_{4096};
};

}  // namespace recfuse
