#pragma once

#include <unordered_map>

#include "passes/ir/graph.h"

namespace recfuse {

// The tensors that the rewritten module keeps in one list attribute. torch compares each tensor
// constant of a graph with all the others to save or load it, which a list avoids.
class ConstantPool {
 public:
  static constexpr const char* kAttribute = "recfuse_constants";

  // Entry 0 is empty, and tells which device the model was loaded on.
  ConstantPool();
  size_t indexOf(const at::Tensor& tensor);
  std::optional<size_t> find(const at::Tensor& tensor) const;
  const std::vector<at::Tensor>& tensors() const { return tensors_; }
  // The list, read at the top of the graph.
  static Value* listIn(Graph& graph);
  Value* read(const at::Tensor& tensor, Node* before);
  static bool isList(const Value* value);

 private:
  std::vector<at::Tensor> tensors_;
  std::unordered_map<const void*, size_t> indices_;
};

}  // namespace recfuse
