// Which of a module's attributes may be treated as constants.
//
// At first all are. When the specializer finds a write that can happen, it withdraws the trust and
// starts again. So a buffer that only dead code writes to is still a constant.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <set>

#include "passes/ir/graph.h"

namespace recfuse {

// The model cannot be rewritten at all, and is left as it was.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// How to reach something that the module holds. The path of the module itself has no parent.
struct StatePath {
  std::shared_ptr<const StatePath> parent;
  IValue step;  // an attribute name, an index or a key; None for a cast to `type`
  TypePtr type;
};

class ModuleState {
 public:
  explicit ModuleState(const jit::Module& module) : module_(module) {}

  const jit::Module& module() const { return module_; }
  // Grows whenever trust is withdrawn.
  size_t revision() const { return distrusted_.size() + reassigned_.size() + writes_.size(); }

  // Trust is asked for, and writes are noted, on behalf of this method.
  void enterMethod(std::string name) { method_ = std::move(name); }
  bool trusts(const IValue& value) const {
    return isFixed(value) && !writes_.contains({identityOf(value), method_});
  }
  // No method changes it, or if it is a tensor, more of it than its elements.
  bool isFixed(const IValue& value) const { return !distrusted_.contains(identityOf(value)); }
  // Also all that it holds, and for all methods.
  void distrust(const IValue& value);

  // To the other methods it stays a constant, whose elements may change between their calls.
  void noteWrite(const at::Tensor& tensor) { writes_.emplace(identityOf(tensor), method_); }
  bool isWritten(const IValue& tensor) const;
  bool isWrittenBy(const IValue& tensor, const std::string& method) const {
    return writes_.contains({identityOf(tensor), method});
  }
  // For a write that no method of the module itself makes, and that torch would not count.
  void noteUncountedWrite(const at::Tensor& tensor) { uncounted_.insert(identityOf(tensor)); }
  // Nothing may be computed ahead from its elements.
  bool isVolatile(const at::Tensor& tensor) const {
    return isWritten(tensor) || uncounted_.contains(identityOf(tensor));
  }

  bool isReassigned(const IValue& object, const std::string& name) const {
    return reassigned_.contains({identityOf(object), name});
  }
  void noteReassigned(const IValue& object, const std::string& name);

  // The attributes whose values a rewrite took for granted.
  void noteRead(const IValue& object, size_t slot) { reads_.emplace(identityOf(object), slot); }
  bool wasRead(const IValue& object, size_t slot) const {
    return reads_.contains({identityOf(object), slot});
  }

  // Gives a constant of the graph an attribute to live in, and returns its name.
  std::string adopt(const IValue& constant);
  const std::vector<std::pair<std::string, IValue>>& adopted() const { return adopted_; }

  void setPath(const at::Tensor& tensor, const std::shared_ptr<const StatePath>& path) {
    paths_.try_emplace(tensor.unsafeGetTensorImpl(), path);
  }
  // Null unless the specializer found the tensor in the module.
  const StatePath* pathOf(const at::Tensor& tensor) const;
  // Such as "sparse.tables.user_id.weight". Empty if unknown.
  std::string nameOfTensor(const at::Tensor& tensor) const;

 private:
  static const void* identityOf(const IValue& value);

  jit::Module module_;
  std::string method_;
  std::unordered_set<const void*> distrusted_;
  std::set<std::pair<const void*, std::string>> writes_;
  std::unordered_set<const void*> uncounted_;
  std::set<std::pair<const void*, std::string>> reassigned_;
  std::set<std::pair<const void*, size_t>> reads_;
  std::vector<std::pair<std::string, IValue>> adopted_;
  std::unordered_map<const void*, std::shared_ptr<const StatePath>> paths_;
};

// A C++ object, whose insides cannot be seen.
bool isTorchBind(const IValue& value);
bool isTorchBind(const TypePtr& type);

// Calls `visit` for each value that `value` holds directly.
RECFUSE_API void forEachChild(const IValue& value, const std::function<void(const IValue&)>& visit);
// Calls it for each tensor that `value` is, or holds at any depth.
void forEachTensor(const IValue& value, const std::function<void(const at::Tensor&)>& visit);

}  // namespace recfuse
