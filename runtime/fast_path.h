// The forward of a module, without the general path that a rewrite ends in.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "ops/export.h"

namespace recfuse {

inline constexpr const char* kGeneralForward = "recfuse_general_forward";

bool isGuard(const torch::jit::Node* node);

// A copy of forward that returns its result in a tuple, or None if the request misses the guards.
// With `cpuOnly`, the version for a GPU is left out too.
std::shared_ptr<torch::jit::Graph> fastPathOf(const torch::jit::Module& module, bool cpuOnly);

// None, unless a request that passes the guards is sure to leave the module as it was, and to do
// nothing else that could be noticed, but to count bad ids or to draw random numbers.
enum class WarmUpKind : uint8_t { None, DrawsRandom, Harmless };
RECFUSE_API WarmUpKind warmUpKindOf(const torch::jit::Module& module);

}  // namespace recfuse
