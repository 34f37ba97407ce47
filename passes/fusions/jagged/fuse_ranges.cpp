// fb::clip_ranges -> fb::gather_ranges -> cast -> scan becomes recfuse::gather_ranges.
#include "ops/core/tensors.h"
#include "ops/jagged/jagged_plan.h"
#include "passes/fusions/offsets/scans.h"

namespace recfuse {
namespace {

void fuse(Node* gather, PassContext& context, std::vector<Node*>& replaced) {
  const Builder here(gather);
  Value* ranges = gather->input(1);
  Value* maxLength = here.constant(IValue());
  if (Node* clip = ranges->node(); isOp(clip, "fb::clip_ranges")) {
    if (context.aliases.canMove(clip, gather) &&
        context.aliases.isUnchangedBetween(ranges, clip, gather)) {
      ranges = clip->input(0);
      maxLength = clip->input(1);
      replaced.push_back(clip);
    } else {
      context.remarks.declined(clip,
                               "a clip stays: something is written between it and its gather");
    }
  }
  RangesPlan plan;
  std::vector<Value*> old = gather->outputs().vec();
  if (const auto scan = findScanOf(old[1], gather, context)) {
    plan.offsets = scan->spec;
    old.push_back(scan->offsets);
    replaced.insert(replaced.end(), scan->nodes.begin(), scan->nodes.end());
  }
  Node* cast = onlyUser(old[1]);
  if (cast != nullptr && cast->input(0) == old[1] && cast->owningBlock() == gather->owningBlock()) {
    plan.lengthsCast = context.facts.settledCast(cast);
    if (plan.lengthsCast) old[1] = replaced.emplace_back(cast)->output();
  }
  const auto results = here.fused("gather_ranges", encodePlan(plan),
                                  {gather->input(0), ranges, maxLength}, old.size());
  for (size_t i = 0; i < old.size(); ++i) context.aliases.replace(old[i], results[i]);
  replaced.push_back(gather);
  context.remarks.applied(gather, "fused {}gather{}{}", isNone(maxLength) ? "" : "clip + ",
                          plan.lengthsCast ? " + cast" : "", plan.offsets ? " + scan" : "");
}

}  // namespace

void fuseRanges(PassContext& context) {
  std::vector<Node*> replaced;
  for (Node* node : allNodes(context.graph.block())) {
    if (isOp(node, "fb::gather_ranges")) fuse(node, context, replaced);
  }
  destroyUnused(replaced);
}

}  // namespace recfuse
