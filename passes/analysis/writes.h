// Two kinds of write that harm less than their schemas say.
#pragma once

#include "passes/analysis/aliases.h"
#include "passes/analysis/facts.h"

namespace recfuse {

// Whether nothing that the graph can reach shares the tensor's memory, but for its own uses.
bool isTemporary(Value* tensor);
// For the target of a write: a new tensor in its place, from that node on, would change nothing.
bool isUnseenTemporary(Value* target, Node* write, const Aliases& aliases);
// For an op that works in place on a temporary which nothing else reads. It acts as a pure one.
bool writesOnlyTemporary(Node* node);

// For an op with kRepairs: whether it may change the tensor, as ids that it mends or as its count.
bool mayRepair(Node* node, Value* tensor, const Aliases& aliases, Facts& facts);
// Whether nothing in the graph changes the tensor.
bool keepsElements(Value* tensor, const Aliases& aliases, Facts& facts);
// The ids and offsets that it may mend.
std::vector<Value*> repairedBy(Node* node);

}  // namespace recfuse
