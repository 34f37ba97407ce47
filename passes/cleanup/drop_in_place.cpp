// Before:  y = relu_(x)
// After:   y = relu(x)   # so that Static Runtime can take the model
// When:    x is a temporary, of which there is no view, and the two forms accept the same dtypes.
#include "passes/analysis/writes.h"
#include "passes/cleanup/cleanup.h"

namespace recfuse {
namespace {

bool isFloat(Value* tensor, Facts& facts) {
  Node* maker = tensor->node();
  if (hasTrait(maker, kNeedsFloats)) return true;
  const auto dtype = facts.knownDtype(hasTrait(maker, kLayer) ? maker->input(1) : tensor);
  return dtype && c10::isFloatingType(*dtype);
}

}  // namespace

void dropInPlace(Rewriter& rewriter) {
  rewriter.tryEach([&](Node* node) {
    const std::string_view name = nameOf(node);
    if (!hasTrait(node, kHasPlainForm) &&
        !(hasTrait(node, kHasPlainFormForFloats) && isFloat(node->input(0), rewriter.facts)))
      return false;
    Value* target = node->input(0);
    if (!isUnseenTemporary(target, node, rewriter.aliases)) return false;
    Value* result =
        Builder(node).op(name.substr(0, name.size() - 1), node->inputs(), target->type());
    target->replaceAllUsesAfterNodeWith(node, result);
    rewriter.replace(node->output(), result);
    rewriter.remarks.applied(node, "{} no longer works in place", name);
    rewriter.retire(node);
    return true;
  });
}

}  // namespace recfuse
