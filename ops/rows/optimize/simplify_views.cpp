#include <ATen/core/functional.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>

#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {
namespace {

ValueId simpleReshape(Program& to, ValueId input, const Axes& axes) {
  if (to[input].is<op::Reshape>()) input = to[input].inputs[0];
  const auto* literal = to[input].as<op::Literal>();
  if (literal == nullptr) return to.reshape(input, axes);
  const at::Tensor values =
      literal->values.view(c10::fmap(axes, [](const Axis& each) { return each.width; }));
  return to.add({op::Literal{values}, {}, to[input].type, axes});
}

// It may read only the pieces that it needs, and so leave the others where they are.
ValueId simpleSlice(Program& to, ValueId input, op::Slice slice, Axis length) {
  if (const Value repeat = to[input];
      repeat.is<op::Repeat>() && to[repeat.inputs[0]].axes[slice.axis].isOne()) {
    Axes axes = repeat.axes;
    axes[slice.axis] = length;
    return to.repeat(repeat.inputs[0], axes);
  }
  const Value whole = to[input].is<op::Concat>() ? to[input] : Value{};
  const auto* concat = whole.as<op::Concat>();
  const auto isFixed = [&](ValueId piece) { return to[piece].axes[slice.axis].isFixed(); };
  if (concat == nullptr || concat->axis != slice.axis || slice.stride != 1 ||
      !slice.start.isFixed() || !length.isFixed() || !std::ranges::all_of(whole.inputs, isFixed))
    return to.slice(input, slice, length);
  std::vector<ValueId> pieces;
  for (int64_t start = slice.start.width; const ValueId piece : whole.inputs) {
    const int64_t width = to[piece].axes[slice.axis].width;
    const int64_t first = std::max<int64_t>(start, 0);
    const int64_t end = std::min(start + length.width, width);
    if (first < end) pieces.push_back(simpleSlice(to, piece, {slice.axis, {first}}, {end - first}));
    start -= width;
  }
  Axes axes = whole.axes;
  axes[slice.axis] = length;
  return to.repeat(to.concat(pieces, slice.axis), axes);
}

bool movesOnlyOnes(const Program& program, const Value& value, const op::Transpose& transpose) {
  std::vector<int> order = transpose.order;
  std::erase_if(order, [&](int from) { return program[value.inputs[0]].axes[from].isOne(); });
  return std::ranges::is_sorted(order);
}

bool isIntegerZero(const Value& value) {
  const auto* literal = value.as<op::Literal>();
  return literal != nullptr && value.type == Number::I64 && !literal->values.any().item<bool>();
}

ValueId simplified(Program& to, Value value, ValueId /*id*/) {
  if (const auto* size = value.as<op::SizeOf>(); size != nullptr && size->size.isFixed())
    value.op = op::Literal{at::scalar_tensor(size->size.width, c10::kLong)};
  if (value.inputs.empty()) return to.add(std::move(value));
  const ValueId input = value.inputs[0];
  if (const auto* transpose = value.as<op::Transpose>()) {
    return movesOnlyOnes(to, value, *transpose) ? simpleReshape(to, input, value.axes)
                                                : to.transpose(input, transpose->order);
  }
  if (value.is<op::Reshape>()) return simpleReshape(to, input, value.axes);
  if (value.is<op::Repeat>()) return to.repeat(input, value.axes);
  if (const auto* slice = value.as<op::Slice>())
    return simpleSlice(to, input, *slice, value.axes[slice->axis]);
  if (const auto* take = value.as<op::Take>()) {
    const ValueId shown = to[input].is<op::Reshape>() ? to[input].inputs[0] : input;
    if (to[shown].is<op::Positions>() && !to[input].axes[take->axis].isOne())
      return value.inputs[1];
  }
  // Models spread positions over the batch in this way, which would hide where a mask changes.
  if (const auto* map = value.as<op::Map>(); map != nullptr && map->operation == Operation::Add) {
    for (const size_t i : {0, 1}) {
      if (isIntegerZero(to[value.inputs[i]])) return to.repeat(value.inputs[1 - i], value.axes);
    }
  }
  const auto* literal = to[input].as<op::Literal>();
  if (value.is<op::Cast>() && literal != nullptr && value.type == Number::F32)
    return to.add({op::Literal{literal->values.to(c10::kFloat)}, {}, value.type, value.axes});
  return to.add(std::move(value));
}

}  // namespace

Program simplifyViews(const Program& program) { return rebuilt(program, simplified); }

}  // namespace recfuse::rows
