#include "passes/analysis/open_state.h"

#include <fmt/format.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <algorithm>

#include "passes/report.h"

namespace recfuse {
namespace {

void preserve(ModuleState& state, const std::string& path) {
  IValue holder = state.module()._ivalue();
  for (size_t start = 0;;) {
    const size_t end = path.find('.', start);
    const std::string name = path.substr(start, end - start);
    if (!holder.isObject() || !holder.toObjectRef().type()->hasAttribute(name)) {
      throw Error(fmt::format(
          "cannot preserve '{}': the model has no attribute '{}'. Constants, and what freezing "
          "removed, are part of its code.",
          path, path.substr(0, end)));
    }
    if (end == std::string::npos) return state.noteReassigned(holder, name);
    holder = holder.toObjectRef().getAttr(name);
    start = end + 1;
  }
}

bool mayHoldTensorsOrObjects(const TypePtr& type) {
  return holdsTensor(type) || holdsType(type, [](const TypePtr& inner) {
           return inner->kind() == c10::TypeKind::ClassType ||
                  inner->kind() == c10::TypeKind::InterfaceType;
         });
}

bool usesData(Graph& graph) {
  return std::ranges::any_of(allNodes(graph.block()), [](Node* node) {
    jit::GraphFunction* callee = jit::tryToGraphFunction(node);
    return isOp(node, "prim::data") || (callee != nullptr && usesData(*callee->graph()));
  });
}

}  // namespace

void preserveAttributes(ModuleState& state, const std::vector<std::string>& names) {
  for (const std::string& name : names) preserve(state, name);
  if (state.module().hasattr("training")) return;
  for (const jit::Module& module : state.module().modules()) {
    const c10::ClassType& type = *module.type();
    for (size_t slot = 0; slot < type.numAttributes(); ++slot) {
      if (!mayHoldTensorsOrObjects(type.getAttribute(slot)))
        state.noteReassigned(module._ivalue(), type.getAttributeName(slot));
    }
  }
}

bool hasOtherMethods(const c10::ClassType& type) {
  return type.is_module() && std::ranges::any_of(type.methods(), [](const jit::Function* method) {
           return method->name() != "forward" && !method->name().starts_with("__");
         });
}

void findUncountedWrites(ModuleState& state) {
  const auto mayWrite = [](jit::Function* method) {
    return method->name() != "forward" && method->isGraphFunction() &&
           usesData(*jit::toGraphFunction(*method).graph());
  };
  std::unordered_map<const void*, bool> byType;
  for (const jit::Module& module : state.module().modules()) {
    if (module._ivalue() == state.module()._ivalue()) continue;
    const auto [found, added] = byType.try_emplace(module.type().get());
    if (added) found->second = std::ranges::any_of(module.type()->methods(), mayWrite);
    if (found->second)
      forEachTensor(module._ivalue(),
                    [&](const at::Tensor& each) { state.noteUncountedWrite(each); });
  }
}

}  // namespace recfuse
