#include "passes/fusions/rewriter.h"

namespace recfuse {

void Rewriter::tryEach(const std::function<bool(Node*)>& rewrite) {
  for (Node* node : allNodes(graph.block())) {
    if (!isRetired(node)) facts.tentatively([&] { return rewrite(node); });
  }
}

void Rewriter::replace(c10::ArrayRef<Value*> old, c10::ArrayRef<Value*> fresh) {
  TORCH_INTERNAL_ASSERT(old.size() == fresh.size());
  for (size_t i = 0; i < old.size(); ++i) aliases_.replace(old[i], fresh[i]);
}

void Rewriter::finish() {
  destroyUnused({retired_.begin(), retired_.end()});
  retired_.clear();
  facts.forgetDtypes();
}

}  // namespace recfuse
