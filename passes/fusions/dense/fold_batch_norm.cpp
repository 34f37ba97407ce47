// Before:  y = batch_norm(linear(x, w, b), gamma, beta, mean, var)
// After:   y = linear(x, w * scale, (b - mean) * scale + beta)   # computed ahead
// When:    no row program took the two, as on a GPU or in float64. The layer's result is a matrix
//          that nothing else uses, and all the weights are fixed and not in half precision.
#include "passes/fusions/fusions.h"

namespace recfuse {
namespace {

struct CannotCompute : std::exception {};

class NormFolder {
 public:
  explicit NormFolder(Recipes& recipes) : recipes_(recipes) {}

  // The layer's new weight and bias.
  std::pair<at::Tensor, at::Tensor> fold(Node* layer, Node* norm) {
    const auto fixed = [](Value* weight) { return *constantTensor(weight); };
    const IValue epsilon = *jit::toIValue(argument(norm, "eps"));
    at::Tensor scale =
        run("aten::rsqrt", {run("aten::add", {fixed(argument(norm, "running_var")), epsilon, 1})});
    if (isGiven(argument(norm, "weight")))
      scale = run("aten::mul", {scale, fixed(argument(norm, "weight"))});
    at::Tensor bias = run("aten::neg", {fixed(argument(norm, "running_mean"))});
    if (isGiven(layer->input(2))) bias = run("aten::add", {bias, fixed(layer->input(2)), 1});
    bias = run("aten::mul", {bias, scale});
    if (isGiven(argument(norm, "bias")))
      bias = run("aten::add", {bias, fixed(argument(norm, "bias")), 1});
    const at::Tensor weight =
        run("aten::einsum", {"oi,o->oi", std::vector{fixed(layer->input(1)), scale}, IValue()});
    return {weight, bias};
  }

 private:
  at::Tensor run(const char* op, jit::Stack arguments) {
    const auto result = recipes_.compute(op, std::move(arguments));
    if (!result) throw CannotCompute();
    return *result;
  }

  Recipes& recipes_;
};

bool hasFixedWeights(Node* layer, Node* norm) {
  const auto matrix = constantTensor(layer->input(1));
  if (!matrix || matrix->dim() != 2 || !matrix->is_floating_point() ||
      !isGiven(argument(norm, "running_mean")) || !isGiven(argument(norm, "running_var")) ||
      !jit::toIValue(argument(norm, "eps")))
    return false;
  std::vector<Value*> vectors = norm->inputs().slice(1, 4).vec();
  vectors.push_back(layer->input(2));
  return std::ranges::all_of(vectors, [&](const Value* each) {
    const auto vector = constantTensor(each);
    return isNone(each) || (vector && vector->dtype() == matrix->dtype() &&
                            vector->sizes() == matrix->sizes().slice(0, 1));
  });
}

Value* tensorConstant(const at::Tensor& tensor, Node* before) {
  return Builder(before)
      .node("prim::Constant", {}, {c10::TensorType::get()})
      ->t_(c10::attr::value, tensor)
      ->output();
}

}  // namespace

void foldBatchNorm(Rewriter& rewriter) {
  rewriter.tryEach([&](Node* norm) {
    if (!isOp(norm, "aten::batch_norm") || constantBool(argument(norm, "training")) != false)
      return false;
    Node* layer = norm->input(0)->node();
    if (!hasTrait(layer, kLayer) || onlyUser(layer->output()) != norm ||
        layer->owningBlock() != norm->owningBlock() || !hasFixedWeights(layer, norm))
      return false;
    // torch sums exact products in float32 and rounds once. Folded, each weight would be rounded,
    // which shows where large terms cancel, and a small variance would overflow float16.
    if (constantTensor(layer->input(1))->element_size() < 4) {
      rewriter.remarks.declined(
          norm, "a batch norm stays: folded weights are too coarse in half precision");
      return false;
    }
    if (!rewriter.facts.assumeRank(layer->output(), 2)) {
      rewriter.remarks.declined(norm, "a batch norm stays: its input is not known to be a matrix");
      return false;
    }
    try {
      const auto [weight, bias] = NormFolder(rewriter.recipes).fold(layer, norm);
      layer->replaceInput(1, tensorConstant(weight, layer));
      layer->replaceInput(2, tensorConstant(bias, layer));
    } catch (const CannotCompute&) {
      rewriter.remarks.declined(norm,
                                "a batch norm stays: folded weights could not follow an update");
      return false;
    }
    rewriter.replace(norm->output(), layer->output());
    rewriter.remarks.applied(norm, "folded a batch norm into its layer");
    rewriter.retire(norm);
    return true;
  });
}

}  // namespace recfuse
