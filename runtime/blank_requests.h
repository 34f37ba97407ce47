// Requests with the sizes of the samples and without their data, to warm a model up with.
#pragma once

#include "passes/optimize.h"

namespace recfuse {

// Keeps the integer tensors that divide or count others, such as lengths and offsets. Every other
// tensor becomes one zero, repeated. Empty if the request holds what a model cannot save.
RECFUSE_API std::optional<Request> blankOf(const Request& request);
// With real tensors, in which `filler` stands for the data.
RECFUSE_API Request filledIn(const Request& blank, int filler, c10::Device device);

// Gives a rewritten module the blanks of its smallest sample and of its largest.
void saveBlanks(torch::jit::Module& module, const std::vector<Request>& samples);
std::vector<Request> savedBlanks(const torch::jit::Module& module);

}  // namespace recfuse
