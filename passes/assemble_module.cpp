#include "passes/assemble_module.h"

#include "passes/state_copier.h"

namespace recfuse {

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

  StateCopier copier([&](const IValue& value) { return state.trusts(value); });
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
