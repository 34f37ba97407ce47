#include "passes/assemble_module.h"

#include "passes/tensor_copier.h"

namespace recfuse {
namespace {

// Copies state, and keeps what was one thing one thing. Trusted tensors never change, and are
// shared.
class StateCopier {
 public:
  explicit StateCopier(const ModuleState& state) : state_(state) {}

  IValue copy(const IValue& value) {
    if (!value.isTensor() && !value.isList() && !value.isGenericDict() && !value.isTuple() &&
        !value.isObject())
      return value;
    const void* identity =
        value.isTensor() ? value.toTensor().unsafeGetTensorImpl() : value.internalToPointer();
    if (const auto found = copies_.find(identity); found != copies_.end()) return found->second;
    IValue made = copyAnew(value);
    return copies_[identity] = std::move(made);
  }

 private:
  IValue copyAnew(const IValue& value) {
    if (value.isTensor())
      return state_.trusts(value) ? value : tensors_.copy(value.toTensor(), c10::kCPU);
    if (isTorchBind(value)) return state_.trusts(value) ? value : value.deepcopy();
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
    if (object->type()->is_module() && object->type()->hasAttribute("training"))
      object->setAttr("training", false);
    return object;
  }

  const ModuleState& state_;
  std::unordered_map<const void*, IValue> copies_;
  TensorCopier tensors_;
};

}  // namespace

jit::Module assembleModule(const ModuleState& state, const ConstantPool& constants,
                           const std::vector<RewrittenMethod>& methods) {
  const jit::Module& original = state.module();
  const auto unit = original._ivalue()->compilation_unit();
  jit::Module module(
      c10::QualifiedName({"__torch__", "recfuse", original.type()->name().value().name()}), unit,
      /*shouldMangle=*/true);
  // Freezing drops `training`, after which a stock StaticModule could not freeze the module again.
  module.register_attribute("training", c10::BoolType::get(), false);
  const auto detach = [](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.detach() : tensor;
  };
  module.register_attribute(ConstantPool::kAttribute, c10::ListType::ofTensors(),
                            c10::fmap(constants.tensors(), detach));

  StateCopier copier(state);
  for (const auto& [name, value] : state.adopted())
    module.register_attribute(name, plainType(value.type()), copier.copy(value));
  for (const auto& [schema, graph] : methods) {
    Value* self = graph->inputs()[0]->setType(module.type());
    for (const jit::Use& use : self->uses()) {
      const std::string& name = use.user->s(c10::attr::name);
      if (module.hasattr(name)) continue;
      const c10::ClassType& type = *original.type();
      const size_t slot = type.getAttributeSlot(name);
      module.register_attribute(name, type.getAttribute(slot), copier.copy(original.attr(name)),
                                type.is_parameter(slot), type.is_buffer(slot));
    }
    std::vector<c10::Argument> arguments = schema.arguments();
    arguments[0] = arguments[0].cloneWithType(module.type());
    jit::Function* function = unit->create_function(
        c10::QualifiedName(module.type()->name().value(), schema.name()), graph);
    function->setSchema(schema.cloneWithArguments(arguments));
    module.type()->addMethod(function);
  }
  return module;
}

}  // namespace recfuse
