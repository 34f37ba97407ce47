// Before:  for i in range(n): y = f(x); g(i, y)
// After:   y = f(x);  for i in range(n): g(i, y)
// When:    the loop does not change x, the trips can share y, and f cannot raise, since the
//          loop may run no trip at all.
#include <algorithm>

#include "passes/cleanup/cleanup.h"
#include "passes/rules/effects.h"

namespace recfuse {
namespace {

bool isInvariant(Rewriter& rewriter, Node* node, Node* loop) {
  const Aliases& aliases = rewriter.aliases;
  const auto isFixed = [&](Value* input) {
    return input->node()->owningBlock() != node->owningBlock() &&
           aliases.isUnchangedBetween(input, loop, node);
  };
  // Each trip would otherwise get a tensor or a container of its own.
  const auto canBeShared = [&](Value* output) {
    if (listElements(output)) return true;
    if (!isTensor(output)) return !holdsContainer(output->type()) && !holdsTensor(output->type());
    return !aliases.isWritten(output) && !aliases.layoutIsRead(output) &&
           (!aliases.escapes(output) || rewriter.facts.partOf(output));
  };
  return isRepeatable(node) && node->kind() != c10::prim::GetAttr &&
         std::ranges::all_of(node->inputs(), isFixed) &&
         std::ranges::all_of(node->outputs(), canBeShared) && rewriter.facts.cannotRaise(node);
}

}  // namespace

void hoistInvariants(Rewriter& rewriter) {
  std::vector<Node*> nodes = allNodes(rewriter.graph.block());
  // Inner loops first, so that a node can leave several.
  std::ranges::reverse(nodes);
  for (Node* loop : nodes) {
    if (loop->kind() != c10::prim::Loop) continue;
    Block* body = loop->blocks()[0];
    size_t hoisted = 0;
    for (Node* next = body->nodes().front(); next != body->return_node();) {
      Node* node = std::exchange(next, next->next());
      if (!rewriter.facts.tentatively([&] { return isInvariant(rewriter, node, loop); })) continue;
      node->moveBefore(loop);
      ++hoisted;
    }
    if (hoisted > 0) rewriter.remarks.applied(loop, "hoisted {} nodes out of a loop", hoisted);
  }
}

}  // namespace recfuse
