#include "runtime/engine_choice.h"

#include <fmt/format.h>
#include <torch/csrc/jit/runtime/static/ops.h>

#include <algorithm>

#include "passes/rules/effects.h"

namespace recfuse {
namespace {

// Each gives the interpreter's answer or raises; test/runtime/test_engines.py checks that. Among
// the others, stack garbles a strided input, div drops precision, and diff crashes on an empty one.
const Names kVettedKernels{
    "aten::__getitem__", "aten::add",     "aten::addmm",  "aten::bmm",     "aten::cat",
    "aten::clamp",       "aten::clone",   "aten::dim",    "aten::flatten", "aten::gt",
    "aten::index",       "aten::len",     "aten::linear", "aten::matmul",  "aten::mean",
    "aten::mm",          "aten::mul",     "aten::narrow", "aten::numel",   "aten::permute",
    "aten::relu",        "aten::reshape", "aten::select", "aten::sigmoid", "aten::size",
    "aten::slice",       "aten::softmax", "aten::split",  "aten::squeeze", "aten::sub",
    "aten::sum",         "aten::t",       "aten::tanh",   "aten::to",      "aten::transpose",
    "aten::unsqueeze",   "aten::view"};

bool hasUnvettedKernel(const Node* node) {
  const std::string name(nameOf(node));
  // It looks up a negative dimension before the start of the sizes.
  if (name == "aten::narrow" && constantInt(node->input(1)).value_or(-1) < 0) return true;
  const auto holds = [](const Value* value) { return holdsTensor(value->type()); };
  return !node->kind().is_prim() && !name.starts_with("recfuse::") &&
         !kVettedKernels.contains(name) &&
         (std::ranges::any_of(node->inputs(), holds) ||
          std::ranges::any_of(node->outputs(), holds)) &&
         (jit::SROperatorRegistry()->Has(name) || jit::SRNativeOperatorRegistry()->Has(name));
}

bool isGuard(const Node* node) {
  return node->kind() == c10::prim::If && isOp(node->input()->node(), "recfuse::request_matches");
}

// One branch is empty, and the other raises.
bool isCheck(Node* node) {
  return node->outputs().empty() && std::ranges::all_of(node->blocks(), [](Block* block) {
           return block->nodes().begin() == block->nodes().end() ||
                  block->return_node()->prev()->kind() == c10::prim::RaiseException;
         });
}

bool isUnsettled(Node* node) {
  if (node->kind() == c10::prim::If) return !isGuard(node) && !isCheck(node);
  // Static Runtime moves dict reads ahead of writes, and believes a schema that hides a view. The
  // repair of bad ids is the one write that it is known to get right.
  if (node->kind() == c10::prim::RaiseException || hasTrait(node, kRepairs)) return false;
  return node->kind() == c10::prim::Loop || hasEffect(node) || isPooledPermute(node);
}

}  // namespace

jit::Module fastPathOf(const jit::Module& module) {
  jit::Module copy = module.clone(/*inplace=*/true);
  Graph& graph = *copy.get_method("forward").graph();
  Node* choice = graph.outputs()[0]->node();
  if (!isGuard(choice)) return copy;
  choice->eraseBlock(1);
  Block* block = choice->addBlock();
  const Builder here(block->return_node());
  here.raise("the request misses the guard");
  block->registerOutput(here.op("prim::Uninitialized", {}, choice->output()->type()));
  return copy;
}

std::optional<std::string> objectionToStaticRuntime(const jit::Module& module, bool cautious) {
  const std::vector<Node*> nodes = allNodes(module.get_method("forward").graph()->block());
  size_t values = 0;
  for (const Node* node : nodes) {
    values += node->outputs().size();
    if (node->kind() == c10::prim::Enter) return "Static Runtime refuses `with` blocks";
    if (node->kind() == c10::prim::CallMethod)
      return "Static Runtime refuses calls on TorchBind objects and interfaces";
  }
  if (values > UINT16_MAX)
    return fmt::format("the graph has {} values, and Static Runtime takes {}", values, UINT16_MAX);
  if (!cautious) return std::nullopt;
  if (std::ranges::any_of(nodes, isUnsettled))
    return "the model has state, writes, branches or loops, which Static Runtime does not always "
           "run as the interpreter does";
  if (const auto found = std::ranges::find_if(nodes, hasUnvettedKernel); found != nodes.end())
    return fmt::format("Static Runtime's kernel for {} is not known to give the same answers",
                       nameOf(*found));
  return std::nullopt;
}

}  // namespace recfuse
