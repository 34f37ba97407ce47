#pragma once

#include "passes/optimize.h"
#include "tools/inspect/json.h"

namespace recfuse {

// A model to compare. Each call gives a module in its first state, which the requests move on. So
// only one of two need be in memory.
using ModelMaker = std::function<torch::jit::Module()>;

// The model's quantized tables were placed on a GPU, so FBGEMM runs it on no other device.
struct NeedsGpu : Error {
  using Error::Error;
};

// Runs both on a copy of each request in turn, and compares results, errors and writes to the
// request. Unless `exact`, floats may differ by rounding. Raises Error if every request raised in
// both, which would show nothing.
Json compareModels(const ModelMaker& first, const ModelMaker& second,
                   const std::function<std::vector<Request>(const torch::jit::Module&)>& requests,
                   c10::Device device, bool exact);

}  // namespace recfuse
