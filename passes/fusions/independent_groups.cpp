#include "passes/fusions/independent_groups.h"

#include <algorithm>

#include "passes/rules/effects.h"

namespace recfuse {
namespace {

// Collects, inputs first, the nodes that must move up for `value` to exist before `place`.
// The `fixed` nodes are the members, whose results appear only where their groups are.
bool canReach(Value* value, Node* place, const Aliases& aliases,
              const std::unordered_set<Node*>& fixed, int stepsLeft, std::vector<Node*>& moves) {
  Node* node = value->node();
  if (node->kind() == c10::prim::Param || node->isBefore(place)) return true;
  const bool isPure = node->kind() == c10::prim::Constant ||
                      (isRepeatable(node) && !nameOf(node).starts_with("recfuse::"));
  const bool reachable = stepsLeft > 0 && isPure && !fixed.contains(node) &&
                         aliases.canMove(node, place) &&
                         std::ranges::all_of(node->inputs(), [&](Value* input) {
                           return canReach(input, place, aliases, fixed, stepsLeft - 1, moves);
                         });
  if (reachable) moves.push_back(node);
  return reachable;
}

}  // namespace

std::vector<std::vector<GroupMember>> groupIndependent(std::vector<GroupMember> members,
                                                       size_t maxSize, const Aliases& aliases) {
  constexpr int kMaxSteps = 4;
  std::unordered_set<Node*> fixed;
  for (const GroupMember& member : members) fixed.insert(member.node);
  std::vector<std::vector<GroupMember>> groups;
  for (GroupMember& member : members) {
    std::vector<Node*> moves;
    const auto group = std::ranges::find_if(groups, [&](const std::vector<GroupMember>& others) {
      moves.clear();
      Node* place = others[0].node;
      return others.size() < maxSize && aliases.canMove(member.node, place) &&
             std::ranges::all_of(
                 member.needs,
                 [&](Value* value) {
                   return canReach(value, place, aliases, fixed, kMaxSteps, moves);
                 });
    });
    if (group == groups.end()) {
      groups.push_back({std::move(member)});
      continue;
    }
    for (Node* node : moves) {
      if (node->isAfter(group->front().node)) node->moveBefore(group->front().node);
    }
    group->push_back(std::move(member));
  }
  return groups;
}

}  // namespace recfuse
