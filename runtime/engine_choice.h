// What to give Static Runtime, if anything.
//
// torch's own out variants keep the dtype of their first call. That is safe only where the dtypes
// of the request settle all the others: in code with no state, writes, branches or loops.
#pragma once

#include <torch/csrc/jit/api/module.h>

namespace recfuse {

// Why Static Runtime cannot run the graph, or with `cautious`, should not.
std::optional<std::string> objectionToStaticRuntime(torch::jit::Graph& graph, bool cautious);

}  // namespace recfuse
