// Before:  y = contract(f(contract(queries, keys), masks, biases), values)
// After:   y = attend(queries, keys, values, f)
// When:    f is elementwise, but for one softmax over the keys, and there are several queries.
#include <ATen/ops/ones.h>

#include "ops/rows/optimize/expression_finder.h"
#include "ops/rows/optimize/magnitudes.h"

namespace recfuse::rows {
namespace {

// Attention among fewer positions than this gains nothing, unless a mask hides some.
constexpr int64_t kShortestUnmasked = 48;
// Floats hold each position, also with this much added.
constexpr double kExactInFloats = 1 << 22;

// query * i + key * j + constant, for the query at i and the key at j.
struct Affine {
  double query = 0;
  double key = 0;
  double constant = 0;

  Affine plus(const Affine& other, double sign) const {
    return {query + sign * other.query, key + sign * other.key, constant + sign * other.constant};
  }
};

class AttentionFinder final : ExpressionFinder {
 public:
  // The last three of `axes` are queries, keys and the columns of the keys, which are still open.
  AttentionFinder(Program& program, Axes axes, const OptimizeSettings& settings,
                  std::set<int>& reliedOn)
      : ExpressionFinder(program, std::move(axes)), settings_(settings), reliedOn_(reliedOn) {}

  // With the axes of the op.
  std::optional<ValueId> find(const Placed& weights, const Placed& values, Axis columns) {
    inputs_.assign(op::Attend::FirstOperand, kNone);
    nodeFor(weights);
    for (auto& [node, placed] : operands_) nodes_[node].isPair = isInside(placed);
    if (inputs_[op::Attend::Queries] == kNone || !isWorthFusing()) return std::nullopt;
    findTriangles();
    for (const ValueId lookup : lookups_)
      std::get<op::Lookup>(program_.values[lookup].op).isInRange = true;
    axes_.back() = columns;
    inputs_[op::Attend::Values] = arranged(values);
    inputs_[op::Attend::QueryPositions] =
        arranged({program_.add({op::Positions{}, {}, Number::I64, {axes_[query()]}}), {{query()}}});
    axes_[key()] = {};
    return program_.add({op::Attend{nodes_}, inputs_, Number::F32, axes_});
  }

 private:
  using Kind = ExpressionNode::Kind;

  int query() const { return static_cast<int>(axes_.size()) - 3; }
  int key() const { return query() + 1; }

  bool isInside(const Placed& placed) const override {
    return placed.axisAt(query()) != kNone && placed.axisAt(key()) != kNone;
  }

  bool isWorthFusing() const {
    const auto hasKeys = [&](const auto& operand) { return operand.second.axisAt(key()) != kNone; };
    return !axes_[key()].isFixed() || axes_[key()].width >= kShortestUnmasked ||
           std::ranges::any_of(operands_, hasKeys);
  }

  std::optional<int> specialNode(const Placed& placed) override {
    const Value value = program_[placed.value];
    if (value.is<op::Contract>()) return dotOf(placed);
    if (const auto* softmax = value.as<op::Softmax>()) {
      // A slice of the shares needs all the scores.
      const bool isWhole = placed.axisAt(key()) == softmax->axis &&
                           value.axes[softmax->axis] == axes_[key()] &&
                           placed.places[softmax->axis].start == Axis{0};
      if (!isWhole || softmax->kind == op::Softmax::Kind::Log || std::exchange(hasSoftmax_, true))
        return std::nullopt;
      const int scores = nodeFor(inputOf(placed, 0, key()));
      return addNode({softmax->kind == op::Softmax::Kind::Plain ? Kind::Softmax : Kind::SafeSoftmax,
                      Number::F32,
                      {scores}});
    }
    const auto* lookup = value.as<op::Lookup>();
    if (lookup == nullptr || !value.axes.back().isOne() || !isAlwaysInRange(*lookup, value))
      return std::nullopt;
    lookups_.push_back(placed.value);
    return addNode(
        {.kind = Kind::Lookup, .inputs = {nodeFor(inputOf(placed, 0))}, .table = lookup->table});
  }

  // If not, the ids of the pairs that are skipped would still have to be checked.
  bool isAlwaysInRange(const op::Lookup& lookup, const Value& value) const {
    const at::Tensor* table = settings_.weight(lookup.table.source);
    WeightSizes weights(settings_);
    Magnitudes magnitudes(program_, weights, INFINITY);
    const Interval ids = magnitudes.of(value.inputs[0]);
    reliedOn_.merge(magnitudes.reliedOn);
    return table != nullptr && ids.least >= 0 && ids.most < static_cast<double>(table->size(0));
  }

  std::optional<int> dotOf(const Placed& placed) {
    Placed queries = inputOf(placed, 0, key() + 1);
    Placed keys = inputOf(placed, 1, key() + 1);
    if (queries.axisAt(key()) != kNone) std::swap(queries, keys);
    const int depth = keys.axisAt(key() + 1);
    if (inputs_[op::Attend::Queries] != kNone || queries.axisAt(key()) != kNone ||
        keys.axisAt(query()) != kNone || depth == kNone || queries.axisAt(key() + 1) == kNone ||
        !program_[keys.value].axes[depth].isFixed())
      return std::nullopt;
    axes_.back() = program_[keys.value].axes[depth];
    inputs_[op::Attend::Queries] = arranged(queries);
    inputs_[op::Attend::Keys] = arranged(keys);
    return addNode({Kind::Dot});
  }

  std::optional<Affine> affineOf(const Placed& given) const {
    const Placed placed = throughViews(given);
    const Value& value = program_[placed.value];
    if (const auto* literal = value.as<op::Literal>();
        literal != nullptr && literal->values.numel() == 1) {
      const auto number = literal->values.item<double>();
      const bool isWhole = std::abs(number) <= kExactInFloats && number == std::trunc(number);
      return isWhole ? std::optional(Affine{0, 0, number}) : std::nullopt;
    }
    if (value.is<op::Positions>()) {
      const auto [axis, start] = placed.places[0];
      if (!start.isFixed() || (axis != query() && axis != key())) return std::nullopt;
      return Affine{axis == query() ? 1.0 : 0, axis == key() ? 1.0 : 0,
                    static_cast<double>(start.width)};
    }
    if (value.is<op::Cast>()) return affineOf(inputOf(placed, 0));
    const auto* map = value.as<op::Map>();
    if (map == nullptr || (map->operation != Operation::Add && map->operation != Operation::Sub))
      return std::nullopt;
    return combined(affineOf(inputOf(placed, 0)), affineOf(inputOf(placed, 1)), map->operation);
  }

  // A comparison gives the difference of its operands.
  static std::optional<Affine> combined(const std::optional<Affine>& a,
                                        const std::optional<Affine>& b, Operation operation) {
    if (!a || !b) return std::nullopt;
    const Affine sum = a->plus(*b, operation == Operation::Add ? 1 : -1);
    const bool isExact = std::abs(sum.constant) <= kExactInFloats && std::abs(sum.query) <= 1 &&
                         std::abs(sum.key) <= 1;
    return isExact ? std::optional(sum) : std::nullopt;
  }

  // A constant matrix, with queries and keys as its last two dimensions. Else undefined.
  at::Tensor constantOf(const Placed& placed) const {
    const Value& value = program_[placed.value];
    const auto* input = value.as<op::Input>();
    const auto* literal = value.as<op::Literal>();
    if (literal == nullptr && (input == nullptr || !settings_.isFixed(input->source))) return {};
    if (input != nullptr) reliedOn_.insert(input->source);
    at::Tensor all = literal != nullptr ? literal->values : *settings_.weight(input->source);
    for (const int axis : {query(), key()}) {
      const int own = placed.axisAt(axis);
      if (!placed.places[own].start.isFixed()) return {};
      all = all.slice(own, placed.places[own].start.width);
    }
    return all.movedim({placed.axisAt(query()), placed.axisAt(key())}, {-2, -1});
  }

  // Notes what follows from the positions alone. Later passes may change the operands.
  void findTriangles() {
    const bool isSquare = axes_[query()] == axes_[key()];
    std::vector<std::optional<Affine>> forms(nodes_.size());
    for (int at = 0; at < std::ssize(nodes_); ++at) {
      ExpressionNode& node = nodes_[at];
      if (node.kind == Kind::Operand) {
        forms[at] = affineOf(operands_.at(at));
        const at::Tensor all = node.isPair ? constantOf(operands_.at(at)) : at::Tensor();
        if (!all.defined() || all.size(-1) < 2) continue;
        node.ifLater = intervalOf(all.masked_select(at::ones(all.sizes(), c10::kBool).triu(1)));
        const at::Tensor lower = all.masked_select(at::ones(all.sizes(), c10::kBool).tril());
        node.isTriangle = node.ifLater->isPoint() && intervalOf(lower).isPoint();
        if (isSquare) node.ifSame = intervalOf(all.diagonal(0, -2, -1));
      }
      if (node.kind == Kind::Cast) forms[at] = forms[node.inputs[0]];
      if (node.kind != Kind::Map || node.inputs.size() != 2) continue;
      const auto form = combined(forms[node.inputs[0]], forms[node.inputs[1]], node.operation);
      if (node.operation == Operation::Add || node.operation == Operation::Sub) forms[at] = form;
      const bool orders = node.operation == Operation::Less || node.operation == Operation::AtMost;
      if (!orders || !form || form->key == 0 || form->query != -form->key) continue;
      const auto holdsAt = [&](double distance) {
        const double difference = form->key * distance + form->constant;
        return difference < 0 || (difference == 0 && node.operation == Operation::AtMost);
      };
      if (holdsAt(1) == (form->key < 0)) node.ifLater = Interval::at(holdsAt(1) ? 1 : 0);
      node.isTriangle = node.ifLater.has_value();
      if (isSquare) node.ifSame = Interval::at(holdsAt(0) ? 1 : 0);
    }
  }

  const OptimizeSettings& settings_;
  std::set<int>& reliedOn_;
  std::vector<ValueId> lookups_;
  bool hasSoftmax_ = false;
};

std::optional<ValueId> asAttention(Program& to, const Value& sum, size_t ofWeights,
                                   const OptimizeSettings& settings, std::set<int>& reliedOn) {
  const Axes weights = to[sum.inputs[ofWeights]].axes;
  const Axes values = to[sum.inputs[1 - ofWeights]].axes;
  const int key = sum.as<op::Contract>()->axis;
  const auto lengthOf = [&](int i) { return weights[i].isFixed() ? weights[i].width : INT64_MAX; };
  int query = kNone;
  int column = kNone;
  for (int i = 0; i < sum.rank(); ++i) {
    if (i == key || sum.axes[i].isOne() || sum.axes[i].isBatch) continue;
    if (weights[i].isOne() && values[i].isFixed()) column = i;
    if (values[i].isOne() && (query == kNone || lengthOf(i) >= lengthOf(query))) query = i;
  }
  if (query == kNone || column == kNone || weights[key].isOne() || weights[key] != values[key])
    return std::nullopt;

  // The batch comes first, whatever order the model has.
  std::vector<int> order;
  for (int i = 0; i < sum.rank(); ++i) {
    if (i != query && i != column && !sum.axes[i].isOne())
      order.insert(sum.axes[i].isBatch ? order.begin() : order.end(), i);
  }
  order.insert(order.end(), {query, key, column});
  Axes axes;
  for (const int i : order) axes.push_back(i == key ? weights[key] : sum.axes[i]);
  const auto placed = [&](size_t input) {
    Placed own{sum.inputs[input], std::vector<Placed::Place>(sum.rank())};
    for (int at = 0; at < std::ssize(order); ++at) {
      if (!to[own.value].axes[order[at]].isOne()) own.places[order[at]].axis = at;
    }
    return own;
  };
  const auto result = AttentionFinder(to, axes, settings, reliedOn)
                          .find(placed(ofWeights), placed(1 - ofWeights), sum.axes[column]);
  return result ? std::optional(to.arranged(*result, order, sum.rank())) : std::nullopt;
}

}  // namespace

Program fuseAttention(const Program& program, const OptimizeSettings& settings,
                      std::set<int>& reliedOn) {
  return rebuilt(program, [&](Program& to, Value value, ValueId /*id*/) {
    for (size_t i = 0; value.is<op::Contract>() && i < 2; ++i) {
      if (const auto fused = asAttention(to, value, i, settings, reliedOn)) return *fused;
    }
    return to.add(std::move(value));
  });
}

}  // namespace recfuse::rows
