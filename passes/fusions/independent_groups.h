#pragma once

#include "passes/fusions/rewriter.h"

namespace recfuse {

// A node, and the values that its work needs.
struct GroupMember {
  Node* node;
  std::vector<Value*> needs;
};

// Divides the members, which are in the graph's order, into groups whose work can all be done at
// the first. What another needs is moved up there, if it is a few pure steps from values that
// exist.
std::vector<std::vector<GroupMember>> groupIndependent(std::vector<GroupMember> members,
                                                       size_t maxSize, const Aliases& aliases);

}  // namespace recfuse
