#pragma once

#include "passes/fusions/settings.h"
#include "passes/optimize.h"

namespace recfuse {

// As optimize(), but it tries no precision. It takes those that `rounding` gives.
Optimized rewriteModule(const torch::jit::Module& module, const OptimizeOptions& options,
                        const Rounding& rounding);

}  // namespace recfuse
