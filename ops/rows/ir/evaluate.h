#pragma once

#include "ops/rows/ir/binding.h"

namespace recfuse::rows {

// The meaning of a program, in plain ATen calls on whole tensors. Each result has the axes of its
// output's value. Raises Declined for a request that the steps would leave to torch too.
std::vector<at::Tensor> evaluate(const Program& program, const Binding& binding,
                                 SourceValues values);

}  // namespace recfuse::rows
