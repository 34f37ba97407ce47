// Turns each tensor constant into a read of the module's list of constants.
#include "passes/module/finishing.h"

namespace recfuse {

void poolConstants(Graph& graph, ConstantPool& constants) {
  for (Node* node : allNodes(graph.block())) {
    const auto tensor = node->outputs().size() == 1 ? constantTensor(node->output()) : std::nullopt;
    if (!tensor) continue;
    Value* list = ConstantPool::listIn(graph);
    const Builder here(node);
    Value* index = here.constant(static_cast<int64_t>(constants.indexOf(*tensor)));
    Value* read = here.op("aten::__getitem__", {list, index}, c10::TensorType::get());
    if (hasMark(node, Mark::OnHost)) read = here.op("aten::cpu", read, c10::TensorType::get());
    node->output()->replaceAllUsesWith(read);
    node->destroy();
  }
}

}  // namespace recfuse
