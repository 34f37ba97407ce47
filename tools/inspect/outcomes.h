// What a model does with some requests.
#pragma once

#include "passes/optimize.h"

namespace recfuse {

struct Outcome {
  Request arguments;
  c10::IValue result;
  std::optional<std::string> error;
};

// Runs the module, in the mode that it is in, on a copy of each request in turn. The outcomes do
// not hold the module. With a `jitter` that is not 0, each float32 term of a sum or a product is
// first moved by about its last bit, in a way that this number picks.
std::vector<Outcome> runAll(const torch::jit::Module& module, const std::vector<Request>& requests,
                            c10::Device device, int64_t jitter = 0);

}  // namespace recfuse
