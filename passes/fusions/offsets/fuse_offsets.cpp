// cast -> scan -> cast becomes recfuse::offsets. A cast that has other users stays for them.
#include "passes/fusions/offsets/scans.h"

namespace recfuse {

void fuseOffsets(PassContext& context) {
  std::vector<Node*> replaced;
  for (Node* node : allNodes(context.graph.block())) {
    const auto match = matchScan(node, context, &context.remarks);
    if (!match) continue;
    const Builder here(node);
    const std::string plan = encodePlan(OffsetsPlan{{match->spec}});
    context.aliases.replace(match->offsets,
                            here.fused("offsets", plan, {here.tensors(match->lengths)}, 1)[0]);
    replaced.insert(replaced.end(), match->nodes.begin(), match->nodes.end());
    context.remarks.applied(node, "fused {}scan{}", match->spec.castBefore ? "cast + " : "",
                            match->spec.castAfter ? " + cast" : "");
  }
  destroyUnused(replaced);
}

}  // namespace recfuse
