#include "passes/ir/constant_pool.h"

#include <ATen/ops/empty.h>

namespace recfuse {

ConstantPool::ConstantPool() : tensors_{at::empty({0})} {}

size_t ConstantPool::indexOf(const at::Tensor& tensor) {
  const auto [found, added] = indices_.try_emplace(tensor.unsafeGetTensorImpl(), tensors_.size());
  if (added) tensors_.push_back(tensor);
  return found->second;
}

std::optional<size_t> ConstantPool::find(const at::Tensor& tensor) const {
  const auto found = indices_.find(tensor.unsafeGetTensorImpl());
  return found != indices_.end() ? std::optional(found->second) : std::nullopt;
}

Value* ConstantPool::read(const at::Tensor& tensor, Node* before) {
  Value* list = listIn(*before->owningGraph());
  const Builder here(before);
  return here.op("aten::__getitem__", {list, here.constant(static_cast<int64_t>(indexOf(tensor)))},
                 c10::TensorType::get());
}

bool ConstantPool::isList(const Value* value) {
  return value->node()->kind() == c10::prim::GetAttr &&
         value->node()->s(c10::attr::name) == kAttribute;
}

Value* ConstantPool::listIn(Graph& graph) {
  Node* first = *graph.nodes().begin();
  if (first->kind() == c10::prim::GetAttr && first->s(c10::attr::name) == kAttribute)
    return first->output();
  return Builder(first).attribute(graph.inputs()[0], kAttribute, c10::ListType::ofTensors());
}

}  // namespace recfuse
