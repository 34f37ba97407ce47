// Turns each tensor constant into a read of the module's list of constants.
#include "passes/module/finishing.h"

namespace recfuse {

void poolConstants(Graph& graph, ConstantPool& constants) {
  for (Node* node : allNodes(graph.block())) {
    const auto tensor = node->outputs().size() == 1 ? constantTensor(node->output()) : std::nullopt;
    if (!tensor) continue;
    Value* read = constants.read(*tensor, node);
    if (hasMark(node, Mark::OnHost))
      read = Builder(node).op("aten::cpu", read, c10::TensorType::get());
    node->output()->replaceAllUsesWith(read);
    node->destroy();
  }
}

}  // namespace recfuse
