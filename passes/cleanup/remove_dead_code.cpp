// Before:  unused = f(x)
// After:   nothing
// When:    f has no effect and cannot raise: a request that the original refuses must still be
//          refused. keepChecks() protects the others from torch's own dead code elimination.
#include <algorithm>

#include "passes/cleanup/cleanup.h"
#include "passes/rules/effects.h"

namespace recfuse {
namespace {

bool isEmpty(Block* block) { return block->nodes().begin() == block->nodes().end(); }

void removeUnusedResults(Node* branch) {
  for (size_t i = branch->outputs().size(); i-- > 0;) {
    if (branch->output(i)->hasUses()) continue;
    branch->eraseOutput(i);
    for (Block* block : branch->blocks()) block->eraseOutput(i);
  }
}

void sweep(Block* block, Facts& facts) {
  for (Node* next = block->return_node()->prev();
       next != block->param_node() && next != block->return_node();) {
    Node* node = std::exchange(next, next->prev());
    if (node->kind() == c10::prim::If) removeUnusedResults(node);
    for (Block* inner : node->blocks()) sweep(inner, facts);
    if (!node->hasUses() && std::ranges::all_of(node->blocks(), isEmpty) && !hasEffect(node) &&
        facts.cannotRaise(node)) {
      node->destroy();
    }
  }
}

}  // namespace

void removeDeadCode(Graph& graph, Facts& facts) { sweep(graph.block(), facts); }

}  // namespace recfuse
