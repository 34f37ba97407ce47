#include "passes/module/state_copier.h"

#include "passes/analysis/module_state.h"

namespace recfuse {

IValue StateCopier::copy(const IValue& value) {
  if (!value.isTensor() && !value.isList() && !value.isGenericDict() && !value.isTuple() &&
      !value.isObject())
    return value;
  const void* identity =
      value.isTensor() ? value.toTensor().unsafeGetTensorImpl() : value.internalToPointer();
  if (const auto found = copies_.find(identity); found != copies_.end()) return found->second;
  IValue made = copyAnew(value);
  return copies_[identity] = std::move(made);
}

IValue StateCopier::copyAnew(const IValue& value) {
  const auto isShared = [&] { return isShared_ && isShared_(value); };
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return tensor;
    return isShared() ? tensor.detach() : tensors_.copy(tensor, tensor.device());
  }
  if (isTorchBind(value)) return isShared() ? value : value.deepcopy();
  if (value.isTuple()) {
    const auto elements = c10::fmap(value.toTupleRef().elements().vec(),
                                    [&](const IValue& element) { return copy(element); });
    return c10::ivalue::Tuple::createNamed(elements, value.toTupleRef().type());
  }
  if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const IValue& item : value.toListRef()) list.push_back(copy(item));
    return list;
  }
  if (value.isGenericDict()) {
    auto dict = value.toGenericDict().copy();
    for (const auto& entry : dict) entry.setValue(copy(entry.value()));
    return dict;
  }
  const auto object = value.toObject()->copy();
  for (size_t slot = 0; slot < object->slots().size(); ++slot)
    object->setSlot(slot, copy(object->getSlot(slot)));
  return object;
}

jit::Module inEvalMode(const jit::Module& module) {
  if (!module.hasattr("training") || !module.is_training()) return module;
  jit::Module copy =
      StateCopier([](const IValue&) { return true; }).copy(module._ivalue()).toModule();
  copy.eval();
  return copy;
}

}  // namespace recfuse
