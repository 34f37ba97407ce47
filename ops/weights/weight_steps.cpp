#include "ops/weights/weight_steps.h"

#include <torch/csrc/jit/runtime/operator.h>

#include <ranges>

#include "ops/core/model_cache.h"
#include "ops/weights/digest.h"

namespace recfuse {
namespace {

void runStep(const WeightStep& step, std::vector<at::Tensor>& entries) {
  const auto op = torch::jit::findOperatorFor({step.op, step.overload});
  TORCH_CHECK(op && op->hasOperation() && op->schema().arguments().size() == step.operands.size(),
              "this torch lacks ", step.op, ".", step.overload);
  torch::jit::Stack stack;
  for (const c10::Argument& formal : op->schema().arguments())
    stack.push_back(valueOfOperand(step.operands[stack.size()], formal.type(), entries[0].device(),
                                   [&](size_t entry) { return entries[entry]; }));
  op->schema().checkAndNormalizeInputs<c10::Type>(stack);
  op->getOperation()(stack);
  const std::vector<at::Tensor> made = tensorsIn(stack);
  TORCH_CHECK(made.size() == step.results.size(), step.op, " returns another number of tensors");
  for (size_t i = 0; i < made.size(); ++i) {
    const StepResult& result = step.results[i];
    if (!result.entry) continue;
    TORCH_CHECK(digestOf(made[i]) == result.digest && made[i].device() == entries[0].device(),
                step.op, " makes a tensor of another shape from the new weights");
    entries[*result.entry] = made[i];
  }
}

}  // namespace

void runWeightSteps(const WeightsPlan& plan, std::vector<bool> changed,
                    const std::vector<at::Tensor>& before, std::vector<at::Tensor>& entries) {
  for (const WeightStep& step : plan.steps) {
    bool stale = before.empty();
    forEachEntry(step.operands, [&](size_t entry) { stale = stale || changed[entry]; });
    for (const StepResult& result : step.results) {
      if (!result.entry) continue;
      changed[*result.entry] = stale;
      entries[*result.entry] = stale || !result.kept ? at::Tensor() : before[*result.entry];
    }
  }
  // How many of the steps that must run read each entry.
  std::vector<size_t> readers(entries.size());
  std::vector<const WeightStep*> due;
  for (const WeightStep& step : std::views::reverse(plan.steps)) {
    const auto isMissing = [&](const StepResult& result) {
      return result.entry && !entries[*result.entry].defined() &&
             (result.kept || readers[*result.entry] > 0);
    };
    if (std::ranges::none_of(step.results, isMissing)) continue;
    due.push_back(&step);
    forEachEntry(step.operands, [&](size_t entry) { ++readers[entry]; });
  }
  for (const WeightStep* step : std::views::reverse(due)) runStep(*step, entries);
  for (const WeightStep& step : plan.steps) {
    for (const StepResult& result : step.results) {
      if (!result.entry) continue;
      at::Tensor& made = entries[*result.entry];
      if (!result.kept) made = entries[0];
      if (!result.kept || before.empty()) continue;
      ModelCache* old = ModelCache::of(before[*result.entry]);
      if (ModelCache* cache = ModelCache::of(made);
          cache != nullptr && old != nullptr && cache != old)
        cache->inherit(*old, changed);
    }
  }
}

}  // namespace recfuse
