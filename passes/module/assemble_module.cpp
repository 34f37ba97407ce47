#include "passes/module/assemble_module.h"

#include "passes/module/general_path.h"
#include "passes/module/state_copier.h"

namespace recfuse {
namespace {

// Loading a source file of under 512 KB, torch copies the text of an `if` for each variable that
// only one branch defines. For a guard around 200 unfused features, that takes 1.6 GB.
void padLongBranches(c10::ClassType& type, const std::vector<RewrittenMethod>& methods) {
  constexpr size_t kValuesWorthPadding = 1000;
  for (const RewrittenMethod& method : methods) {
    size_t values = 0;
    for (const Node* node : allNodes(method.graph->block())) values += node->outputs().size();
    if (values > kValuesWorthPadding && !method.schema.name().starts_with(kGeneralPathPrefix)) {
      type.addConstant("recfuse_padding", std::string(size_t{512} << 10, ' '));
      return;
    }
  }
}

// What a method changes is copied, so that the original stays as it was. If a weight is among that,
// all are. An update of the original would otherwise reach only some of them.
// So it would, if something is computed from a tensor whose writes torch does not count.
bool sharesWeights(const ModuleState& state, const Recipes& recipes) {
  bool shares = !recipes.readsInferenceTensor();
  forEachTensor(state.module()._ivalue(), [&](const at::Tensor& tensor) {
    shares = shares && (!state.isWritten(tensor) || state.isWrittenBy(tensor, "forward"));
  });
  const auto check = [&](const at::Tensor& weight) {
    shares = shares && (!weight.defined() || weight.is_meta() || !weight.is_floating_point() ||
                        (state.isFixed(weight) && !state.isWritten(weight)));
  };
  for (const at::Tensor& parameter : state.module().parameters()) check(parameter);
  for (const at::Tensor& buffer : state.module().buffers()) check(buffer);
  return shares;
}

// The source text of a loaded model is held line by line, and torch takes quadratic time to save
// it.
void joinSourceLines(const std::vector<RewrittenMethod>& methods) {
  std::unordered_map<std::shared_ptr<jit::Source>, std::shared_ptr<jit::Source>> joined;
  for (const RewrittenMethod& method : methods) {
    for (Node* node : allNodes(method.graph->block())) {
      const jit::SourceRange range =
          node->sourceRange().findSourceRangeThatGenerated().value_or(node->sourceRange());
      const std::shared_ptr<jit::Source>& source = range.source();
      if (source == nullptr) continue;
      std::shared_ptr<jit::Source>& whole = joined[source];
      if (whole == nullptr)
        whole = std::make_shared<jit::Source>(source->text_str().str(), source->filename(),
                                              source->starting_line_no());
      node->setSourceRange({whole, range.start(), range.end()});
    }
  }
}

void addMethod(jit::Module& module, const c10::ClassTypePtr& oldType,
               const RewrittenMethod& method) {
  method.graph->remapTypes(
      [&](const TypePtr& type) { return type == oldType ? module.type() : type; });
  method.graph->inputs()[0]->setType(module.type());
  std::vector<c10::Argument> arguments = method.schema.arguments();
  arguments[0] = arguments[0].cloneWithType(module.type());
  jit::Function* function = module._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(module.type()->name().value(), method.schema.name()), method.graph);
  function->setSchema(method.schema.cloneWithArguments(arguments));
  module.type()->addMethod(function);
}

}  // namespace

jit::Module assembleModule(const ModuleState& state, const Recipes& recipes,
                           const ConstantPool& constants,
                           const std::vector<RewrittenMethod>& methods) {
  const jit::Module& original = state.module();
  const c10::ClassTypePtr type = original.type();
  jit::Module module(c10::QualifiedName({"__torch__", "recfuse", type->name().value().name()}),
                     original._ivalue()->compilation_unit(), /*shouldMangle=*/true);
  const bool shares = sharesWeights(state, recipes);
  StateCopier copier([&](const IValue& value) {
    return state.isFixed(value) && (!value.isTensor() || (shares && !state.isWritten(value)));
  });
  // Freezing drops `training`, after which a stock StaticModule could not freeze the module again.
  module.register_attribute("training", c10::BoolType::get(), false);
  const auto saved = [&](const at::Tensor& tensor) {
    return copier.copy(recipes.isComputedFromWeights(tensor) ? constants.tensors()[0] : tensor)
        .toTensor();
  };
  module.register_attribute(ConstantPool::kAttribute, c10::ListType::ofTensors(),
                            c10::fmap(constants.tensors(), saved));
  for (const auto& [name, value] : state.adopted())
    module.register_attribute(name, plainType(value.type()), copier.copy(value));
  for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
    module.register_attribute(type->getAttributeName(slot), type->getAttribute(slot),
                              copier.copy(original._ivalue()->getSlot(slot)),
                              type->is_parameter(slot), type->is_buffer(slot));
  }
  for (size_t slot = 0; slot < type->numConstants(); ++slot) {
    // Ours describe an earlier rewrite, which was frozen since.
    if (!type->getConstantName(slot).starts_with("recfuse_"))
      module.type()->addConstant(type->getConstantName(slot), type->getConstant(slot));
  }
  joinSourceLines(methods);
  for (const RewrittenMethod& method : methods) addMethod(module, type, method);
  padLongBranches(*module.type(), methods);
  return module;
}

}  // namespace recfuse
