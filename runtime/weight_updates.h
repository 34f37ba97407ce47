#pragma once

#include "runtime/predictor.h"

namespace recfuse {

// Checks all the updates, and only then writes them. Raises Error for the first that does not fit.
void writeWeights(const torch::jit::Module& module, std::vector<WeightUpdate> updates);

}  // namespace recfuse
