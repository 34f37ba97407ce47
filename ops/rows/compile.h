#pragma once

#include "ops/rows/import/importer.h"
#include "ops/rows/ir/binding.h"
#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {

// The program for requests whose sources are like `values`. Raises Declined if there is none.
inline OptimizedProgram compile(const RowsPlan& plan, const std::vector<c10::IValue>& values) {
  const TwinModes modes;
  const auto weight = [&](int source) {
    return plan.sources[source].isWeight() ? tensorIn(values[source]).rows : nullptr;
  };
  const auto isFixed = [&](int source) {
    return source != kNone && plan.sources[source].kind == Source::Kind::PackedWeight;
  };
  OptimizedProgram optimized =
      optimize(importPlan(plan, values), {plan.computesOnce, plan.skipsPadding, weight, isFixed});
  for (const int source : packedBy(optimized.program))
    require(source == kNone || isFixed(source), "it needs all the scores of its items");
  // When a packed weight changes, so does the cache that holds the program.
  std::erase_if(optimized.program.signature.tensors, [&](const ExpectedTensor& tensor) {
    return !tensor.isRead && isFixed(tensor.source) && !optimized.scored.contains(tensor.source);
  });
  return optimized;
}

// How a failure that is no Declined is reported.
inline std::string internalError(const std::exception& failure) {
  const auto* torchs = dynamic_cast<const c10::Error*>(&failure);
  const std::string message = torchs != nullptr ? torchs->msg() : failure.what();
  TORCH_WARN(
      "recfuse: internal error in a row program, whose calls torch now makes. Please report it: ",
      message);
  return "internal error: " + message.substr(0, message.find('\n'));
}

}  // namespace recfuse::rows
