// Before:  topk(x @ (items / norms).t())
// After:   topk((x @ items.t()) / norms.t())
// When:    the quotient would be computed ahead from weights, as a second table. The norms are
// those
//          of the items, so where one is 0, both forms give NaN.
#include <algorithm>

#include "passes/fusions/fusions.h"

namespace recfuse {
namespace {

bool leadsToTopK(const Value* scores, int depthLeft = 8) {
  return depthLeft > 0 && std::ranges::any_of(scores->uses(), [&](const jit::Use& use) {
           return isOp(use.user, "aten::topk") ||
                  (use.user->kind().is_aten() && !use.user->outputs().empty() &&
                   isTensor(use.user->output(0)) &&
                   leadsToTopK(use.user->output(0), depthLeft - 1));
         });
}

// The matrix with a row for each item, if the weights are its transpose. Else undefined.
at::Tensor transposedBy(const at::Tensor& weights, const Recipes& recipes) {
  for (const char* op :
       {"aten::t", "aten::transpose", "aten::numpy_T", "aten::mT", "aten::permute"}) {
    const auto arguments = recipes.argumentsOf(weights, op);
    if (!arguments.empty() && arguments[0].toTensor().t().is_set_to(weights))
      return arguments[0].toTensor();
  }
  return {};
}

bool isNormOf(const at::Tensor& norms, const at::Tensor& items, const Recipes& recipes) {
  for (const char* op :
       {"aten::linalg_vector_norm", "aten::linalg_norm", "aten::norm", "aten::frobenius_norm"}) {
    const auto arguments = recipes.argumentsOf(norms, op);
    if (!arguments.empty()) return arguments[0].toTensor().is_same(items);
  }
  for (const char* op : {"aten::add", "aten::clamp", "aten::clamp_min", "aten::expand",
                         "aten::expand_as", "aten::unsqueeze"}) {
    const auto arguments = recipes.argumentsOf(norms, op);
    if (!arguments.empty()) return isNormOf(arguments[0].toTensor(), items, recipes);
  }
  return false;
}

bool divideScores(Node* node, Rewriter& rewriter) {
  const bool isLayer = hasTrait(node, kLayer) && isNone(node->input(2));
  if (!isLayer && !isOp(node, "aten::matmul") && !isOp(node, "aten::mm")) return false;
  const auto weights = constantTensor(node->input(1));
  if (!weights || weights->dim() != 2 || weights->scalar_type() != c10::kFloat ||
      !leadsToTopK(node->output()))
    return false;
  const at::Tensor scaled = isLayer ? *weights : transposedBy(*weights, rewriter.recipes);
  const auto operands = scaled.defined() ? rewriter.recipes.argumentsOf(scaled, "aten::div")
                                         : c10::ArrayRef<IValue>();
  if (operands.size() != 2 || !operands[0].isTensor() || !operands[1].isTensor()) return false;
  const at::Tensor& items = operands[0].toTensor();
  const at::Tensor& norms = operands[1].toTensor();
  if (items.sizes() != scaled.sizes() || items.dtype() != scaled.dtype() ||
      norms.dtype() != scaled.dtype() || norms.dim() != 2 ||
      (norms.size(1) != 1 && norms.stride(1) != 0) || !isNormOf(norms, items, rewriter.recipes))
    return false;
  const auto divisors = rewriter.recipes.compute("aten::select", {norms, 1, 0});
  if (!divisors || (isOp(node, "aten::mm") && !rewriter.facts.assumeRank(node->input(0), 2)))
    return false;
  const Builder here(node);
  Value* dots =
      here.op("aten::linear", {node->input(0), here.constant(items), here.constant(IValue())},
              c10::TensorType::get());
  rewriter.replace(node->output(),
                   here.op("aten::div", {dots, here.constant(*divisors)}, c10::TensorType::get()));
  rewriter.remarks.applied(node, "the scores of {} items are divided in their place",
                           items.size(0));
  rewriter.retire(node);
  return true;
}

}  // namespace

void exposeItems(Rewriter& rewriter) {
  if (!rewriter.settings.makesRowPrograms()) return;
  rewriter.tryEach([&](Node* node) {
    if (!divideScores(node, rewriter)) return false;
    rewriter.facts.assumptions().assumeDevice();
    return true;
  });
}

}  // namespace recfuse
