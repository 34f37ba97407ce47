#include "runtime/engine_choice.h"

#include <fmt/format.h>

#include <algorithm>

#include "passes/analysis/effects.h"
#include "passes/analysis/facts.h"

namespace recfuse {
namespace {

constexpr const char* kWholeModel = "recfuse_whole_model";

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
  if (isOp(node, "recfuse::call_method")) return !node->input(0)->type()->is_module();
  if (node->kind() == c10::prim::If) return !isGuard(node) && !isCheck(node);
  // Static Runtime moves dict reads ahead of writes, and believes a schema that hides a view. The
  // repair of bad ids is the one write that it is known to get right.
  if (node->kind() == c10::prim::RaiseException || isOp(node, "fbgemm::bounds_check_indices"))
    return false;
  return node->kind() == c10::prim::Loop || hasEffect(node) || isPooledPermute(node);
}

}  // namespace

jit::Module fastPathOf(const jit::Module& module) {
  jit::Module copy = module.clone(/*inplace=*/true);
  Graph& graph = *copy.get_method("forward").graph();
  Node* choice = graph.outputs()[0]->node();
  if (!isGuard(choice)) return copy;
  // Not as a submodule, which a StaticModule would copy.
  copy.register_attribute(kWholeModel, c10::TupleType::create({module.type()}),
                          c10::ivalue::Tuple::create(module._ivalue()));
  choice->eraseBlock(1);
  Block* block = choice->addBlock();
  const Builder here(block->return_node());
  Value* holder =
      here.op("prim::GetAttr", graph.inputs()[0], copy.type()->getAttribute(kWholeModel));
  holder->node()->s_(c10::attr::name, kWholeModel);
  Value* whole = here.op("prim::TupleIndex", {holder, here.constant(0)}, module.type());
  block->registerOutput(
      here.callMethod(whole, "forward", graph.inputs().slice(1), choice->output()->type()));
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
  if (cautious && std::ranges::any_of(nodes, isUnsettled))
    return "the model has state, writes, branches or loops, which Static Runtime does not always "
           "run as the interpreter does";
  return std::nullopt;
}

}  // namespace recfuse
