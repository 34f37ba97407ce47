// What to give Static Runtime, if anything.
//
// torch's own out variants keep the dtype of their first call. That is safe only where the dtypes
// of the request settle all the others: in code with no state, writes, branches or loops.
#pragma once

#include <torch/csrc/jit/api/module.h>

namespace recfuse {

// A copy of the module in which a request that misses the guard raises.
torch::jit::Module fastPathOf(const torch::jit::Module& module);

// Why Static Runtime cannot run the module, or with `cautious`, should not.
std::optional<std::string> objectionToStaticRuntime(const torch::jit::Module& module,
                                                    bool cautious);

}  // namespace recfuse
