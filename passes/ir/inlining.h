// A method's code as torch's executor runs it, before any optimization.
#pragma once

#include <c10/core/InferenceMode.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "passes/ir/graph.h"

namespace recfuse {

// The modes of a plain server, whatever the caller's are. To inline a function, torch compiles it
// under the present modes, and keeps the result for all later calls.
class PlainModes {
  c10::InferenceMode ordinaryTensors_{false};
  c10::NoGradGuard noGradient_;
  c10::impl::ExcludeDispatchKeyGuard noAutocast_{c10::autocast_dispatch_keyset};
  jit::GraphOptimizerEnabledGuard optimizer_{true};
};

// A copy of the graph, with every call of a scripted function or method inlined.
std::shared_ptr<Graph> inlinedCopy(Graph& graph);

// The same, without the code that torch drops, and with casts in the place of autocast blocks.
RECFUSE_API std::shared_ptr<Graph> asTorchRunsIt(Graph& graph);

// Whether the node is one of those casts.
inline bool isAutocast(const Node* node) { return nameOf(node).starts_with("aten::_autocast_to"); }

// A trace holds a float of Python as a tensor of one double, which torch's executor turns back into
// a number. As a weight of the rewritten model it would stay a tensor, and promote a mask to
// double.
void restoreNumbers(Graph& graph);

}  // namespace recfuse
