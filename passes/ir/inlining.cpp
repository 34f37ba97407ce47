#include "passes/ir/inlining.h"

#include <torch/csrc/jit/passes/autocast.h>
#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <algorithm>

namespace recfuse {
namespace {

bool boundsAutocastBlock(const Node* node) {
  if (node->kind() != c10::prim::Enter && node->kind() != c10::prim::Exit) return false;
  const auto type = node->input()->type()->cast<c10::ClassType>();
  return type && type->name()->name() == "autocast" &&
         type->name()->prefix().starts_with("__torch__.torch.");
}

// FX spells out the whole path to each table, and for each read of a module, torch's alias analysis
// walks all of its attributes. With thousands of tables that takes quadratic time.
void mergeSubmoduleReads(Graph& graph) {
  const std::vector<Node*> nodes = allNodes(graph.block());
  const auto assignsModule = [](Node* node) {
    return node->kind() == c10::prim::SetAttr && node->input(1)->type()->is_module();
  };
  if (std::ranges::any_of(nodes, assignsModule)) return;
  std::map<std::pair<Value*, std::string>, Value*> reads;
  for (Node* node : nodes) {
    if (node->kind() != c10::prim::GetAttr || !node->output()->type()->is_module() ||
        node->owningBlock() != graph.block())
      continue;
    const auto [first, isNew] =
        reads.try_emplace({node->input(), node->s(c10::attr::name)}, node->output());
    if (isNew) continue;
    node->output()->replaceAllUsesWith(first->second);
    node->destroy();
  }
}

}  // namespace

std::shared_ptr<Graph> inlinedCopy(Graph& graph) {
  std::shared_ptr<Graph> copy = graph.copy();
  const auto canInline = [](Node* node) { return jit::tryToGraphFunction(node) != nullptr; };
  // torch inlines only one level of a function that was first used with its optimizer off.
  while (std::ranges::any_of(allNodes(copy->block()), canInline)) jit::Inline(*copy);
  return copy;
}

void restoreNumbers(Graph& graph) {
  static const Names kTakeNumbers{"aten::add", "aten::add_", "aten::div", "aten::div_",
                                  "aten::mul", "aten::mul_", "aten::sub", "aten::sub_"};
  for (Node* node : allNodes(graph.block())) {
    if (!kTakeNumbers.contains(nameOf(node)) || node->inputs().size() < 2 ||
        !isTensor(node->input(0)) || argument(node, "out") != nullptr)
      continue;
    const auto number = constantTensor(node->input(1));
    if (number && number->dim() == 0 && number->scalar_type() == c10::kDouble)
      node->replaceInput(1, Builder(node).constant(number->item<double>()));
  }
}

std::shared_ptr<Graph> asTorchRunsIt(Graph& graph) {
  std::shared_ptr<Graph> copy = inlinedCopy(graph);
  mergeSubmoduleReads(*copy);
  restoreNumbers(*copy);
  // What torch drops cannot raise in the original, and so must not raise here.
  jit::ConstantPropagationImmutableTypes(copy);
  if (jit::autocastEnabled() && std::ranges::any_of(allNodes(copy->block()), boundsAutocastBlock)) {
    jit::Autocast(copy);
    // In TorchScript the block is only a marker for that pass.
    for (Node* node : allNodes(copy->block())) {
      if (!boundsAutocastBlock(node)) continue;
      if (node->kind() == c10::prim::Enter) node->output()->replaceAllUsesWith(node->input());
      node->destroy();
    }
  }
  jit::EliminateDeadCode(copy);
  return copy;
}

}  // namespace recfuse
