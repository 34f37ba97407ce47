#include "runtime/vetted_kernels.h"

#include <torch/csrc/jit/runtime/static/ops.h>

#include <algorithm>
#include <mutex>

#include "passes/rules/rule.h"

namespace recfuse {
namespace {

// These never look into the tensors that they pass on.
bool onlyHandlesContainer(const Node* node) {
  return (isOp(node, "aten::__getitem__") || isOp(node, "aten::len")) && !isTensor(node->input(0));
}

bool isVetted(const Node* node) {
  const Rule* rule = ruleOf(node);
  const c10::FunctionSchema* schema = node->maybeSchema();
  return rule != nullptr && schema != nullptr &&
         std::ranges::count(rule->vetted, schema->overload_name()) > 0 &&
         (rule->unvetted == nullptr || !rule->unvetted(node));
}

// The interpreter's op under another name, for which Static Runtime has no kernel of its own.
c10::Symbol twinOf(const Node* node) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const c10::FunctionSchema& schema = node->schema();
  const c10::OperatorName name{std::string("recfuse_interpreted::") + node->kind().toUnqualString(),
                               schema.overload_name()};
  if (!jit::findOperatorFor(name)) {
    jit::registerOperator({name.name, name.overload_name, schema.arguments(), schema.returns(),
                           node->getOperation(), c10::AliasAnalysisKind::FROM_SCHEMA});
  }
  return c10::Symbol::fromQualString(name.name);
}

}  // namespace

std::string overloadOf(const Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema != nullptr ? c10::toString(schema->operator_name()) : std::string(nameOf(node));
}

bool hasUnvettedKernel(const Node* node) {
  const std::string name(nameOf(node));
  const auto holds = [](const Value* value) { return holdsTensor(value->type()); };
  return !node->kind().is_prim() && !name.starts_with("recfuse::") &&
         (std::ranges::any_of(node->inputs(), holds) ||
          std::ranges::any_of(node->outputs(), holds)) &&
         (jit::SROperatorRegistry()->Has(name) || jit::SRNativeOperatorRegistry()->Has(name)) &&
         !onlyHandlesContainer(node) && !isVetted(node);
}

void keepInterpretersBits(Graph& graph) {
  for (Node* node : allNodes(graph.block())) {
    const jit::Operator* op = node->maybeOperator();
    // Only out variants compute, and a twin's schema must tell all that it does.
    if (!node->kind().is_aten() || op == nullptr || !op->isC10Op() || ruleOf(node) == nullptr ||
        ruleOf(node)->returns != nullptr ||
        !jit::SROperatorRegistry()->Has(std::string(nameOf(node))) ||
        (isVetted(node) && !hasTrait(node, kStaticRounds)))
      continue;
    node->replaceWithNewSymbol(twinOf(node));
    node->destroy();
  }
}

}  // namespace recfuse
