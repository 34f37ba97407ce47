// Sums, maxima, and the normalizations that are made of them.
#include <numeric>

#include "ops/rows/import/layers.h"

namespace recfuse::rows {
namespace {

using Dimensions = std::vector<int64_t>;

Extent extentOver(const View& view, const Dimensions& dimensions) {
  Extent all;
  for (const int64_t i : dimensions) all.append(view.sizes[i]);
  return all;
}

View sizeOver(const Call& call, const View& view, const Dimensions& dimensions) {
  return call.to.converted(call.to.valueOfSize(extentOver(view, dimensions)), Number::F32);
}

View sumOver(const Call& call, const View& view, const Dimensions& dimensions) {
  call.to.rounds();
  return call.to.reduced(Operation::Add, view, dimensions);
}

View meanOver(const Call& call, const View& view, const Dimensions& dimensions) {
  return call.map(Operation::Div, sumOver(call, view, dimensions),
                  sizeOver(call, view, dimensions));
}

// Floats count a mask exactly, as far as they hold each integer.
View countOver(const Call& call, const View& view, const Dimensions& dimensions) {
  call.to.sizes.restrict(call.to.sizes.product(extentOver(view, dimensions)), {.most = 1 << 24});
  return call.to.reduced(Operation::Add, view, dimensions);
}

using Reduce = View (*)(const Call& call, const View& view, const Dimensions& dimensions);

OpRow reduction(Reduce reduce) {
  return {[=](Call& call) {
    const bool counts =
        reduce == sumOver && call[0].dtype() == c10::kBool && call.dtype() == c10::kLong;
    View view = counts ? call.to.operand(call[0], c10::kBool) : call.floats(call[0]);
    Dimensions dimensions = call.dimensions("dim", view.rank());
    std::ranges::sort(dimensions);
    view = (counts ? countOver : reduce)(call, view, dimensions);
    for (; view.rank() > call.result().dim(); dimensions.pop_back())
      view = call.to.squeezed(view, dimensions.back());
    return view;
  }};
}

template <Operation Kind>
View extremeOver(const Call& call, const View& view, const Dimensions& dimensions) {
  // Of two zeros, torch may keep the other.
  call.to.rounds();
  return call.to.reduced(Kind, view, dimensions);
}

template <Operation Kind>
Results importExtreme(Call& call) {
  if (call.given("other") == nullptr) return reduction(extremeOver<Kind>).import(call);
  return findOpRow(Kind == Operation::Max ? "aten::maximum" : "aten::minimum")->import(call);
}

View normOver(const Call& call, const View& view, const Dimensions& dimensions) {
  require(call.setting(call.given("ord") != nullptr ? "ord" : "p", 2) == 2,
          "it is no Euclidean norm");
  return call.map(Operation::Sqrt, sumOver(call, call.map(Operation::Mul, view, view), dimensions));
}

// Over two dimensions, an order of 2 would ask for a singular value.
Results importLinalgNorm(Call& call) {
  require(
      call.given("ord") == nullptr || call.dimensions("dim", call[0].tensor().dim()).size() == 1,
      "it is no Euclidean norm");
  return reduction(normOver).import(call);
}

View varianceOver(const Call& call, const View& view, const Dimensions& dimensions) {
  const double less =
      call.setting(call.given("unbiased") != nullptr ? "unbiased" : "correction", 1);
  require(less == 0 || less == 1, "its correction is neither 0 nor 1");
  // The second mean takes out the rounding of the first, which a small spread would magnify.
  const View nearly = call.map(Operation::Sub, view, meanOver(call, view, dimensions));
  const View centred = call.map(Operation::Sub, nearly, meanOver(call, nearly, dimensions));
  const View count = call.map(Operation::Sub, sizeOver(call, view, dimensions), less);
  return call.map(Operation::Div,
                  sumOver(call, call.map(Operation::Mul, centred, centred), dimensions),
                  call.map(Operation::Max, count, 0.0));
}

View deviationOver(const Call& call, const View& view, const Dimensions& dimensions) {
  return call.map(Operation::Sqrt, varianceOver(call, view, dimensions));
}

template <op::Softmax::Kind Kind>
Results importSoftmax(Call& call) {
  const View view = call.floats(call[0]);
  return softmaxOf(call, view, call.dimension("dim", view.rank()), Kind);
}

Results importLayerNorm(Call& call) {
  const View view = call.floats(call[0]);
  const std::vector<Extent> shape = call.sizes(1);
  for (size_t i = 0; i < shape.size(); ++i)
    call.to.sizes.equate(view.sizes[view.rank() - shape.size() + i], shape[i]);
  return layerNormOf(call, view, std::ssize(shape), call.setting("eps"), call.given("weight"),
                     call.given("bias"));
}

template <bool Any>
Results importAnyOrAll(Call& call) {
  require(
      call[0].dtype() == c10::kBool && call.given("dim") != nullptr && call.constant("dim").isInt(),
      "it tests no bools along one dimension");
  View view = call.to.operand(call[0], c10::kBool);
  const int64_t dimension = call.dimension("dim", view.rank());
  view = countOver(call, Any ? view : call.map(Operation::Equal, view, 0.0), {dimension});
  view = call.map(Any ? Operation::Unequal : Operation::Equal, view, 0.0);
  return view.rank() > call.result().dim() ? call.to.squeezed(view, dimension) : view;
}

Results importCosine(Call& call) {
  // There, torch's own steps overflow, and its eps is 0.
  if (call.dtype() == c10::kHalf) throw computesIn(c10::kHalf);
  std::array both{call.floats(call[0]), call.floats(call[1])};
  const std::vector<Extent> common = call.to.align(both);
  const Dimensions dimensions = call.dimensions("dim", both[0].rank());
  for (View& view : both) {
    view = call.to.expanded(view, common);
    view =
        call.map(Operation::Div, view,
                 call.map(Operation::Max, normOver(call, view, dimensions), call.setting("eps")));
  }
  return call.to.squeezed(sumOver(call, call.map(Operation::Mul, both[0], both[1]), dimensions),
                          dimensions[0]);
}

Results importBatchNorm(Call& call) {
  call.to.rounds();
  require(!call.constant("training").toBool() && call[0].tensor().dim() > 1, kMixesRows);
  const auto sourceOf = [&](const char* name) {
    const Tracked* part = call.given(name);
    require(part == nullptr || (call.to.packable(*part) && part->tensor().dim() == 1),
            "its statistics are not fixed weights");
    return part != nullptr ? *call.to.packable(*part) : kNone;
  };
  const Statistics statistics{sourceOf("weight"), sourceOf("bias"), sourceOf("running_mean"),
                              sourceOf("running_var"), call.setting("eps")};
  View view = call.to.merged(call.floats(call[0]), 1);
  call.to.sizes.fix(view.sizes[1][0]);
  const int64_t last = view.rank() - 1;
  view = call.to.transposed(view, 1, last);
  return call.to.transposed(
      call.to.add(op::BatchNorm{statistics}, {view.value}, Number::F32, view.sizes), 1, last);
}

const OpRows kReductionRows{
    {{"sum"}, reduction(sumOver)},
    {{"mean"}, reduction(meanOver)},
    {{"amax"}, reduction(extremeOver<Operation::Max>)},
    {{"amin"}, reduction(extremeOver<Operation::Min>)},
    {{"max"}, {importExtreme<Operation::Max>}},
    {{"min"}, {importExtreme<Operation::Min>}},
    {{"linalg_vector_norm", "norm", "frobenius_norm"}, reduction(normOver)},
    {{"linalg_norm"}, {importLinalgNorm}},
    {{"var"}, reduction(varianceOver)},
    {{"std"}, reduction(deviationOver)},
    {{"any"}, {importAnyOrAll<true>}},
    {{"all"}, {importAnyOrAll<false>}},
    {{"softmax"}, {importSoftmax<op::Softmax::Kind::Plain>}},
    {{"log_softmax"}, {importSoftmax<op::Softmax::Kind::Log>}},
    {{"cosine_similarity"}, {importCosine}},
    {{"layer_norm"}, {importLayerNorm}},
    {{"batch_norm"}, {importBatchNorm}},
};

}  // namespace

View layerNormOf(const Call& call, const View& given, int64_t count, double epsilon,
                 const Tracked* weight, const Tracked* bias) {
  call.to.rounds();
  Dimensions dimensions(count);
  std::iota(dimensions.begin(), dimensions.end(), given.rank() - count);
  const View view = call.to.add(op::LayerNorm{call.to.across(given, dimensions), epsilon},
                                {given.value}, Number::F32, given.sizes);
  if (weight != nullptr && bias != nullptr)
    return call.map(Operation::MulAdd, view, call.floats(*weight), call.floats(*bias));
  if (weight != nullptr) return call.map(Operation::Mul, view, call.floats(*weight));
  return bias != nullptr ? call.map(Operation::Add, view, call.floats(*bias)) : view;
}

View softmaxOf(const Call& call, const View& view, int64_t dimension, op::Softmax::Kind kind) {
  call.to.rounds();
  const View own = call.to.merged(view, dimension);
  return call.to.add(op::Softmax{own.axisOf(dimension), kind}, {own.value}, Number::F32, own.sizes);
}

}  // namespace recfuse::rows
