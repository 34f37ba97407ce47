#include "runtime/engine_choice.h"

#include <fmt/format.h>

#include <algorithm>

#include "passes/ir/remarks.h"
#include "passes/rules/effects.h"
#include "runtime/fast_path.h"
#include "runtime/vetted_kernels.h"

namespace recfuse {
namespace {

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

// Its planner reads the storage of tensors that have none.
bool isForOtherLayouts(const Node* node) {
  const auto mentions = [&](const char* word) {
    return nameOf(node).find(word) != std::string::npos;
  };
  return mentions("mkldnn") ||
         (node->kind().is_aten() && (mentions("sparse") || mentions("nested")));
}

std::string placeOf(const Node* node) {
  Remarks remarks;
  remarks.declined(node, "");
  const std::string& location = remarks.all()[0].location;
  return location.empty() || location.starts_with('<') ? "" : " at " + location;
}

}  // namespace

std::optional<std::string> objectionToStaticRuntime(Graph& graph, bool cautious) {
  const std::vector<Node*> nodes = allNodes(graph.block());
  size_t values = 0;
  for (const Node* node : nodes) {
    values += node->outputs().size();
    if (node->kind() == c10::prim::Enter)
      return "Static Runtime refuses `with` blocks, as in prim::Enter" + placeOf(node);
    if (isForOtherLayouts(node))
      return fmt::format("Static Runtime takes only dense tensors, unlike {}{}", nameOf(node),
                         placeOf(node));
    if (node->kind() == c10::prim::CallMethod) {
      return "Static Runtime refuses calls on TorchBind objects and interfaces, as in "
             "prim::CallMethod" +
             placeOf(node);
    }
  }
  if (values > UINT16_MAX)
    return fmt::format("the graph has {} values, and Static Runtime takes {}", values, UINT16_MAX);
  if (!cautious) return std::nullopt;
  if (const auto found = std::ranges::find_if(nodes, isUnsettled); found != nodes.end()) {
    return fmt::format(
        "{}{} is state, a write, a branch or a loop, which Static Runtime does not always run as "
        "the "
        "interpreter does",
        nameOf(*found), placeOf(*found));
  }
  if (const auto found = std::ranges::find_if(nodes, hasUnvettedKernel); found != nodes.end())
    return fmt::format("Static Runtime's kernel for {}{} is not known to give the same answers",
                       overloadOf(*found), placeOf(*found));
  return std::nullopt;
}

}  // namespace recfuse
