// Before:  y = best(scatter(g(max(f(product(queries, items)), interests)), seen))
// After:   y = best(queries, items, f, g, seen)
// When:    f and g are elementwise, and the weights have a dense row for each item. The maximum and
//          the scatter may be missing.
#include "ops/rows/optimize/expression_finder.h"

namespace recfuse::rows {
namespace {

class ScoringFinder final : ExpressionFinder {
 public:
  // The last two of `axes` are the interests, which are still open, and the items.
  ScoringFinder(Program& program, Axes axes, const OptimizeSettings& settings)
      : ExpressionFinder(program, std::move(axes)), settings_(settings) {}

  // With the axes of the op.
  std::optional<ValueId> find(const Value& given, const std::vector<Placed::Place>& places) {
    best_ = *given.as<op::Best>();
    inputs_.assign(1, kNone);
    const Placed scores = withoutSeen(throughViews({given.inputs[0], places}));
    nodeFor(scores);
    if (!best_.items) return std::nullopt;
    best_.scores = nodes_;
    best_.risesIfPositive = factorsOfDots();
    axes_[interest()] = {};
    axes_[item()] = given.axes.back();
    return program_.add({best_, inputs_, Number::I64, axes_});
  }

 private:
  using Kind = ExpressionNode::Kind;

  int item() const { return static_cast<int>(axes_.size()) - 1; }
  int interest() const { return item() - 1; }

  bool isInside(const Placed& placed) const override { return placed.axisAt(item()) != kNone; }

  // Empty unless the scores are made of the dot products by sums, choices and such factors.
  std::optional<std::vector<int>> factorsOfDots() const {
    std::vector<int> factors;
    std::vector<bool> follows;
    for (const ExpressionNode& node : nodes_) {
      const auto reads = [&](size_t i) -> bool { return follows[node.inputs[i]]; };
      const auto readsAny =
          std::ranges::any_of(node.inputs, [&](int at) -> bool { return follows[at]; });
      follows.push_back(node.kind == Kind::Dot || readsAny);
      if (!readsAny || node.kind == Kind::BestInterest) continue;
      if (node.kind != Kind::Map) return std::nullopt;
      switch (node.operation) {
        case Operation::Add:
        case Operation::Max:
        case Operation::Min: break;
        case Operation::Sub:
        case Operation::Where:
          if (reads(node.operation == Operation::Sub ? 1 : 0)) return std::nullopt;
          break;
        case Operation::Mul:
        case Operation::Div:
          if (reads(1) && (reads(0) || node.operation == Operation::Div)) return std::nullopt;
          factors.push_back(node.inputs[reads(0) ? 1 : 0]);
          break;
        default: return std::nullopt;
      }
    }
    return factors;
  }

  // With its last axis, which is no items, in their place.
  ValueId arrangedWithLast(Placed placed) {
    const Axis items = std::exchange(axes_[item()], program_[placed.value].axes.back());
    placed.places.back() = {item()};
    const ValueId value = arranged(placed);
    axes_[item()] = items;
    return value;
  }

  Placed withoutSeen(const Placed& placed) {
    const Value value = program_[placed.value];
    const auto* scatter = value.as<op::Scatter>();
    if (scatter == nullptr || placed.axisAt(item()) != value.rank() - 1 ||
        value.axes.back() != axes_[item()])
      return placed;
    best_.ifSeen = scatter->value;
    inputs_.push_back(arrangedWithLast(inputOf(placed, 1)));
    return inputOf(placed, 0, item());
  }

  std::optional<int> specialNode(const Placed& placed) override {
    const Value value = program_[placed.value];
    if (const auto* product = value.as<op::Product>()) return dotOf(placed, value, product->matrix);
    const auto* reduce = value.as<op::Reduce>();
    if (reduce == nullptr || reduce->operation != Operation::Max || reduce->axes.size() != 1 ||
        !axes_[interest()].isOne() || best_.items)
      return std::nullopt;
    const Axis interests = program_[value.inputs[0]].axes[reduce->axes[0]];
    if (!interests.isFixed()) return std::nullopt;
    axes_[interest()] = interests;
    return addNode({Kind::BestInterest, Number::F32, {nodeFor(inputOf(placed, 0, interest()))}});
  }

  std::optional<int> dotOf(const Placed& placed, const Value& value, const WeightMatrix& matrix) {
    const auto [axis, start] = placed.places.back();
    if (best_.items || axis != item() || !start.isFixed() || matrix.stack != kNone ||
        matrix.rows > 0)
      return std::nullopt;
    const at::Tensor& weights = *settings_.weight(matrix.source);
    if (weights.dim() != 2 || weights.scalar_type() != c10::kFloat ||
        !settings_.isTensor(matrix.source) || matrix.given(weights).stride(0) != 1)
      return std::nullopt;
    best_.items = matrix;
    best_.firstItem = start.width;
    inputs_[op::Best::Queries] = arrangedWithLast(inputOf(placed, 0));
    int node = addNode({Kind::Dot});
    for (size_t i = 1; i < value.inputs.size(); ++i) {
      Placed addend = inputOf(placed, i);
      if (!program_[addend.value].axes.back().isOne()) addend.places.back() = placed.places.back();
      node = addNode({Kind::Map, Number::F32, {node, nodeFor(addend)}, Operation::Add});
    }
    return node;
  }

  const OptimizeSettings& settings_;
  op::Best best_;
};

}  // namespace

Program fuseScoring(const Program& program, const OptimizeSettings& settings) {
  return rebuilt(program, [&](Program& to, Value value, ValueId /*id*/) {
    if (!value.is<op::Best>()) return to.add(std::move(value));
    Axes axes = to[value.inputs[0]].axes;
    std::vector<Placed::Place> places;
    for (const Axis& axis : axes)
      places.push_back({axis.isOne() ? kNone : static_cast<int>(places.size())});
    ++places.back().axis;
    axes.insert(axes.end() - 1, Axis{});
    const auto fused = ScoringFinder(to, axes, settings).find(value, places);
    return fused ? to.reshape(*fused, value.axes) : to.add(std::move(value));
  });
}

}  // namespace recfuse::rows
