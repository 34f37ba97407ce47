#include "ops/rows/ir/program.h"

#include <ATen/core/functional.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>

namespace recfuse::rows {
namespace {

// For the ops that find their own way along an axis. `uses` starts with each axis by itself.
void setSequenceUses(const Value& value, size_t input, const Axes& axes,
                     std::vector<AxisUse>& uses) {
  using enum AxisUse::Kind;
  const int last = static_cast<int>(uses.size()) - 1;
  for (int i = 0; i <= last; ++i) uses[i].needsRow = !axes[i].isBatch;
  if (const auto* take = value.as<op::Take>()) {
    uses[take->axis] = {input == 0 ? Takes : Rearranges};
  } else if (const auto* attend = value.as<op::Attend>()) {
    const bool isPair = std::ranges::any_of(attend->weights, [&](const ExpressionNode& node) {
      return node.isPair && node.operand == static_cast<int>(input);
    });
    uses[last - 2].needsRow = isPair;
    uses[last - 1] = {Sums, last - 1, isPair};
    uses[last] = {Rearranges};
  } else {
    uses[last] = {Rearranges};
    if (value.is<op::Recur>()) uses[last - 1] = {Scans, last - 1};
    const auto* best = value.as<op::Best>();
    if (best != nullptr && best->items) uses[last - 1] = {Rearranges};
  }
}

}  // namespace

at::Tensor WeightMatrix::given(const at::Tensor& all) const {
  const at::Tensor weights = stack != kNone ? all.select(stack, layer)
                             : rows > 0     ? all.narrow(0, firstRow, rows)
                                            : all;
  return (transposed ? weights.flatten(1).t() : weights.reshape({weights.size(0), -1}))
      .to(c10::kFloat);
}

at::Tensor WeightMatrix::merged(const WeightsOf& weightsOf) const {
  at::Tensor all = given(weightsOf(source));
  for (const WeightMatrix& next : then)
    all = all.to(c10::kDouble).mm(next.merged(weightsOf).to(c10::kDouble));
  return all.to(c10::kFloat);
}

std::vector<int> WeightMatrix::sources() const {
  std::vector all{source};
  for (const WeightMatrix& next : then) all.push_back(next.source);
  return all;
}

at::Tensor WeightMatrix::from(const WeightsOf& weightsOf) const {
  at::Tensor all = merged(weightsOf);
  if (terms.empty()) return all;
  const auto field = [&](int64_t Term::* member) {
    return at::tensor(c10::fmap(terms, [&](const Term& term) { return term.*member; }));
  };
  const int64_t depth = std::ranges::max(terms, {}, &Term::row).row + 1;
  return at::zeros({depth, all.size(1)}, c10::kFloat)
      .index_add_(0, field(&Term::row),
                  all.index_select(0, field(&Term::from)).mul_(field(&Term::sign).unsqueeze(1)));
}

std::span<const ValueId> Value::operands() const {
  const auto* product = as<op::Product>();
  return {inputs.data(), inputs.size() - (product != nullptr && product->neededIf ? 1 : 0)};
}

ValueId Program::add(Value value) {
  values.push_back(std::move(value));
  return size() - 1;
}

ValueId Program::reshape(ValueId input, Axes axes) {
  if (values[input].axes == axes) return input;
  return add({op::Reshape{}, {input}, values[input].type, std::move(axes)});
}

ValueId Program::repeat(ValueId input, Axes axes) {
  if (values[input].axes == axes) return input;
  return add({op::Repeat{}, {input}, values[input].type, std::move(axes)});
}

ValueId Program::transpose(ValueId input, std::vector<int> order) {
  if (const auto* earlier = values[input].as<op::Transpose>()) {
    for (int& from : order) from = earlier->order[from];
    input = values[input].inputs[0];
  }
  if (std::ranges::is_sorted(order)) return input;
  Axes axes;
  for (const int from : order) axes.push_back(values[input].axes[from]);
  return add({op::Transpose{std::move(order)}, {input}, values[input].type, std::move(axes)});
}

ValueId Program::cast(ValueId input, Number type) {
  return values[input].type == type ? input : add({op::Cast{}, {input}, type, values[input].axes});
}

ValueId Program::slice(ValueId input, op::Slice slice, Axis length) {
  Axes axes = values[input].axes;
  if (std::exchange(axes[slice.axis], length) == length && slice.start == Axis{0} &&
      slice.stride == 1)
    return input;
  return add({slice, {input}, values[input].type, std::move(axes)});
}

ValueId Program::pick(ValueId input, op::Pick pick) {
  const std::vector<int64_t>& positions = pick.positions;
  const Axis length{std::ssize(positions)};
  const auto jumps = [](int64_t a, int64_t b) { return b != a + 1; };
  if (std::ranges::adjacent_find(positions, jumps) == positions.end())
    return slice(input, {pick.axis, {positions[0]}}, length);
  Axes axes = values[input].axes;
  axes[pick.axis] = length;
  return add({std::move(pick), {input}, values[input].type, std::move(axes)});
}

ValueId Program::concat(std::vector<ValueId> pieces, int axis, std::optional<Axis> length) {
  if (pieces.size() == 1) return pieces[0];
  Axes axes = commonAxes(pieces);
  int64_t width = 0;
  for (const ValueId piece : pieces) width += values[piece].axes[axis].width;
  axes[axis] = length.value_or(Axis{width});
  const Number type = values[pieces[0]].type;
  return add({op::Concat{axis}, std::move(pieces), type, std::move(axes)});
}

ValueId Program::map(Operation operation, std::vector<ValueId> operands) {
  Axes axes = commonAxes(operands);
  const Number type = values[operands[0]].type;
  return add({op::Map{operation}, std::move(operands), type, std::move(axes)});
}

ValueId Program::arranged(ValueId input, const std::vector<int>& places, int rank) {
  std::vector<int> order(places.size());
  std::iota(order.begin(), order.end(), 0);
  Axes axes(rank);
  std::vector<int> placed;
  for (const int i : order) {
    if (values[input].axes[i].isOne()) continue;
    axes[places[i]] = values[input].axes[i];
    placed.push_back(places[i]);
  }
  if (!std::ranges::is_sorted(placed))
    std::ranges::stable_sort(order, {}, [&](int i) { return places[i]; });
  return reshape(transpose(input, std::move(order)), std::move(axes));
}

ValueId Program::take(ValueId input, int axis, ValueId positions) {
  Axes axes = commonAxes(std::array{input, positions});
  axes[axis] = values[positions].axes[axis];
  return add({op::Take{axis}, {input, positions}, values[input].type, std::move(axes)});
}

Axes Program::commonAxes(std::span<const ValueId> ids) const {
  Axes axes = values[ids[0]].axes;
  for (const ValueId id : ids) {
    for (size_t i = 0; i < axes.size(); ++i) {
      if (axes[i].isOne()) axes[i] = values[id].axes[i];
    }
  }
  return axes;
}

std::vector<Regrouping> regroupingsOf(const Axes& from, const Axes& to) {
  std::vector<Regrouping> all;
  int i = 0;
  int j = 0;
  const auto skipOnes = [](const Axes& axes, int& at) {
    while (at < std::ssize(axes) && axes[at].isOne()) ++at;
    return at < std::ssize(axes);
  };
  const auto takeWidth = [](const Axes& axes, int& at) {
    TORCH_INTERNAL_ASSERT(at < std::ssize(axes) && axes[at].isFixed(), "a reshape moves elements");
    return axes[at++].width;
  };
  while (skipOnes(from, i)) {
    TORCH_INTERNAL_ASSERT(skipOnes(to, j), "a reshape loses elements");
    Regrouping& own = all.emplace_back(Regrouping{i, i + 1, j, j + 1});
    if (from[i].variable != to[j].variable || from[i].width != to[j].width) {
      for (int64_t a = takeWidth(from, i), b = takeWidth(to, j); a != b;)
        a < b ? a *= takeWidth(from, i) : b *= takeWidth(to, j);
      own.fromEnd = i;
      own.toEnd = j;
    }
    i = own.fromEnd;
    j = own.toEnd;
  }
  TORCH_INTERNAL_ASSERT(!skipOnes(to, j), "a reshape adds elements");
  return all;
}

std::vector<AxisUse> usesOf(const Program& program, const Value& value, size_t input) {
  using enum AxisUse::Kind;
  const Axes& axes = program[value.inputs[input]].axes;
  std::vector<AxisUse> uses(axes.size());
  if (input >= value.operands().size()) return uses;
  if (value.is<op::Reshape>()) {
    for (const auto [from, fromEnd, to, toEnd] : regroupingsOf(axes, value.axes)) {
      const bool keeps = fromEnd == from + 1 && toEnd == to + 1;
      for (int i = from; i < fromEnd; ++i)
        uses[i] = keeps ? AxisUse{Each, to} : AxisUse{Rearranges};
    }
    return uses;
  }
  const auto* transpose = value.as<op::Transpose>();
  for (int i = 0; i < std::ssize(uses); ++i)
    uses[transpose != nullptr ? transpose->order[i] : i].result = i;
  if (value.is<op::Take, op::Scatter, op::Attend, op::Recur, op::Best>()) {
    setSequenceUses(value, input, axes, uses);
    return uses;
  }
  std::visit(
      [&]<class Kind>(const Kind& own) {
        if constexpr (requires { own.axes; }) {
          for (const int axis : own.axes) uses[axis].kind = Sums;
        } else if constexpr (requires { own.axis; }) {
          uses[own.axis] =
              value.is<op::Contract, op::Softmax>() ? AxisUse{Sums, own.axis} : AxisUse{Rearranges};
        }
      },
      value.op);
  if (value.is<op::Product, op::BatchNorm>()) uses.back() = {Rearranges};
  return uses;
}

int axisBehind(const Program& program, const Value& value, size_t input, int axis) {
  const std::vector<AxisUse> uses = usesOf(program, value, input);
  const auto found = std::ranges::find(uses, axis, &AxisUse::result);
  return found != uses.end() && found->kind == AxisUse::Kind::Each
             ? static_cast<int>(found - uses.begin())
             : kNone;
}

c10::ScalarType dtypeOf(Number type) {
  switch (type) {
    case Number::F32: return c10::kFloat;
    case Number::F16: return c10::kHalf;
    case Number::BF16: return c10::kBFloat16;
    case Number::F64: return c10::kDouble;
    case Number::I32: return c10::kInt;
    case Number::I64: return c10::kLong;
    default: return c10::kByte;
  }
}

}  // namespace recfuse::rows
