// Static Runtime moves the results out of a block, so a value that a block returns twice arrives
// once as itself and once as None. A cast that does nothing makes the two distinct.
#include "passes/passes.h"

namespace recfuse {

void separateResults(Graph& graph) {
  for (Node* node : allNodes(graph.block())) {
    for (Block* block : node->blocks()) {
      std::unordered_set<const Value*> seen;
      for (size_t i = 0; i < block->outputs().size(); ++i) {
        Value* result = block->outputs()[i];
        // Static Runtime copies what comes from outside the block.
        if (seen.insert(result).second || result->node()->owningBlock() != block) continue;
        block->replaceOutput(
            i, Builder(block->return_node()).op("prim::unchecked_cast", result, result->type()));
      }
    }
  }
}

}  // namespace recfuse
