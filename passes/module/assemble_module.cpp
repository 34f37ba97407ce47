#include "passes/module/assemble_module.h"

#include "passes/module/state_copier.h"

namespace recfuse {
namespace {

// Loading a source file of under 512 KB, torch copies the text of an `if` for each variable that
// only one branch defines. For a guard around 200 features, that takes 1.6 GB.
void padLongSource(c10::ClassType& type, const std::vector<RewrittenMethod>& methods) {
  constexpr size_t kValuesWorthPadding = 500;
  size_t values = 0;
  for (const RewrittenMethod& method : methods) {
    for (const Node* node : allNodes(method.graph->block())) values += node->outputs().size();
  }
  if (values > kValuesWorthPadding)
    type.addConstant("recfuse_padding", std::string(size_t{512} << 10, ' '));
}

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
  padLongSource(*module.type(), methods);
  return module;
}

}  // namespace recfuse
