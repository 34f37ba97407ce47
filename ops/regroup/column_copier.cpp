#include "ops/regroup/column_copier.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <bit>
#include <map>

#include "ops/core/tensors.h"
#include "ops/cpu/parallel.h"
#include "ops/cuda/grid.h"
#include "ops/regroup/regroup_cuda.h"

namespace recfuse {
namespace {

using cuda::RegroupCall;
using cuda::RegroupUnit;

int32_t tileWidthUpTo(const RegroupUnit& unit) { return unit.columnInTile + unit.width; }

void endTile(std::vector<RegroupUnit>& units) {
  while (units.size() % cuda::kWarpLanes != 0) {
    RegroupUnit spare = units.back();
    spare.columnInTile = tileWidthUpTo(spare);
    spare.width = 0;
    units.push_back(spare);
  }
}

void appendUnits(std::vector<RegroupUnit>& units, CopyRun run, int32_t unitWidth) {
  if (!units.empty() &&
      (units.back().destination != run.destination ||
       units.back().tileColumn + tileWidthUpTo(units.back()) != run.destinationColumn))
    endTile(units);
  while (run.width > 0) {
    const int32_t width = std::min(run.width, unitWidth - run.sourceColumn % unitWidth);
    const int32_t inTile = units.size() % cuda::kWarpLanes == 0 ? 0 : tileWidthUpTo(units.back());
    units.push_back({run.sourceColumn, run.destinationColumn - inTile,
                     static_cast<uint16_t>(run.source), static_cast<uint16_t>(run.destination),
                     static_cast<uint16_t>(inTile), static_cast<uint16_t>(width)});
    run.sourceColumn += width;
    run.destinationColumn += width;
    run.width -= width;
  }
}

}  // namespace

struct ColumnCopier::DeviceUnits {
  // There are several only if the pointers outgrow the kernel's arguments.
  struct Launch {
    size_t firstInput;
    size_t firstOutput;
    int64_t firstUnit;
    int64_t tiles;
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
  if (cuda::hasGrid(device)) return copyOnGrid(inputs, outputs, rows, device);
  const int64_t rowBytes = columns_ * outputs[0].elementSize;
  // Each run is decoded once for a tile of rows. More rows would fight over the cache's ways, and
  // wide runs that come from memory gain more from fewer streams than from less decoding.
  const bool narrow = rowBytes < 64 * std::ssize(runs_);
  const int64_t rowTile = narrow ? 8 : rows * rowBytes >= (8 << 20) ? 2 : 4;
  cpu::parallelOver(rows, rows * rowBytes, [&](int64_t begin, int64_t end) {
    copyColumns(runs_.data(), aheadColumns_.data(), runs_.size(), inputs.data(), outputs.data(),
                begin, end, rowTile);
  });
}

void ColumnCopier::copyOnGrid(c10::ArrayRef<Matrix> inputs, c10::ArrayRef<Matrix> outputs,
                              int64_t rows, c10::Device device) const {
  const Matrix& model = outputs[0];
  const bool casts =
      std::ranges::any_of(inputs, [&](const Matrix& input) { return input.type != model.type; });
  const int32_t unitWidth = casts ? RegroupCall::kCastWidth : 16 / model.elementSize;
  const auto& kernel =
      (casts
           ? cuda::castColumnsKernels
           : cuda::copyColumnsKernels)[std::countr_zero(static_cast<unsigned>(model.elementSize))];
  const char key[] = {static_cast<char>(device.index()), static_cast<char>(unitWidth)};
  const auto table = uploaded_.get({key, sizeof(key)}, [&] { return upload(unitWidth, device); });
  for (const DeviceUnits::Launch& launch : table->launches) {
    const auto* units = reinterpret_cast<const RegroupUnit*>(bytesOf(table->units));
    RegroupCall call{units + launch.firstUnit, launch.tiles, rows};
    const auto fill = [](c10::ArrayRef<Matrix> from, auto& to) {
      std::copy_n(from.begin(), std::min(from.size(), std::size(to)), std::begin(to));
    };
    fill(inputs.slice(launch.firstInput), call.inputs);
    fill(outputs.slice(launch.firstOutput), call.outputs);
    const int64_t warps = launch.tiles * cuda::blocksFor(rows, RegroupCall::kRowsPerWarp);
    cuda::launch(device, kernel, call, cuda::blocksFor(warps, cuda::kBlockWarps));
  }
  cuda::keepForLaunch(table->units);
}

std::shared_ptr<const ColumnCopier::DeviceUnits> ColumnCopier::upload(int32_t unitWidth,
                                                                      c10::Device device) const {
  cuda::requireNoCapture(device,
                         "the first call of a regrouping copies a table to the device. Run the "
                         "request once before you capture it.");
  std::map<std::pair<int32_t, int32_t>, std::vector<RegroupUnit>> byLaunch;
  for (CopyRun run : runs_) {
    const std::pair first(run.source - run.source % RegroupCall::kMaxInputs,
                          run.destination - run.destination % RegroupCall::kMaxOutputs);
    run.source -= first.first;
    run.destination -= first.second;
    appendUnits(byLaunch[first], run, unitWidth);
  }
  auto table = std::make_shared<DeviceUnits>();
  std::vector<RegroupUnit> all;
  for (auto& [first, units] : byLaunch) {
    endTile(units);
    table->launches.push_back({static_cast<size_t>(first.first), static_cast<size_t>(first.second),
                               std::ssize(all), std::ssize(units) / cuda::kWarpLanes});
    all.insert(all.end(), units.begin(), units.end());
  }
  // A blocking copy, after which every stream may read the table.
  table->units =
      at::from_blob(all.data(), {std::ssize(all) * int64_t{sizeof(RegroupUnit)}}, at::kByte)
          .to(device, at::kByte, /*non_blocking=*/false, /*copy=*/true);
  return table;
}

}  // namespace recfuse
