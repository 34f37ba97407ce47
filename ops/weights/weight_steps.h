// Computes again what a rewrite computed from the weights.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/weights/weights_plan.h"

namespace recfuse {

// Fills in the results of the plan's steps. One that reads no `changed` entry is taken from
// `before`, unless it is missing there. A cache inherits what holds of the one before it. Raises
// c10::Error if a result is unlike that of the rewrite.
void runWeightSteps(const WeightsPlan& plan, std::vector<bool> changed,
                    const std::vector<at::Tensor>& before, std::vector<at::Tensor>& entries);

}  // namespace recfuse
