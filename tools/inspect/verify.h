#pragma once

#include "passes/optimize.h"
#include "tools/inspect/json.h"

namespace recfuse {

struct VerifyOptions {
  c10::Device device = c10::kCPU;
  // Otherwise floats may differ by rounding.
  bool exact = false;
};

// Runs both modules, in eval mode, on their own copies of each request in turn, and compares the
// results, the errors and the writes to the request. Their state moves on as it does.
// Raises Error if every request raises in both, which would show nothing.
Json verify(torch::jit::Module a, torch::jit::Module b, const std::vector<Request>& requests,
            const VerifyOptions& options);

}  // namespace recfuse
