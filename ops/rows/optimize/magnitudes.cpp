#include "ops/rows/optimize/magnitudes.h"

#include <ATen/core/functional.h>

#include <cfloat>

#include "ops/rows/optimize/intervals.h"

namespace recfuse::rows {
namespace {

// Larger weights are tables, whose rows are updated often.
constexpr int64_t kMostReliedElements = int64_t{1} << 22;
constexpr int64_t kMostReliedTableElements = 4096;
// Squares of up to this do not overflow when they are summed.
constexpr double kMostNormalized = 1e14;
// Among the axes of an attention, from the end.
constexpr int kKeys = 2;
constexpr int kQueries = 3;

Interval ofFloats(Operation operation, std::initializer_list<Interval> operands) {
  return mapIntervals(operation, operands, Number::F32);
}

}  // namespace

std::pair<double, double> WeightSizes::normsOf(ValueId product, const WeightMatrix& matrix) {
  const auto [known, added] = norms_.try_emplace(product);
  if (added) {
    const at::Tensor all = matrix.from(settings.weightsOf());
    known->second = {all.abs().sum(0).max().item<double>(),
                     all.square().sum(0).max().sqrt().item<double>()};
  }
  return known->second;
}

Interval intervalOf(const at::Tensor& tensor) {
  const auto least = tensor.min().item<double>();
  return std::isnan(least) ? Interval{} : Interval::between(least, tensor.max().item<double>());
}

double Magnitudes::mostOf(const Axis& axis) const {
  return static_cast<double>(axis.isFixed() ? axis.width
                                            : program_.signature.variables[axis.variable].most);
}

const Magnitudes::Bounds& Magnitudes::boundsOf(ValueId id) {
  if (!known_[id]) {
    const Interval elements = derive(id);
    known_[id] = {elements, normOf(id, elements)};
  }
  return *known_[id];
}

double Magnitudes::normOf(ValueId id, const Interval& elements) {
  const Value& value = program_[id];
  if (!elements.isFinite() || value.rank() == 0) return elements.magnitude();
  const double root = std::sqrt(mostOf(value.axes.back()));
  const auto norm = [&](size_t i) {
    const bool repeats = program_[value.inputs[i]].axes.back().isOne();
    return repeats ? of(value.inputs[i]).magnitude() * root : boundsOf(value.inputs[i]).norm;
  };
  const auto scaled = [&] { return norm(0) * of(value.inputs[1]).magnitude(); };
  double least = INFINITY;
  if (const auto* layerNorm = value.as<op::LayerNorm>()) {
    if (layerNorm->axes == std::vector{value.rank() - 1}) least = root;
  } else if (const auto* map = value.as<op::Map>()) {
    if (map->operation == Operation::Add) least = norm(0) + norm(1);
    if (map->operation == Operation::Mul) least = scaled();
    if (map->operation == Operation::MulAdd) least = scaled() + norm(2);
  } else if (value.is<op::Reshape, op::Transpose, op::Take>()) {
    const std::vector<AxisUse> uses = usesOf(program_, value, 0);
    if (!uses.empty() && uses.back().result == value.rank() - 1) least = norm(0);
  }
  return std::min(least, elements.magnitude() * root);
}

std::optional<Interval> Magnitudes::ofWeight(int source) {
  const at::Tensor* weight = weights_.settings.weight(source);
  if (!weights_.settings.isFixed(source) || weight->numel() > kMostReliedElements)
    return std::nullopt;
  reliedOn.insert(source);
  return intervalOf(*weight);
}

Interval Magnitudes::incoming(ValueId id) {
  const Number type = program_[id].type;
  if (type == Number::U8) return Interval::between(0, UINT8_MAX);
  if (type == Number::I32 || type == Number::I64) return castInterval({}, Number::I64, Number::I64);
  if (type != Number::F32 || std::isinf(limit_)) return {};
  limited.insert(id);
  return Interval::within(limit_);
}

Interval Magnitudes::normalized(const Interval& interval, const Statistics& own) {
  const auto part = [&](int source, double otherwise) {
    return source == kNone ? Interval::at(otherwise) : ofWeight(source).value_or(Interval{});
  };
  const Interval spread =
      ofFloats(Operation::Sqrt,
               {ofFloats(Operation::Add, {part(own.variance, 1), Interval::at(own.epsilon)})});
  const Interval centred = ofFloats(Operation::Sub, {interval, part(own.mean, 0)});
  return ofFloats(Operation::MulAdd, {ofFloats(Operation::Div, {centred, spread}),
                                      part(own.weight, 1), part(own.bias, 0)});
}

Interval Magnitudes::ofProduct(ValueId id, const op::Product& product, const Lookup& input) {
  const Value& value = program_[id];
  const Interval elements = input(value.inputs[0]);
  if (!elements.isFinite()) return {};
  const auto [sum, norm] = weights_.normsOf(id, product.matrix);
  Interval result = sumOf(
      Interval::within(std::min(sum * elements.magnitude(), norm * boundsOf(value.inputs[0]).norm)),
      1);
  for (const ValueId addend : value.operands().subspan(1))
    result = ofFloats(Operation::Add, {result, input(addend)});
  if (product.normalization) result = normalized(result, *product.normalization);
  return product.relu ? ofFloats(Operation::Relu, {result}) : result;
}

std::vector<Interval> Magnitudes::ofNodes(
    ValueId attention, Keys keys, const Lookup& input,
    const std::function<Interval(const Interval&, bool)>& shares) {
  using Kind = ExpressionNode::Kind;
  const Value& value = program_[attention];
  const Expression& nodes = value.as<op::Attend>()->weights;
  const auto derived = [&](const ExpressionNode& node, const std::vector<Interval>& in) {
    switch (node.kind) {
      case Kind::Dot:
        return sumOf(
            productOf(of(value.inputs[op::Attend::Queries]), of(value.inputs[op::Attend::Keys])),
            mostOf(program_[value.inputs[op::Attend::Keys]].axes.back()));
      case Kind::Operand: return input(value.inputs[node.operand]);
      case Kind::Map: return mapIntervals(node.operation, in, node.type);
      case Kind::Cast: return castInterval(in[0], nodes[node.inputs[0]].type, node.type);
      case Kind::Lookup: {
        const bool isSmall =
            weights_.settings.weight(node.table.source)->numel() <= kMostReliedTableElements;
        return isSmall ? ofWeight(node.table.source).value_or(Interval{}) : Interval{};
      }
      default: return shares(in[0], node.kind == Kind::SafeSoftmax);
    }
  };
  std::vector<Interval> all;
  for (const ExpressionNode& node : nodes) {
    const std::optional<Interval>& known = keys == Keys::Later ? node.ifLater : node.ifSame;
    all.push_back(keys != Keys::Any && known
                      ? *known
                      : derived(node, c10::fmap(node.inputs, [&](int at) { return all[at]; })));
  }
  return all;
}

Magnitudes::Lookup Magnitudes::along(int fromEnd, const Lookup& input) {
  return [this, fromEnd, input](ValueId id) {
    return program_[id].axes[program_[id].rank() - fromEnd].isOne() ? of(id) : input(id);
  };
}

std::optional<float> Magnitudes::ofBlindQueries(ValueId attention, const Lookup& input) {
  const Value& value = program_[attention];
  bool sharesAreNan = false;
  const auto shares = [&](const Interval& scores, bool isSafe) {
    const bool seesNothing = scores.most == -INFINITY;
    sharesAreNan = seesNothing && !isSafe;
    return seesNothing && isSafe && !scores.mayBeNan
               ? Interval::at(0)
               : sharesOf(scores, !isSafe && scores.least == -INFINITY);
  };
  const bool isZero = ofNodes(attention, Keys::Any, along(kQueries, input), shares).back().isZero();
  if (sharesAreNan && value.as<op::Attend>()->weights.back().isSoftmax()) return NAN;
  return isZero && of(value.inputs[op::Attend::Values]).isFinite() ? std::optional(0.0F)
                                                                   : std::nullopt;
}

std::optional<float> Magnitudes::hides(ValueId attention, Keys keys, const Lookup& input) {
  if (!of(program_[attention].inputs[op::Attend::Values]).isFinite()) return std::nullopt;
  Interval scores = Interval::at(-INFINITY);
  const auto shares = [&](const Interval& own, bool /*isSafe*/) {
    scores = own;
    return Interval::at(0);
  };
  const bool isZero = ofNodes(attention, keys, along(kKeys, input), shares).back().isZero();
  return isZero && !scores.mayBeNan && scores.most <= kHiddenScore
             ? std::optional(static_cast<float>(scores.most))
             : std::nullopt;
}

// Whether a query from which all keys are hidden means that they are hidden from the first too.
// That holds if only the keys decide where a score is minus infinity, or they and one causal mask.
bool Magnitudes::hidesAllFromFirst(ValueId attention) {
  const Value& value = program_[attention];
  const Expression& nodes = value.as<op::Attend>()->weights;
  const Lookup any = [&](ValueId input) { return of(input); };
  const auto intervals =
      ofNodes(attention, Keys::Any, any, [](const Interval& scores, bool) { return scores; });
  const auto triangles = std::ranges::count_if(nodes, &ExpressionNode::isTriangle);
  if (triangles > 1 || (triangles == 1 && hides(attention, Keys::Later, any) != -INFINITY))
    return false;
  std::vector<bool> followsQuery;
  std::vector<bool> hidesByQuery;
  for (const ExpressionNode& node : nodes) {
    const auto anyInput = [&](const auto& holds) {
      return std::ranges::any_of(node.inputs, holds);
    };
    if (node.isSoftmax()) return !hidesByQuery[node.inputs[0]];
    const bool hasQueries = node.operand != kNone &&
                            !program_[value.inputs[node.operand]].axes[value.rank() - 3].isOne();
    followsQuery.push_back(!node.isTriangle &&
                           (hasQueries || node.kind == ExpressionNode::Kind::Dot ||
                            anyInput([&](int at) -> bool { return followsQuery[at]; })));
    const bool isMap = node.kind == ExpressionNode::Kind::Map;
    const bool passesOn = isMap && (node.operation == Operation::Where
                                        ? !followsQuery[node.inputs[0]]
                                        : node.operation == Operation::Add && anyInput([&](int at) {
                                            return intervals[at].least == -INFINITY;
                                          }));
    hidesByQuery.push_back(intervals[hidesByQuery.size()].least == -INFINITY &&
                           (passesOn ? anyInput([&](int at) -> bool { return hidesByQuery[at]; })
                                     : followsQuery.back()));
  }
  return false;
}

Interval Magnitudes::ofAttention(ValueId id) {
  const Lookup any = [&](ValueId input) { return of(input); };
  const Value& value = program_[id];
  // A query that sees itself sees something.
  bool seesItself = false;
  ofNodes(id, Keys::Same, any, [&](const Interval& scores, bool /*isSafe*/) {
    seesItself = scores.least > -INFINITY;
    return scores;
  });
  const std::vector<Interval> nodes =
      ofNodes(id, Keys::Any, any, [&](const Interval& scores, bool isSafe) {
        const bool mayBeNan = !isSafe && !seesItself && scores.least == -INFINITY;
        // A NaN of the first query is then past the limit.
        const bool isChecked = mayBeNan && std::isfinite(limit_) && hidesAllFromFirst(id);
        if (isChecked) limited.insert(id);
        return sharesOf(scores, mayBeNan && !isChecked);
      });
  const ValueId values = value.inputs[op::Attend::Values];
  const bool sumsToOne = value.as<op::Attend>()->weights.back().isSoftmax();
  return sumOf(productOf(nodes.back(), of(values)),
               sumsToOne ? 1 : mostOf(program_[values].axes[value.rank() - 2]));
}

Interval Magnitudes::given(ValueId id, const Lookup& input) {
  const Value& value = program_[id];
  const auto in = [&](size_t i) { return input(value.inputs[i]); };
  if (value.is<op::Transpose, op::Reshape, op::Repeat, op::Slice, op::Pick, op::Take, op::Check>())
    return in(0);
  if (value.is<op::Cast>()) return castInterval(in(0), program_[value.inputs[0]].type, value.type);
  if (const auto* map = value.as<op::Map>())
    return mapIntervals(map->operation, c10::fmap(value.inputs, input), value.type);
  if (const auto* product = value.as<op::Product>()) return ofProduct(id, *product, input);
  if (value.is<op::Concat>()) {
    Interval all = in(0);
    for (const ValueId piece : value.inputs) all = all.joinedWith(input(piece));
    return all;
  }
  if (const auto* reduce = value.as<op::Reduce>()) {
    if (reduce->operation != Operation::Add && reduce->operation != Operation::AddInOrder)
      return in(0);
    double count = 1;
    for (const int axis : reduce->axes) count *= mostOf(program_[value.inputs[0]].axes[axis]);
    return sumOf(in(0), count);
  }
  if (const auto* contract = value.as<op::Contract>())
    return sumOf(productOf(in(0), in(1)),
                 mostOf(program_.commonAxes(value.inputs)[contract->axis]));
  return of(id);
}

Interval Magnitudes::derive(ValueId id) {
  const Value& value = program_[id];
  const auto in = [&](size_t i) { return of(value.inputs[i]); };
  if (const auto* input = value.as<op::Input>()) {
    const std::optional<Interval> known = ofWeight(input->source);
    return known ? *known : incoming(id);
  }
  if (value.readsTable()) return incoming(id);
  if (const auto* literal = value.as<op::Literal>()) return intervalOf(literal->values);
  if (value.is<op::Positions>())
    return Interval::between(0, std::max(mostOf(value.axes[0]) - 1, 0.0));
  if (const auto* size = value.as<op::SizeOf>()) {
    if (size->size.isFixed()) return Interval::at(mostOf(size->size));
    const auto least = static_cast<double>(program_.signature.variables[size->size.variable].least);
    return Interval::between(least, mostOf(size->size));
  }
  if (const auto* norm = value.as<op::BatchNorm>()) return normalized(in(0), norm->statistics);
  if (const auto* norm = value.as<op::LayerNorm>()) {
    double count = 1;
    for (const int axis : norm->axes) count *= mostOf(value.axes[axis]);
    const bool isFinite = in(0).magnitude() <= kMostNormalized && norm->epsilon >= FLT_MIN;
    return isFinite ? Interval::within(std::sqrt(count)) : Interval{};
  }
  if (const auto* softmax = value.as<op::Softmax>()) {
    if (softmax->kind == op::Softmax::Kind::Log) return {};
    return sharesOf(in(0), softmax->kind == op::Softmax::Kind::Plain && in(0).least == -INFINITY);
  }
  if (value.is<op::Attend>()) return ofAttention(id);
  if (const auto* recur = value.as<op::Recur>()) {
    const double start = in(op::Recur::Start).magnitude();
    const double state = recur->isLstm ? start + mostOf(value.axes[value.rank() - 2]) : start + 1;
    const double gates = in(op::Recur::Gates).magnitude() + in(op::Recur::Bias).magnitude() +
                         (start + 1) * weights_.normsOf(id, recur->matrix).first;
    return gates <= kMostNormalized ? Interval::within(state) : Interval{};
  }
  if (value.is<op::Scatter, op::Best, op::Unpack, op::MapIds>())
    return value.type == Number::I64 ? incoming(id) : Interval{};
  return given(id, [&](ValueId input) { return of(input); });
}

}  // namespace recfuse::rows
