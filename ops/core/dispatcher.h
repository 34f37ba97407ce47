// The functional form of the fused ops, recfuse::NAME(str plan, ...) -> Tensor[].
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/core/fused_op.h"

namespace recfuse {

// Parses each distinct plan once.
std::shared_ptr<const FusedKernel> cachedKernel(const OpFamily& family, std::string_view plan);

// The arguments of a call whose plan and `count` further arguments end the stack.
Arguments argumentsOn(const torch::jit::Stack& stack, size_t count);

std::vector<at::Tensor> runToList(const FusedKernel& kernel, const Arguments& arguments);

// recfuse::regroup with its backward pass. Empty if the plan is one that the reference must take.
std::optional<std::vector<at::Tensor>> regroupWithGradient(const std::string& plan,
                                                           TensorSpan inputs);

}  // namespace recfuse
