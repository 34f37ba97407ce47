// Matrix products, however they are spelled.
#include <numeric>

#include "ops/rows/import/layers.h"
#include "ops/rows/ir/binding.h"

namespace recfuse::rows {
namespace {

// Weights that are not packed are multiplied row by row, which larger ones would lose by.
constexpr int64_t kMostUnpackedWeights = 4096;

int64_t rankOf(const Tracked& value) { return value.tensor().dim(); }

View timesMatrix(const Call& call, View view, const WeightMatrix& matrix, int64_t depth,
                 int64_t width, const Tracked* bias = nullptr) {
  require(view.rank() > 0 && call.to.sizes.valueOf(view.sizes.back()) == depth,
          "it sums over a size that is broadcast");
  view = call.to.merged(view, view.rank() - 1);
  call.to.sizes.fix(view.sizes.back()[0]);
  std::vector<Extent> sizes = view.sizes;
  sizes.back() = {{width}};
  std::vector inputs{view.value};
  const bool takesBias = bias != nullptr && rankOf(*bias) <= 1;
  if (takesBias) {
    Axes axes(call.to.program[view.value].axes.size());
    axes.back() = sizes.back()[0];
    inputs.push_back(
        call.to.program.reshape(call.to.expanded(call.floats(*bias), {sizes.back()}).value, axes));
  }
  const View product = call.to.add(op::Product{matrix}, inputs, Number::F32, std::move(sizes));
  return bias == nullptr || takesBias ? product
                                      : call.map(Operation::Add, product, call.floats(*bias));
}

// `weights` is packable, and sums over its dimension `summed`.
View timesPacked(const Call& call, const View& view, const Tracked& weights, int64_t summed,
                 const Tracked* bias = nullptr) {
  const int64_t depth = weights.tensor().size(summed);
  require(weights.tensor().numel() > 0, "a tensor is empty");
  return timesMatrix(call, view, {*call.to.packable(weights), summed == 1}, depth,
                     weights.tensor().numel() / depth, bias);
}

// Such as a matrix for each token or for each expert.
bool isStackOfMatrices(const Call& call, const Tracked& value) {
  return call.to.packable(value) && rankOf(value) == 3 &&
         value.tensor().numel() > kMostUnpackedWeights;
}

View contract(const Call& call, const Tracked& a, const std::string& ofA, const Tracked& b,
              const std::string& ofB, const std::string& ofResult);

bool isMatrix(const Call& call, const Tracked& value) {
  return call.to.packable(value) && rankOf(value) == 2;
}

View matmulOf(const Call& call, const Tracked& a, const Tracked& b) {
  if (isMatrix(call, b)) return timesPacked(call, factorOf(call, a), b, 0);
  if (isMatrix(call, a) && rankOf(b) > 1)
    return swapLastTwo(call, timesPacked(call, swapLastTwo(call, factorOf(call, b)), a, 1));
  if (isStackOfMatrices(call, b) && rankOf(a) > 1) {
    std::string outer(std::max<int64_t>(rankOf(a) - 3, 0), 'A');
    std::iota(outer.begin(), outer.end(), 'A');
    return contract(call, a, rankOf(a) > 2 ? outer + "tmd" : "md", b, "tdh", outer + "tmh");
  }
  const View left = factorOf(call, a);
  if (rankOf(b) == 1 && call.to.packable(b))
    return call.to.squeezed(timesPacked(call, left, b, 0), left.rank() - 1);
  return timesView(call, left, factorOf(call, b));
}

Results importMatmul(Call& call) { return matmulOf(call, call[0], call[1]); }

// Some rows of packable weights, as when attention splits them by a size of its input.
std::optional<WeightMatrix> someRowsOf(const Call& call, const Tracked& value) {
  const auto* view = value.as<View>();
  if (view == nullptr || view->rank() != 2) return std::nullopt;
  const Value& part = call.to.program[view->value];
  const auto* slice = part.as<op::Slice>();
  const auto* input = slice != nullptr ? call.to.program[part.inputs[0]].as<op::Input>() : nullptr;
  if (input == nullptr || slice->axis != 0 || slice->stride != 1 || !slice->start.isFixed() ||
      !part.axes[0].isFixed() || !call.to.packable({value.twin, Whole{input->source}}))
    return std::nullopt;
  return WeightMatrix{.source = input->source,
                      .transposed = true,
                      .rows = part.axes[0].width,
                      .firstRow = slice->start.width};
}

Results importLinear(Call& call) {
  if (const auto matrix = someRowsOf(call, call[1]))
    return timesMatrix(call, factorOf(call, call[0]), *matrix, call[1].tensor().size(1),
                       matrix->rows, call.given("bias"));
  if (isMatrix(call, call[1]))
    return timesPacked(call, factorOf(call, call[0]), call[1], 1, call.given("bias"));
  require(rankOf(call[0]) > 1 && rankOf(call[1]) == 2, "its weights are no matrix");
  const View product =
      timesView(call, factorOf(call, call[0]), swapLastTwo(call, factorOf(call, call[1])));
  return call.given("bias") != nullptr ? call.map(Operation::Add, product, call.floats(call[2]))
                                       : product;
}

// With int8 weights, torch rounds the input by the range of the whole batch. No row program can
// repeat that, so it needs a model that allows other answers.
OpRow quantizedLayer(bool roundsInput, bool rectifies) {
  const auto import = [=](Call& call) {
    const auto* layer = call[1].as<QuantizedLayer>();
    require(layer != nullptr && call[0].tensor().dim() > 1, "its weights are not packed by torch");
    require(!roundsInput || call.to.approximates(),
            "its answer depends on the whole batch. With a precision, a row program may give a "
            "close one");
    const at::Tensor weights = weightsIn(call[1].twin);
    const Tracked bias = Tracked::known(biasIn(call[1].twin));
    const View product =
        timesMatrix(call, factorOf(call, call[0]), {layer->source, true}, weights.size(1),
                    weights.size(0), bias.tensor().defined() ? &bias : nullptr);
    return rectifies ? call.map(Operation::Relu, product) : product;
  };
  return {import, kMultiplies};
}

Results importAddProduct(Call& call) {
  require(call.setting("alpha") == 1 && call.setting("beta") == 1, "it scales its terms");
  if (isMatrix(call, call[2]))
    return timesPacked(call, factorOf(call, call[1]), call[2], 0, &call[0]);
  return call.map(Operation::Add, matmulOf(call, call[1], call[2]), call.floats(call[0]));
}

// A convolution of width 1 is a layer over the channels.
Results importConvolution(Call& call) {
  const auto isAll = [&](const char* name, int64_t value) {
    const c10::IValue given = call.constant(name);
    return given.isIntList() && given.toIntVector() == std::vector{value};
  };
  require(rankOf(call[0]) == 3 && call.to.packable(call[1]) && call[1].tensor().size(2) == 1 &&
              isAll("stride", 1) && isAll("padding", 0) && call.setting("groups") == 1 &&
              call.setting("transposed") == 0,
          "it is wider than one position");
  const View view = factorOf(call, call[0]);
  call.to.sizes.forbidZero(view.sizes[2]);
  return swapLastTwo(call,
                     timesPacked(call, swapLastTwo(call, view), call[1], 1, call.given("bias")));
}

bool hasLabel(const std::string& labels, char label) {
  return labels.find(label) != std::string::npos;
}

// From a letter for each dimension to those of `order`, with a size of 1 for any that it lacks.
View relabelled(const Call& call, View view, std::string labels, const std::string& order) {
  for (const char label : order) {
    if (hasLabel(labels, label)) continue;
    view = call.to.unsqueezed(view, view.rank());
    labels += label;
  }
  require(labels.size() == order.size(), "it sums over a dimension of one operand");
  return call.to.permuted(
      view, c10::fmap(order, [&](char label) { return static_cast<int64_t>(labels.find(label)); }));
}

// A product for each matrix, side by side. `left` has the stack, and then the depth, last.
View timesStack(const Call& call, View left, const Tracked& weights, int64_t stack, int64_t depth) {
  constexpr int64_t kMostMatrices = 1024;
  const c10::IntArrayRef sizes = weights.tensor().sizes();
  const int64_t width = 3 - stack - depth;
  const int64_t along = left.rank() - 2;
  left = call.to.merged(left, along);
  const int64_t count = call.to.sizes.fix(left.sizes[along][0]);
  require(sizes[stack] <= kMostMatrices && (count == 1 || count == sizes[stack]),
          "it has too many matrices, or repeats one");
  std::vector<View> products;
  for (int64_t layer = 0; layer < sizes[stack]; ++layer) {
    products.push_back(timesMatrix(call, call.to.sliced(left, along, {count > 1 ? layer : 0}, {1}),
                                   {*call.to.packable(weights), depth > width, {}, stack, layer},
                                   sizes[depth], sizes[width]));
  }
  return call.to.concatenated(products, along);
}

View contract(const Call& call, const Tracked& a, const std::string& ofA, const Tracked& b,
              const std::string& ofB, const std::string& ofResult) {
  const auto packs = [&](const Tracked& each) {
    return isMatrix(call, each) || isStackOfMatrices(call, each);
  };
  if (packs(a) && !packs(b)) return contract(call, b, ofB, a, ofA, ofResult);
  std::string kept;
  std::string summed;
  for (const char label : ofA)
    (hasLabel(ofB, label) && !hasLabel(ofResult, label) ? summed : kept) += label;
  if (isMatrix(call, b) && summed.size() == 1) {
    const size_t depth = ofB.find(summed);
    if (const char width = ofB[1 - depth]; !hasLabel(ofA, width)) {
      const View left = relabelled(call, factorOf(call, a), ofA, kept + summed);
      return relabelled(call, timesPacked(call, left, b, static_cast<int64_t>(depth)), kept + width,
                        ofResult);
    }
  }
  if (isStackOfMatrices(call, b) && summed.size() == 1) {
    const size_t width = ofB.find_last_not_of(ofA);
    const size_t depth = ofB.find(summed);
    require(width != std::string::npos, "its weights are no matrix, or the model writes to them");
    const size_t stack = 3 - width - depth;
    std::erase(kept, ofB[stack]);
    kept += ofB[stack];
    const View left = relabelled(call, factorOf(call, a), ofA, kept + summed);
    return relabelled(
        call, timesStack(call, left, b, static_cast<int64_t>(stack), static_cast<int64_t>(depth)),
        kept + ofB[width], ofResult);
  }
  const View left = relabelled(call, factorOf(call, a), ofA, ofResult + summed);
  const View right = relabelled(call, factorOf(call, b), ofB, ofResult + summed);
  return summed.empty() ? call.map(Operation::Mul, left, right)
                        : call.to.contracted(left, right, std::ssize(ofResult), left.rank() - 1);
}

Results importEinsum(Call& call) {
  require(call[0].twin.isString(), "it has no equation");
  std::string equation = call.constant("equation").toStringRef();
  std::erase(equation, ' ');
  const size_t comma = equation.find(',');
  const size_t arrow = equation.find("->");
  require(call.items(1).size() == 2 && arrow != std::string::npos && !hasLabel(equation, '.'),
          "it is no plain product of two operands");
  const std::array labels{equation.substr(0, comma), equation.substr(comma + 1, arrow - comma - 1)};
  for (const std::string& own : labels) {
    for (const char label : own)
      require(std::ranges::count(own, label) == 1, "it takes a diagonal");
  }
  return contract(call, call.items(1)[0], labels[0], call.items(1)[1], labels[1],
                  equation.substr(arrow + 2));
}

Results importTensordot(Call& call) {
  std::string ofA;
  std::string ofB;
  for (int64_t i = 0; i < rankOf(call[0]) + rankOf(call[1]); ++i)
    (i < rankOf(call[0]) ? ofA : ofB) += static_cast<char>(i + 1);
  std::string ofResult = ofA + ofB;
  require(!call.items(2).empty(), "it sums over nothing");
  const std::vector<int64_t> inA = call.dimensions("dims_self", rankOf(call[0]));
  const std::vector<int64_t> inB = call.dimensions("dims_other", rankOf(call[1]));
  for (size_t i = 0; i < inA.size(); ++i) {
    std::erase(ofResult, ofA[inA[i]]);
    std::erase(ofResult, std::exchange(ofB[inB[i]], ofA[inA[i]]));
  }
  return contract(call, call[0], ofA, call[1], ofB, ofResult);
}

const OpRows kProductRows{
    {{"linear"}, {importLinear, kMultiplies}},
    {{"matmul", "mm", "bmm", "mv"}, {importMatmul, kMultiplies}},
    {{"addmm", "baddbmm"}, {importAddProduct, kMultiplies}},
    {{"conv1d", "_convolution"}, {importConvolution, kMultiplies}},
    {{"einsum"}, {importEinsum, kMultiplies}},
    {{"tensordot"}, {importTensordot, kMultiplies}},
    {{"quantized::linear_dynamic"}, quantizedLayer(true, false)},
    {{"quantized::linear_relu_dynamic"}, quantizedLayer(true, true)},
    {{"quantized::linear_dynamic_fp16"}, quantizedLayer(false, false)},
    {{"quantized::linear_relu_dynamic_fp16"}, quantizedLayer(false, true)},
};

}  // namespace

View factorOf(const Call& call, const Tracked& value) {
  call.to.rounds();
  View view = call.floats(value);
  const Value* origin = &call.to.program[view.value];
  while (origin->is<op::Transpose, op::Reshape, op::Slice, op::Repeat>())
    origin = &call.to.program[origin->inputs[0]];
  const auto* input = origin->as<op::Input>();
  require(input == nullptr || !call.to.isWeight(input->source) ||
              call.to.sizes.valueOf(origin->axes) <= kMostUnpackedWeights,
          "its weights are no matrix, or the model writes to them");
  return view;
}

View swapLastTwo(const Call& call, const View& view) {
  return call.to.transposed(view, view.rank() - 2, view.rank() - 1);
}

View timesView(const Call& call, View left, View right) {
  const bool hasWidth = right.rank() > 1;
  // Unlike a product of elements, matmul stretches no size that it sums over.
  call.to.sizes.equate(left.sizes.back(), right.sizes[right.rank() - (hasWidth ? 2 : 1)]);
  if (hasWidth && left.rank() > 1) right = call.to.unsqueezed(right, right.rank() - 2);
  if (hasWidth) left = call.to.unsqueezed(left, left.rank());
  const int64_t summed = std::max(left.rank(), right.rank()) - (hasWidth ? 2 : 1);
  return call.to.contracted(left, right, summed, summed);
}

View layerOf(const Call& call, const View& view, const Tracked& weights, const Tracked* bias) {
  call.to.rounds();
  require(isMatrix(call, weights), "its weights are no matrix, or the model writes to them");
  return timesPacked(call, view, weights, 1, bias);
}

}  // namespace recfuse::rows
