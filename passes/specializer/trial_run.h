// Runs one node on known values.
#pragma once

#include "passes/ir/graph.h"

namespace recfuse {

// Replaces the inputs on the stack with the results. False if the op raises.
bool tryRun(Node* node, jit::Stack& stack);

// The bytes of the storages in `values` that are not among `counted`, which takes them in.
size_t newBytesIn(c10::ArrayRef<IValue> values, std::unordered_set<const void*>& counted);

// Whether the call could allocate more than `bytes`, and so much that it is not worth a try.
bool mayAllocateOver(Node* node, const jit::Stack& stack, size_t bytes);

}  // namespace recfuse
