// Before:  a = recfuse::offsets(p, [x]);  ...;  b = recfuse::offsets(q, [y])
// After:   a, b = recfuse::offsets(pq, [x, y])   # one call, and one launch on a GPU
// When:    y exists at the first scan, or is a few pure steps from values that do, and nothing that
//          the caller could notice happens between the two.
#include <algorithm>

#include "ops/core/fused_op.h"
#include "ops/offsets/scan_plan.h"
#include "passes/fusions/rewriter.h"
#include "passes/rules/effects.h"

namespace recfuse {
namespace {

// Collects, inputs first, the nodes that must move up for `value` to exist before `place`.
bool canReach(Value* value, Node* place, const Aliases& aliases, int stepsLeft,
              std::vector<Node*>& moves) {
  Node* node = value->node();
  if (node->kind() == c10::prim::Param || node->isBefore(place)) return true;
  const bool isPure = node->kind() == c10::prim::Constant ||
                      (isRepeatable(node) && !nameOf(node).starts_with("recfuse::"));
  const bool reachable = stepsLeft > 0 && isPure && aliases.canMove(node, place) &&
                         std::ranges::all_of(node->inputs(), [&](Value* input) {
                           return canReach(input, place, aliases, stepsLeft - 1, moves);
                         });
  if (reachable) moves.push_back(node);
  return reachable;
}

Value* lengthsOf(Node* scan) { return scan->input(1)->node()->input(0); }

void merge(const std::vector<Node*>& scans, Rewriter& rewriter) {
  OffsetsPlan plan;
  std::vector<Value*> lengths;
  for (Node* scan : scans) {
    plan.scans.push_back(planOf<OffsetsPlan>(scan).scans[0]);
    lengths.push_back(lengthsOf(scan));
  }
  const Builder here(scans[0]);
  const auto results =
      here.fused("offsets", encodePlan(plan), {here.tensors(lengths)}, scans.size());
  for (size_t i = 0; i < scans.size(); ++i) rewriter.replace(scans[i]->output(), results[i]);
  rewriter.remarks.applied(scans[0], "grouped {} scans", scans.size());
  rewriter.retire(scans);
}

}  // namespace

void groupOffsets(Rewriter& rewriter) {
  constexpr int kMaxSteps = 4;
  std::vector<std::vector<Node*>> groups;
  for (Node* scan : allNodes(rewriter.graph.block())) {
    if (!isOp(scan, "recfuse::offsets_1")) continue;
    std::vector<Node*> moves;
    const auto group = std::ranges::find_if(groups, [&](const std::vector<Node*>& members) {
      moves.clear();
      return members.size() < kMaxFixedOutputs && rewriter.aliases.canMove(scan, members[0]) &&
             canReach(lengthsOf(scan), members[0], rewriter.aliases, kMaxSteps, moves);
    });
    if (group == groups.end()) {
      groups.push_back({scan});
      continue;
    }
    for (Node* node : moves) {
      if (node->isAfter(group->front())) node->moveBefore(group->front());
    }
    group->push_back(scan);
  }
  for (const std::vector<Node*>& group : groups) {
    if (group.size() > 1) merge(group, rewriter);
  }
}

}  // namespace recfuse
