#pragma once

#include "passes/ir/graph.h"
#include "passes/module/tensor_copier.h"

namespace recfuse {

// Copies values in depth. Unlike torch's deepcopy, it keeps views as views: what shared memory
// still does, and takes that memory once. Copied modules are in eval mode.
class RECFUSE_API StateCopier {
 public:
  // Tensors and TorchBind objects for which `isShared` holds are not copied.
  explicit StateCopier(std::function<bool(const IValue&)> isShared = {})
      : isShared_(std::move(isShared)) {}

  IValue copy(const IValue& value);

 private:
  IValue copyAnew(const IValue& value);

  std::function<bool(const IValue&)> isShared_;
  std::unordered_map<const void*, IValue> copies_;
  TensorCopier tensors_;
};

}  // namespace recfuse
