// Before:  values, lengths = fb::gather_ranges(data, fb::clip_ranges(ranges, n))
//          offsets = scan(lengths);  wide = lengths.to(dtype)
// After:   values, wide, offsets = recfuse::gather_ranges(plan, data, ranges, n)
// When:    always. The clip, the cast and the scan are each taken in if they are there, and nothing
//          is written between them and the gather.
#include "ops/core/tensors.h"
#include "ops/jagged/jagged_plan.h"
#include "passes/fusions/offsets/scans.h"

namespace recfuse {
namespace {

void fuse(Node* gather, Rewriter& rewriter) {
  const Builder here(gather);
  Value* ranges = gather->input(1);
  Value* maxLength = here.constant(IValue());
  if (Node* clip = ranges->node(); isOp(clip, "fb::clip_ranges")) {
    if (rewriter.aliases.canMove(clip, gather) &&
        rewriter.aliases.isUnchangedBetween(ranges, clip, gather)) {
      ranges = clip->input(0);
      maxLength = clip->input(1);
      rewriter.retire(clip);
    } else {
      rewriter.remarks.declined(clip,
                                "a clip stays: something is written between it and its gather");
    }
  }
  RangesPlan plan;
  std::vector<Value*> old = gather->outputs().vec();
  if (const auto scan = findScanOf(old[1], gather, rewriter)) {
    plan.offsets = scan->spec;
    old.push_back(scan->offsets);
    rewriter.retire(scan->nodes);
  }
  Node* cast = onlyUser(old[1]);
  if (cast != nullptr && cast->input(0) == old[1] && cast->owningBlock() == gather->owningBlock()) {
    plan.lengthsCast = rewriter.facts.settledCast(cast);
    if (plan.lengthsCast) {
      old[1] = cast->output();
      rewriter.retire(cast);
    }
  }
  const auto results = here.fused("gather_ranges", encodePlan(plan),
                                  {gather->input(0), ranges, maxLength}, old.size());
  rewriter.replace(old, results);
  rewriter.retire(gather);
  rewriter.remarks.applied(gather, "fused {}gather{}{}", isNone(maxLength) ? "" : "clip + ",
                           plan.lengthsCast ? " + cast" : "", plan.offsets ? " + scan" : "");
}

}  // namespace

void fuseRanges(Rewriter& rewriter) {
  rewriter.tryEach([&](Node* node) {
    if (!isOp(node, "fb::gather_ranges")) return false;
    fuse(node, rewriter);
    return true;
  });
}

}  // namespace recfuse
