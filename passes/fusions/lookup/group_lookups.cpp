// Before:  a = embedding(t1, x[:, 0].long());  ...;  b = embedding_bag(t2, ids, offsets, mode=max)
// After:   a, b = recfuse::grouped_lookups(plan, tables, [x[:, 0], ids, offsets])   # one launch
// When:    this is the path for a GPU, each table is a constant, and the ids can all be had at the
//          first lookup, with nothing written in between.
#include <algorithm>

#include "ops/lookup/group_plan.h"
#include "passes/fusions/independent_groups.h"
#include "passes/fusions/regroup/regroupings.h"

namespace recfuse {
namespace {

// The cast to int64 that makes the ids, if the op can do it instead. Else null.
Node* castOfIds(Node* lookup, const Aliases& aliases) {
  Node* cast = lookup->input(1)->node();
  const bool onlyCasts = isOp(cast, "aten::to") && argument(cast, "device") == nullptr &&
                         constantInt(argument(cast, "dtype")) == static_cast<int64_t>(c10::kLong);
  return onlyCasts && !aliases.isWritten(cast->input(0)) && !aliases.isWritten(cast->output()) &&
                 !aliases.isReshaped(cast->input(0)) && !aliases.isReshaped(cast->output()) &&
                 aliases.canMove(cast, lookup)
             ? cast
             : nullptr;
}

// All but its table and its ids.
std::optional<GroupedLookup> describe(Node* lookup) {
  if (isOp(lookup, "aten::embedding")) return GroupedLookup{};
  const int64_t mode = constantInt(argument(lookup, "mode")).value_or(-1);
  const auto hasLast = constantBool(argument(lookup, "include_last_offset"));
  const Value* weights = argument(lookup, "per_sample_weights");
  const Value* padding = argument(lookup, "padding_idx");
  const auto paddingId = isGiven(padding) ? constantInt(padding) : std::nullopt;
  if (mode < 0 || mode > 2 || !hasLast || (isGiven(weights) && (!isTensor(weights) || mode != 0)) ||
      (isGiven(padding) && !(paddingId >= 0 && paddingId <= kMaxPlanValue)) ||
      std::ranges::any_of(lookup->outputs().slice(1), &Value::hasUses))
    return std::nullopt;
  return GroupedLookup{.pooling = static_cast<Pooling>(mode),
                       .includesLastOffset = *hasLast,
                       .weighted = isGiven(weights),
                       .paddingId = paddingId};
}

void mergeLookups(const std::vector<GroupMember>& group, Rewriter& rewriter) {
  LookupGroupPlan plan;
  std::vector<Value*> inputs;
  for (const auto& [node, needs] : group) {
    const at::Tensor table = *constantTensor(node->input(0));
    GroupedLookup& lookup = plan.lookups.emplace_back(*describe(node));
    lookup.table = rewriter.constants.indexOf(table);
    lookup.castsIds = needs[0] != node->input(1);
    lookup.name = rewriter.state.nameOfTensor(table);
    if (lookup.castsIds) rewriter.retire(node->input(1)->node());
    inputs.insert(inputs.end(), needs.begin(), needs.end());
  }
  Value* tables = ConstantPool::listIn(rewriter.graph);
  const Builder here(group[0].node);
  const auto results =
      here.fused("grouped_lookups", encodePlan(plan), {tables, here.tensors(inputs)}, group.size());
  for (size_t i = 0; i < group.size(); ++i) {
    rewriter.replace(group[i].node->output(0), results[i]);
    rewriter.retire(group[i].node);
  }
  rewriter.remarks.applied(group[0].node, "grouped {} lookups", group.size());
}

}  // namespace

void groupLookups(Rewriter& rewriter) {
  if (rewriter.settings.device != DeviceRule::Cuda) return;
  std::vector<GroupMember> lookups;
  for (Node* node : allNodes(rewriter.graph.block())) {
    if (node->outputs().empty() || lookupBehind(node->output(0)) != node) continue;
    const auto lookup = describe(node);
    if (!lookup || !constantTensor(node->input(0))) continue;
    Node* cast = castOfIds(node, rewriter.aliases);
    std::vector<Value*> needs{cast != nullptr ? cast->input(0) : node->input(1)};
    if (lookup->pooling != Pooling::None) needs.push_back(node->input(2));
    if (lookup->weighted) needs.push_back(argument(node, "per_sample_weights"));
    lookups.push_back({node, std::move(needs)});
  }
  for (const auto& group : groupIndependent(std::move(lookups), kMaxPlanItems, rewriter.aliases))
    mergeLookups(group, rewriter);
}

}  // namespace recfuse
