#pragma once

#include "passes/optimize.h"

namespace recfuse {

// Empty if each row of the results is proven to follow from the same row of the request alone,
// given that the first size of each tensor in both is the batch. Else what is in the way.
RECFUSE_API std::optional<std::string> objectionToBatching(const torch::jit::Module& module);

}  // namespace recfuse
