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
  return optimize(importPlan(plan, values), {plan.computesOnce, plan.skipsPadding, weight});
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
