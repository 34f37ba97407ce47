#include "passes/ir/constant_pool.h"

#include <ATen/ops/empty.h>

namespace recfuse {

ConstantPool::ConstantPool() : tensors_{at::empty({0})} {}

size_t ConstantPool::indexOf(const at::Tensor& tensor) {
  const auto [found, added] = indices_.try_emplace(tensor.unsafeGetTensorImpl(), tensors_.size());
  if (added) tensors_.push_back(tensor);
  return found->second;
}

bool ConstantPool::isList(const Value* value) {
  return value->node()->kind() == c10::prim::GetAttr &&
         value->node()->s(c10::attr::name) == kAttribute;
}

Value* ConstantPool::listIn(Graph& graph) {
  Node* first = *graph.nodes().begin();
  if (first->kind() == c10::prim::GetAttr && first->s(c10::attr::name) == kAttribute)
    return first->output();
  Value* list = Builder(first).op("prim::GetAttr", graph.inputs()[0], c10::ListType::ofTensors());
  list->node()->s_(c10::attr::name, kAttribute);
  return list;
}

}  // namespace recfuse
