#include "ops/rows/cpu/executor.h"

#include <ATen/Parallel.h>

#include <atomic>

#include "ops/rows/cpu/stage_runner.h"

namespace recfuse::rows {
namespace {

Obstacle runBatch(const Execution& execution, const Stage& stage, const StageRunner& once) {
  const int64_t batch = execution.binding.variables[stage.batch];
  if (batch == 0) return nullptr;
  int64_t longest = 0;
  for (const History& history : execution.program.histories)
    longest = std::max(longest, execution.binding.sizeOf(history.size));
  const double work = static_cast<double>(batch) * (stage.rowWork + longest * stage.positionWork);
  // A tile of a few rows would fetch all the weights for too little work.
  const int64_t mostTasks = stage.positionWork > stage.rowWork / 8
                                ? batch
                                : batch / std::min<int64_t>(stage.tileRows, 12);
  const int64_t tasks =
      work < 2 * kGrainWork
          ? 1
          : std::max<int64_t>(std::min<double>(work / kGrainWork,
                                               std::min<int64_t>(mostTasks, at::get_num_threads())),
                              1);
  std::atomic<Obstacle> obstacle = nullptr;
  const auto runShare = [&](int64_t firstTask, int64_t endTask) {
    static thread_local Workspace space;
    const int64_t start = batch * firstTask / tasks;
    const int64_t end = batch * endTask / tasks;
    const int64_t even = divideUp(end - start, divideUp(end - start, stage.tileRows));
    const int64_t rows =
        std::min(stage.tileRows, divideUp(even, stage.wholeRows) * stage.wholeRows);
    StageRunner runner(execution, stage, &once, std::min(rows, end - start), space);
    for (int64_t first = start; first < end && obstacle == nullptr; first += rows) {
      if (const Obstacle found = runner.runTile(first, std::min(first + rows, end)))
        obstacle = found;
    }
  };
  tasks == 1 ? runShare(0, 1) : at::parallel_for(0, tasks, 1, runShare);
  return obstacle;
}

}  // namespace

Obstacle execute(const Execution& execution) {
  static thread_local Workspace space;
  const std::vector<Stage>& stages = execution.schedule.stages;
  StageRunner once(execution, stages[0], nullptr, 1, space);
  Obstacle obstacle = once.runTile(0, 1);
  for (size_t i = 1; i < stages.size() && obstacle == nullptr; ++i)
    obstacle = runBatch(execution, stages[i], once);
  return obstacle;
}

}  // namespace recfuse::rows
