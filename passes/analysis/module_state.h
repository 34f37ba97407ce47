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

class ModuleState {
 public:
  explicit ModuleState(const jit::Module& module) : module_(module) {}

  const jit::Module& module() const { return module_; }
  // Grows whenever trust is withdrawn.
  size_t revision() const { return distrusted_.size() + reassigned_.size(); }

  bool trusts(const IValue& value) const { return !distrusted_.contains(identityOf(value)); }
  // Also all that it holds.
  void distrust(const IValue& value);

  bool isReassigned(const IValue& object, const std::string& name) const {
    return reassigned_.contains({identityOf(object), name});
  }
  void noteReassigned(const IValue& object, const std::string& name);

  // Gives a constant of the graph an attribute to live in, and returns its name.
  std::string adopt(const IValue& constant);
  const std::vector<std::pair<std::string, IValue>>& adopted() const { return adopted_; }

  // Such as "sparse.tables.user_id.weight". Empty if unknown.
  void setName(const at::Tensor& tensor, std::string name);
  std::string nameOfTensor(const at::Tensor& tensor) const;

 private:
  static const void* identityOf(const IValue& value);

  jit::Module module_;
  std::unordered_set<const void*> distrusted_;
  std::set<std::pair<const void*, std::string>> reassigned_;
  std::vector<std::pair<std::string, IValue>> adopted_;
  std::unordered_map<const void*, std::string> names_;
};

// A C++ object, whose insides cannot be seen.
bool isTorchBind(const IValue& value);
bool isTorchBind(const TypePtr& type);

// Calls `visit` for each value that `value` holds directly.
RECFUSE_API void forEachChild(const IValue& value, const std::function<void(const IValue&)>& visit);

}  // namespace recfuse
