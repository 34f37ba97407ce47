#include "passes/analysis/module_state.h"

#include <torch/custom_class.h>

#include "passes/analysis/aliases.h"

namespace recfuse {

bool isTorchBind(const IValue& value) { return torch::isCustomClass(value); }

bool isTorchBind(const TypePtr& type) {
  const auto known = type->cast<c10::ClassType>();
  return known && known->name()->prefix().starts_with("__torch__.torch.classes");
}

void forEachChild(const IValue& value, const std::function<void(const IValue&)>& visit) {
  if (value.isList()) std::ranges::for_each(value.toListRef(), visit);
  if (value.isTuple()) std::ranges::for_each(value.toTupleRef().elements(), visit);
  if (value.isObject() && !isTorchBind(value))
    std::ranges::for_each(value.toObjectRef().slots(), visit);
  if (!value.isGenericDict()) return;
  for (const auto& entry : value.toGenericDict()) visit(entry.value());
}

void forEachTensor(const IValue& value, const std::function<void(const at::Tensor&)>& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  forEachChild(value, [&](const IValue& child) { forEachTensor(child, visit); });
}

const void* ModuleState::identityOf(const IValue& value) {
  if (value.isTensor()) return storageOf(value.toTensor());
  return value.isList() || value.isGenericDict() || value.isObject() ? value.internalToPointer()
                                                                     : nullptr;
}

void ModuleState::distrust(const IValue& value) {
  const void* identity = identityOf(value);
  if (identity == module_._ivalue().get()) {
    throw Unsupported(
        "the module passes itself on, as to torch.jit.fork of one of its own methods");
  }
  if (identity != nullptr && !distrusted_.insert(identity).second) return;
  forEachChild(value, [&](const IValue& child) { distrust(child); });
}

void ModuleState::noteReassigned(const IValue& object, const std::string& name) {
  reassigned_.emplace(identityOf(object), name);
  distrust(object.toObjectRef().getAttr(name));
}

std::string ModuleState::adopt(const IValue& constant) {
  for (const auto& [name, value] : adopted_) {
    if (value.isSameIdentity(constant)) return name;
  }
  return adopted_.emplace_back("recfuse_state_" + std::to_string(adopted_.size()), constant).first;
}

bool ModuleState::isWritten(const IValue& tensor) const {
  const auto first = writes_.lower_bound({identityOf(tensor), ""});
  return first != writes_.end() && first->first == identityOf(tensor);
}

const StatePath* ModuleState::pathOf(const at::Tensor& tensor) const {
  const auto found = paths_.find(tensor.unsafeGetTensorImpl());
  return found != paths_.end() ? found->second.get() : nullptr;
}

std::string ModuleState::nameOfTensor(const at::Tensor& tensor) const {
  std::string name;
  for (const StatePath* path = pathOf(tensor); path != nullptr; path = path->parent.get()) {
    if (path->step.isNone()) continue;
    name.insert(0, (path->step.isString() ? path->step.toStringRef() : c10::str(path->step)) +
                       (name.empty() ? "" : "."));
  }
  return name;
}

}  // namespace recfuse
