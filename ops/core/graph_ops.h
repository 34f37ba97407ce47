// The ops as graphs hold them. They are known to the JIT alone, which shows them their node, so a
// constant plan is parsed and checked once, before the first request.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include "ops/core/fused_op.h"

namespace recfuse {

// Null if the node's plan is no constant. Raises if the plan does not fit the node's outputs.
std::shared_ptr<const FusedKernel> kernelOfNode(const OpFamily& family,
                                                const torch::jit::Node& node);

}  // namespace recfuse
