// Before:  y = product(mask * product(x, w1) + b1, w2) + b2
// After:   y = mask * product(x, w1 times w2) + (b1 times w2) + b2
// When:    only views and finite factors of whole rows lie between the two, nothing else reads
//          those, and one matrix has fewer weights than the two.
#include <ATen/ops/zeros.h>

#include <ranges>

#include "ops/rows/optimize/magnitudes.h"

namespace recfuse::rows {
namespace {

constexpr double kMostOfWeights = 0.8;
// Each update of a layer pays for this many multiplications.
constexpr double kMostWork = 1 << 28;
// So that no product of a few weights leaves the range of floats.
constexpr double kMostWeight = 1e8;

bool hasUsualSize(const at::Tensor& weights) {
  const auto most = weights.abs().max().item<double>();
  return most <= kMostWeight && most >= 1 / kMostWeight;
}

// An input with weights such as 0 and 1 can be subtracted from a large one without rounding.
bool roundsEachInput(const at::Tensor& weights) {
  constexpr int64_t kOneIn = 4;
  return weights.eq(weights.to(c10::kBFloat16)).sum(1).max().item<int64_t>() * kOneIn <=
         weights.size(1);
}

// Whether each input reaches each output with both signs, and so gives NaN if it is infinite.
bool mixesSigns(const at::Tensor& inner, const at::Tensor& outer) {
  return inner.sign().mm(outer.sign()).abs().max().item<int64_t>() < outer.size(0);
}

class ProductMerger {
 public:
  ProductMerger(Program& program, const OptimizeSettings& settings)
      : program_(program), settings_(settings), readers_(program.size()) {
    for (const Value& value : program.values) {
      for (const ValueId input : value.inputs) ++readers_[input];
    }
    for (const Output& output : program.outputs) ++readers_[output.value];
  }

  // Returns whether the product took in the one before it.
  bool merge(ValueId id, std::set<int>& reliedOn) {
    const Value second = program_[id];
    std::vector<std::pair<Value, size_t>> between;
    std::set<int> sources;
    ValueId at = second.inputs[0];
    for (; isReadOnce(at) && !program_[at].is<op::Product>();
         at = program_[at].inputs[between.back().second]) {
      const std::optional<size_t> input = linearInputOf(program_[at], sources);
      if (!input) return false;
      between.emplace_back(program_[at], *input);
    }
    Value first = program_[at];
    if (!isReadOnce(at) || !pays(first, second)) return false;
    const bool scales = std::ranges::any_of(
        between, [](const auto& each) { return each.first.template is<op::Map>(); });
    const at::Tensor inner = first.as<op::Product>()->matrix.merged(settings_.weightsOf());
    const WeightMatrix& matrix = second.as<op::Product>()->matrix;
    const at::Tensor outer = matrix.merged(settings_.weightsOf());
    const at::Tensor innerBias = biasOf(first, sources);
    const at::Tensor outerBias = scales ? at::zeros({}, c10::kDouble) : biasOf(second, sources);
    if (!innerBias.defined() || !outerBias.defined() || !hasUsualSize(inner) ||
        !hasUsualSize(outer) || !roundsEachInput(inner) || !mixesSigns(inner, outer))
      return false;
    const at::Tensor bias = innerBias.matmul(outer.to(c10::kDouble)).add(outerBias).to(c10::kFloat);
    if (!bias.isfinite().all().item<bool>()) return false;
    reliedOn.merge(sources);

    const Axis width = second.axes.back();
    std::get<op::Product>(first.op).matrix.then.push_back(matrix);
    first.axes.back() = width;
    const bool hasBias = first.inputs.size() > 1 || (!scales && second.inputs.size() > 1);
    first.inputs.resize(1);
    if (hasBias) {
      const ValueId literal = program_.add({op::Literal{bias}, {}, Number::F32, {width}});
      first.inputs.push_back(program_.arranged(literal, {first.rank() - 1}, first.rank()));
    }
    ValueId result = program_.add(std::move(first));
    for (auto& [value, input] : std::views::reverse(between)) {
      value.inputs[input] = result;
      value.axes.back() = width;
      result = program_.add(std::move(value));
    }
    for (size_t i = 1; scales && i < second.inputs.size(); ++i)
      result = program_.map(Operation::Add, {result, second.inputs[i]});
    program_.values[id] = {op::Repeat{}, {result}, second.type, second.axes};
    return true;
  }

 private:
  bool isReadOnce(ValueId id) const { return id >= std::ssize(readers_) || readers_[id] == 1; }

  // Infinities would become NaN in the second layer.
  bool isFinite(ValueId factor, std::set<int>& reliedOn) const {
    WeightSizes weights(settings_);
    Magnitudes magnitudes(program_, weights, INFINITY);
    const bool holds = magnitudes.of(factor).isFinite();
    reliedOn.merge(magnitudes.reliedOn);
    return holds;
  }

  // The input of which each row of the value is a multiple.
  std::optional<size_t> linearInputOf(const Value& value, std::set<int>& reliedOn) const {
    const int last = value.rank() - 1;
    if (value.is<op::Reshape, op::Transpose, op::Repeat>()) {
      const Value& input = program_[value.inputs[0]];
      const bool keepsColumns = input.rank() > 0 && input.axes.back() == value.axes.back() &&
                                axisBehind(program_, value, 0, last) == input.rank() - 1;
      return keepsColumns ? std::optional<size_t>(0) : std::nullopt;
    }
    const auto* map = value.as<op::Map>();
    if (map == nullptr) return std::nullopt;
    const auto isOfRows = [&](size_t i) { return program_[value.inputs[i]].axes.back().isOne(); };
    const auto isZero = [&](size_t i) {
      const auto* literal = program_[value.inputs[i]].as<op::Literal>();
      return isOfRows(i) && literal != nullptr && !literal->values.any().item<bool>();
    };
    for (const size_t i : {0, 1}) {
      if (map->operation == Operation::Mul && isOfRows(i) && isFinite(value.inputs[i], reliedOn))
        return 1 - i;
    }
    if (map->operation == Operation::Where && isOfRows(0) && (isZero(1) || isZero(2)))
      return isZero(1) ? 2 : 1;
    return std::nullopt;
  }

  bool pays(const Value& first, const Value& second) const {
    const auto depth = static_cast<double>(program_[first.inputs[0]].axes.back().width);
    const auto middle = static_cast<double>(first.axes.back().width);
    const auto width = static_cast<double>(second.axes.back().width);
    const auto isPlain = [&](const Value& product) {
      const int source = product.as<op::Product>()->matrix.source;
      return settings_.isFixed(source) && settings_.isTensor(source);
    };
    return middle > 1 && depth * width <= kMostOfWeights * middle * (depth + width) &&
           depth * middle * width <= kMostWork && isPlain(first) && isPlain(second);
  }

  // As a vector of doubles. Undefined if it may change under the program.
  at::Tensor biasOf(const Value& product, std::set<int>& sources) const {
    const int64_t width = product.axes.back().width;
    if (product.inputs.size() == 1) return at::zeros({width}, c10::kDouble);
    ValueId id = product.inputs[1];
    while (program_[id].is<op::Reshape>()) id = program_[id].inputs[0];
    const auto* input = program_[id].as<op::Input>();
    const auto* literal = program_[id].as<op::Literal>();
    if (literal == nullptr && (input == nullptr || !settings_.isFixed(input->source))) return {};
    if (input != nullptr) sources.insert(input->source);
    const at::Tensor& all = literal != nullptr ? literal->values : *settings_.weight(input->source);
    return all.flatten().to(c10::kDouble).expand({width});
  }

  Program& program_;
  const OptimizeSettings& settings_;
  // Of the values that there were at first. Each later one has one.
  std::vector<int> readers_;
};

}  // namespace

Program mergeProducts(Program program, const OptimizeSettings& settings, std::set<int>& reliedOn) {
  ProductMerger merger(program, settings);
  bool hasMerged = false;
  for (ValueId id = 0, end = program.size(); id < end; ++id) {
    if (program[id].is<op::Product>()) hasMerged |= merger.merge(id, reliedOn);
  }
  return hasMerged ? simplifyViews(pruned(program)) : program;
}

}  // namespace recfuse::rows
