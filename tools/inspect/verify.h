#pragma once

#include "passes/optimize.h"
#include "tools/inspect/json.h"

namespace recfuse {

// What a model did with one request.
struct Outcome {
  Request arguments;
  c10::IValue result;
  std::optional<std::string> error;
};

// Runs the module, in the mode that it is in, on a copy of each request in turn. Its state moves on
// as it does. The outcomes do not hold the module, so only one of two need be in memory.
std::vector<Outcome> runAll(const torch::jit::Module& module, const std::vector<Request>& requests,
                            c10::Device device);

// Compares results, errors and writes to the request. Unless `exact`, floats may differ by
// rounding. Raises Error if every request raised in both, which would show nothing.
Json compareOutcomes(const std::vector<Outcome>& firsts, const std::vector<Outcome>& seconds,
                     bool exact);

}  // namespace recfuse
