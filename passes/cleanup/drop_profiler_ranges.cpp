// Before:  with record_function("name"): body
// After:   body   # which Static Runtime accepts, and fusions can cross
// When:    the block only profiles. Any other `with` stays: its exit must also run when the body
//          raises.
#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>

#include "passes/cleanup/cleanup.h"
#include "passes/ir/inlining.h"
#include "passes/rules/effects.h"

namespace recfuse {
namespace {

bool isProfilerOp(const Node* node) {
  return nameOf(node).starts_with("profiler::_record_function_");
}

bool onlyProfiles(const c10::ClassType& type, const char* methodName) {
  const jit::GraphFunction* method = jit::tryToGraphFunction(type.getMethod(methodName));
  if (method == nullptr) return false;
  const auto graph = inlinedCopy(*method->graph());
  const std::vector<Node*> nodes = allNodes(graph->block());
  return std::ranges::any_of(nodes, isProfilerOp) && std::ranges::all_of(nodes, [](Node* node) {
           const bool storesHandle =
               node->kind() == c10::prim::SetAttr && isProfilerOp(node->input(1)->node());
           // The exit asserts that the range was entered.
           return !hasEffect(node) || isProfilerOp(node) || storesHandle ||
                  node->kind() == c10::prim::RaiseException;
         });
}

// The node and its end, if `node` begins a range that nothing else refers to.
std::vector<Node*> rangeFrom(Node* node) {
  if (isProfilerOp(node) && nameOf(node).find("enter") != std::string_view::npos) {
    Node* end = onlyUser(node->output());
    return end != nullptr && isProfilerOp(end) ? std::vector{end, node} : std::vector<Node*>{};
  }
  const auto type =
      node->kind() == c10::prim::Enter ? node->input()->type()->cast<c10::ClassType>() : nullptr;
  if (!type || node->hasUses() || !onlyProfiles(*type, "__enter__") ||
      !onlyProfiles(*type, "__exit__"))
    return {};
  int depth = 0;
  for (Node* end = node; end != node->owningBlock()->return_node(); end = end->next()) {
    depth += (end->kind() == c10::prim::Enter ? 1 : 0) - (end->kind() == c10::prim::Exit ? 1 : 0);
    if (depth == 0) return {end, node};
  }
  return {};
}

}  // namespace

void dropProfilerRanges(Graph& graph, Remarks& remarks) {
  std::vector<Node*> doomed;
  for (Node* node : allNodes(graph.block())) {
    const std::vector<Node*> range = rangeFrom(node);
    if (!range.empty()) remarks.applied(node, "removed a profiler range");
    if (range.empty() && node->kind() == c10::prim::Enter) {
      remarks.declined(
          node, "a `with` block stays, since it does more than profile; Static Runtime refuses it");
    }
    doomed.insert(doomed.end(), range.begin(), range.end());
  }
  destroyUnused(doomed);
}

}  // namespace recfuse
