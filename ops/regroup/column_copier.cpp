#include "ops/regroup/column_copier.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <map>

#include "ops/core/tensors.h"
#include "ops/cpu/parallel.h"
#include "ops/cuda/grid.h"

namespace recfuse {

using GpuKernel = cuda::RegroupKernel;

struct ColumnCopier::DeviceUnits {
  // One launch. There are several only if the pointers outgrow the kernel's arguments.
  struct Launch {
    size_t firstInput;
    size_t firstOutput;
    int64_t firstUnit;
    int64_t unitCount;
  };
  std::vector<Launch> launches;
  at::Tensor units;
};

ColumnCopier::ColumnCopier(const ColumnPlan& plan, size_t firstSource) {
  std::vector<int64_t> columnsRead(plan.sources.size());
  for (size_t destination = 0; destination < plan.outputs.size(); ++destination) {
    int64_t column = 0;
    for (const ColumnRun& run : plan.outputs[destination]) {
      if (run.source >= firstSource) {
        runs_.push_back({static_cast<int32_t>(run.source - firstSource),
                         static_cast<int32_t>(run.column), static_cast<int32_t>(destination),
                         static_cast<int32_t>(column), static_cast<int32_t>(run.width)});
        aheadColumns_.push_back(
            static_cast<int32_t>(columnsRead[run.source] % plan.sources[run.source].width));
        columnsRead[run.source] += run.width;
        columns_ += run.width;
      }
      column += run.width;
    }
  }
}

void ColumnCopier::copy(c10::ArrayRef<Matrix> inputs, c10::ArrayRef<Matrix> outputs, int64_t rows,
                        c10::Device device) const {
  if (rows == 0 || runs_.empty()) return;
  const int32_t elementSize = outputs[0].elementSize;
  const cuda::Grid* grid = cuda::gridFor(device);
  if (grid == nullptr) {
    const int64_t bytes = rows * columns_ * elementSize;
    // Each run is decoded once for a tile of rows. More rows would fight over the cache's ways, and
    // wide runs that come from memory gain more from fewer streams than from less decoding.
    const bool streams = bytes >= (8 << 20) && columns_ * elementSize >= 64 * std::ssize(runs_);
    cpu::parallelOver(rows, bytes, [&](int64_t begin, int64_t end) {
      copyColumns(runs_.data(), aheadColumns_.data(), runs_.size(), inputs.data(), outputs.data(),
                  begin, end, streams ? 2 : 4);
    });
    return;
  }
  const char key[] = {static_cast<char>(device.index()), static_cast<char>(elementSize)};
  const auto table = uploaded_.get({key, sizeof(key)}, [&] { return upload(elementSize, device); });
  for (const DeviceUnits::Launch& launch : table->launches) {
    const auto* units = reinterpret_cast<const CopyRun*>(bytesOf(table->units));
    GpuKernel kernel{units + launch.firstUnit, launch.unitCount, rows, {}, {}};
    const auto fill = [](c10::ArrayRef<Matrix> from, auto& to) {
      std::copy_n(from.begin(), std::min(from.size(), std::size(to)), std::begin(to));
    };
    fill(inputs.slice(launch.firstInput), kernel.inputs);
    fill(outputs.slice(launch.firstOutput), kernel.outputs);
    grid->launch(device, kernel);
  }
}

std::shared_ptr<const ColumnCopier::DeviceUnits> ColumnCopier::upload(int32_t elementSize,
                                                                      c10::Device device) const {
  const int32_t unitWidth = GpuKernel::kUnitBytes / elementSize;
  std::map<std::pair<int32_t, int32_t>, std::vector<CopyRun>> byLaunch;
  for (CopyRun run : runs_) {
    const int32_t source = run.source % GpuKernel::kMaxInputs;
    const int32_t destination = run.destination % GpuKernel::kMaxOutputs;
    auto& units = byLaunch[{run.source - source, run.destination - destination}];
    while (run.width > 0) {
      // Cuts fall on the output's 16-byte marks, so one odd run does not misalign the next.
      const int32_t width = std::min(run.width, unitWidth - run.destinationColumn % unitWidth);
      units.push_back({source, run.sourceColumn, destination, run.destinationColumn, width});
      run.sourceColumn += width;
      run.destinationColumn += width;
      run.width -= width;
    }
  }
  auto table = std::make_shared<DeviceUnits>();
  std::vector<CopyRun> all;
  for (const auto& [first, units] : byLaunch) {
    table->launches.push_back({static_cast<size_t>(first.first), static_cast<size_t>(first.second),
                               std::ssize(all), std::ssize(units)});
    all.insert(all.end(), units.begin(), units.end());
  }
  // A blocking copy, after which every stream may read the table.
  table->units = at::from_blob(all.data(), {std::ssize(all) * int64_t{sizeof(CopyRun)}}, at::kByte)
                     .to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true);
  return table;
}

}  // namespace recfuse
