// Turns the assumptions of a fast path into the test that chooses it.
#pragma once

#include "passes/analysis/assumptions.h"
#include "passes/ir/graph.h"

namespace recfuse {

// Appends the test to `block`, of a graph that has the method's inputs. It is one node of ours, or
// with `stockOps`, many of torch's. It never raises.
Value* emitGuard(const Assumptions::Guard& guard, Block* block, bool stockOps);

// A line for each thing that is checked.
std::vector<std::string> describeGuard(const Assumptions::Guard& guard,
                                       const c10::FunctionSchema& schema);

}  // namespace recfuse
