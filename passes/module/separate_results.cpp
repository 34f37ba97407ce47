// Static Runtime gets three things wrong that rewriting can bring about. A step that changes
// nothing keeps each from it.
#include "passes/module/finishing.h"

namespace recfuse {
namespace {

// It keeps a list of planned tensors for the next request, even if this one appends to it.
void copyMutableList(Node* list) {
  Value* copy = Builder(list->next()).op("aten::list", list->output(), list->output()->type());
  list->output()->replaceAllUsesAfterNodeWith(copy->node(), copy);
}

// It also keeps a list whose tensors come from an outer block, which may have replaced them since.
void fetchFromOuterBlock(Node* list) {
  for (size_t i = 0; i < list->inputs().size(); ++i) {
    Value* item = list->input(i);
    if (isTensor(item) && item->node()->owningBlock() != list->owningBlock()) {
      list->replaceInput(i, Builder(list).op("prim::unchecked_cast", item, item->type()));
      return;
    }
  }
}

}  // namespace

void separateResults(Graph& graph) {
  for (Node* node : allNodes(graph.block())) {
    if (node->kind() == c10::prim::ListConstruct && hasMark(node, Mark::Mutable) &&
        !node->inputs().empty() && isTensor(node->input(0)))
      copyMutableList(node);
    if (node->kind() == c10::prim::ListConstruct) fetchFromOuterBlock(node);
    for (Block* block : node->blocks()) {
      std::unordered_set<const Value*> seen;
      for (size_t i = 0; i < block->outputs().size(); ++i) {
        Value* result = block->outputs()[i];
        // It moves a block's own values out, so one that is returned twice arrives once as None.
        if (seen.insert(result).second || result->node()->owningBlock() != block) continue;
        block->replaceOutput(i, sameAgain(result, block->return_node()));
      }
    }
  }
}

}  // namespace recfuse
