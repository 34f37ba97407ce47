// Before:  x.size()[k]
// After:   x.size(k)   # a row program holds no list of unknown length
// When:    k is a constant, and nothing changes the list.
#include "passes/fusions/fusions.h"

namespace recfuse {

void exposeSizes(Rewriter& rewriter) {
  if (!rewriter.settings.makesRowPrograms()) return;
  rewriter.tryEach([&](Node* node) {
    Node* sizes = node->kind() == c10::aten::__getitem__ && constantInt(node->input(1))
                      ? makerOfList(node->input(0), node)
                      : nullptr;
    if (sizes == nullptr || !isOp(sizes, "aten::size") ||
        rewriter.aliases.isReshaped(sizes->input(0)))
      return false;
    const Builder here(node);
    rewriter.replace(node->output(),
                     here.op("aten::size", {sizes->input(0), node->input(1)}, c10::IntType::get()));
    rewriter.retire({node, sizes});
    return true;
  });
}

}  // namespace recfuse
