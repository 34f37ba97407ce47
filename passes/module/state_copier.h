#pragma once

#include <torch/csrc/jit/api/module.h>

#include "passes/ir/graph.h"
#include "passes/module/tensor_copier.h"

namespace recfuse {

// Copies values in depth. Unlike torch's deepcopy, it keeps views as views: what shared memory
// still does, and takes that memory once.
class RECFUSE_API StateCopier {
 public:
  // A TorchBind object for which `isShared` holds is not copied, and such a tensor is detached.
  explicit StateCopier(std::function<bool(const IValue&)> isShared = {})
      : isShared_(std::move(isShared)) {}

  IValue copy(const IValue& value);

 private:
  IValue copyAnew(const IValue& value);

  std::function<bool(const IValue&)> isShared_;
  std::unordered_map<const void*, IValue> copies_;
  TensorCopier tensors_;
};

// The module itself, unless it is in training mode. Then a copy in eval mode, on the same tensors.
// A submodule that was left in training mode under a root in eval mode is meant to be.
RECFUSE_API jit::Module inEvalMode(const jit::Module& module);

}  // namespace recfuse
