// Before:  a = recfuse::offsets(p, [x]);  ...;  b = recfuse::offsets(q, [y])
// After:   a, b = recfuse::offsets(pq, [x, y])   # one call, and one launch on a GPU
// When:    y exists at the first scan, or is a few pure steps from values that do, and nothing that
//          the caller could notice happens between the two.
#include "ops/core/fused_op.h"
#include "ops/offsets/scan_plan.h"
#include "passes/fusions/independent_groups.h"

namespace recfuse {
namespace {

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
  std::vector<GroupMember> scans;
  for (Node* scan : allNodes(rewriter.graph.block())) {
    if (isOp(scan, "recfuse::offsets_1")) scans.push_back({scan, {lengthsOf(scan)}});
  }
  for (const auto& group : groupIndependent(std::move(scans), kMaxFixedOutputs, rewriter.aliases)) {
    if (group.size() > 1)
      merge(c10::fmap(group, [](const GroupMember& scan) { return scan.node; }), rewriter);
  }
}

}  // namespace recfuse
