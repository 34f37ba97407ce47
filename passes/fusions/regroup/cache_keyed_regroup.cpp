// FBGEMM's regrouping by keys that only the request knows becomes recfuse::regroup_by_keys, which
// keeps a plan for each set of keys that it has seen.
#include <algorithm>

#include "passes/fusions/regroup/regroupings.h"

namespace recfuse {

void cacheKeyedRegroup(PassContext& context) {
  std::vector<Node*> replaced;
  for (Node* node : allNodes(context.graph.block())) {
    Node* planner = keysPlannerOf(node);
    if (planner == nullptr) continue;
    if (!context.aliases.canMove(planner, node)) {
      context.remarks.declined(
          node, "a regrouping stays: something is written between its plan and its use");
      continue;
    }
    const std::vector arguments{node->input(0), planner->input(1), planner->input(2),
                                planner->input(3)};
    context.aliases.replace(node->output(), Builder(node).op("recfuse::regroup_by_keys", arguments,
                                                             node->output()->type()));
    context.remarks.applied(node, "a regrouping by run-time keys now caches its plan");
    replaced.insert(replaced.end(), {planner, node});
  }
  destroyUnused(replaced);
}

}  // namespace recfuse
