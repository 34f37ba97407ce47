// Before:  offsets = scan(lengths.to(a)).to(b)
// After:   offsets = recfuse::offsets(plan, [lengths])
// When:    the scan is FBGEMM's, fb::lengths_to_offsets, or a cumsum of int32 or int64 rows with a
//          zero put in front (scans.cpp). A cast is taken in if its dtype is known and nothing is
//          written in between. One that has other users stays for them.
#include "passes/fusions/offsets/scans.h"

namespace recfuse {

void fuseOffsets(Rewriter& rewriter) {
  rewriter.tryEach([&](Node* node) {
    const auto match = matchScan(node, rewriter, &rewriter.remarks);
    if (!match) return false;
    const Builder here(node);
    const std::string plan = encodePlan(OffsetsPlan{{match->spec}});
    rewriter.replace(match->offsets,
                     here.fused("offsets", plan, {here.tensors(match->lengths)}, 1)[0]);
    rewriter.retire(match->nodes);
    rewriter.remarks.applied(node, "fused {}scan{}", match->spec.castBefore ? "cast + " : "",
                             match->spec.castAfter ? " + cast" : "");
    return true;
  });
}

}  // namespace recfuse
