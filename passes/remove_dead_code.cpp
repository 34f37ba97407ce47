// Removes what nothing uses, unless it might raise: a request that the original refuses must still
// be refused. keepChecks() then protects those nodes from torch's own dead code elimination.
#include <algorithm>

#include "passes/analysis/effects.h"
#include "passes/passes.h"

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

void keepChecks(Graph& graph) {
  for (Node* node : allNodes(graph.block())) {
    if (node->hasUses() || node->outputs().empty() || !node->blocks().empty() || hasEffect(node))
      continue;
    // `if size < 0: raise`, which never fires, but which torch cannot see through.
    const Builder after(node->next());
    Value* result = node->output(0);
    if (!isTensor(result) && result->type()->kind() != c10::TypeKind::ListType) {
      result = after.op("aten::format", {after.constant("{}"), result}, c10::StringType::get());
    }
    Value* size =
        after.op(isTensor(result) ? "aten::numel" : "aten::len", result, c10::IntType::get());
    Node* check = after.node(
        "prim::If", after.op("aten::lt", {size, after.constant(0)}, c10::BoolType::get()), {});
    const Builder inside(check->addBlock()->return_node());
    check->addBlock();
    inside.node("prim::RaiseException", {inside.constant("unreachable"), inside.constant(IValue())},
                {});
  }
}

}  // namespace recfuse
