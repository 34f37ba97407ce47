// Moves what a loop computes the same on every trip to before the loop. The loop may run no trip at
// all, so only nodes that cannot raise move.
#include <algorithm>

#include "passes/passes.h"
#include "passes/rules/effects.h"

namespace recfuse {
namespace {

bool isInvariant(PassContext& context, Node* node, Node* loop) {
  const Aliases& aliases = context.aliases;
  const auto isFixed = [&](Value* input) {
    return input->node()->owningBlock() != node->owningBlock() &&
           aliases.isUnchangedBetween(input, loop, node);
  };
  // Each trip would otherwise get a tensor or a container of its own.
  const auto canBeShared = [&](Value* output) {
    if (listElements(output)) return true;
    if (!isTensor(output)) return !holdsContainer(output->type()) && !holdsTensor(output->type());
    return !aliases.isWritten(output) && !aliases.layoutIsRead(output) &&
           (!aliases.escapes(output) || context.facts.partOf(output));
  };
  return isRepeatable(node) && node->kind() != c10::prim::GetAttr &&
         std::ranges::all_of(node->inputs(), isFixed) &&
         std::ranges::all_of(node->outputs(), canBeShared) && context.facts.cannotRaise(node);
}

}  // namespace

void hoistInvariants(PassContext& context) {
  std::vector<Node*> nodes = allNodes(context.graph.block());
  // Inner loops first, so that a node can leave several.
  std::ranges::reverse(nodes);
  for (Node* loop : nodes) {
    if (loop->kind() != c10::prim::Loop) continue;
    Block* body = loop->blocks()[0];
    size_t hoisted = 0;
    for (Node* next = body->nodes().front(); next != body->return_node();) {
      Node* node = std::exchange(next, next->next());
      if (!isInvariant(context, node, loop)) continue;
      node->moveBefore(loop);
      ++hoisted;
    }
    if (hoisted > 0) context.remarks.applied(loop, "hoisted {} nodes out of a loop", hoisted);
  }
}

}  // namespace recfuse
