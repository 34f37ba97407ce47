// Before:  p = fbgemm::kt_regroup_arguments(keys, widths, groups)
//          out = fbgemm::permute_multi_embedding(inputs, p)   # or fbgemm::regroup_keyed_tensor
// After:   out = recfuse::regroup_by_keys(inputs, keys, widths, groups)
// When:    fuse_regroup left it, since only the request knows the keys; nothing else uses p; and
//          nothing is written in between. The op keeps a plan for each set of keys that it sees.

#include "passes/fusions/regroup/regroupings.h"

namespace recfuse {

void cacheKeyedRegroup(Rewriter& rewriter) {
  rewriter.tryEach([&](Node* node) {
    Node* planner = keysPlannerOf(node);
    if (planner == nullptr) return false;
    if (!rewriter.aliases.canMove(planner, node)) {
      rewriter.remarks.declined(
          node, "a regrouping stays: something is written between its plan and its use");
      return false;
    }
    const std::vector arguments{node->input(0), planner->input(1), planner->input(2),
                                planner->input(3)};
    rewriter.replace(node->output(), Builder(node).op("recfuse::regroup_by_keys", arguments,
                                                      node->output()->type()));
    rewriter.remarks.applied(node, "a regrouping by run-time keys now caches its plan");
    rewriter.retire({planner, node});
    return true;
  });
}

}  // namespace recfuse
