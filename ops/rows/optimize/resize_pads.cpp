// Before:  y = concat(f(pad(ids, n)), filler), of m positions;  z = f(pad(ids, n))[:m]
// After:   y = where(position < n, f(pad(ids, m)), filler);     z = f(pad(ids, m))
// When:    f treats the positions one by one, and nothing else needs its products. The axis is then
//          one from the pad on, and so can be a history.
#include <map>

#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {
namespace {

class Resizer {
 public:
  Resizer(Program& program, Axis length) : program_(program), length_(length) {}

  // A value that starts as that one does along the axis, and has the new length.
  std::optional<ValueId> resized(ValueId id, int axis) {
    if (program_[id].axes[axis].isOne()) return id;
    if (const auto known = known_.find({id, axis}); known != known_.end()) return known->second;
    const Value value = program_[id];
    const bool isPad = value.is<op::Pad>() && axis == 1;
    if (value.mayRaise() || (value.inputs.empty() && !isPad && !value.is<op::Positions>()))
      return std::nullopt;
    Value other = value;
    other.axes[axis] = length_;
    for (size_t i = 0; i < value.inputs.size(); ++i) {
      const int behind = axisBehind(program_, value, i, axis);
      const auto input = behind != kNone ? resized(value.inputs[i], behind) : std::nullopt;
      if (!input) return std::nullopt;
      other.inputs[i] = *input;
    }
    hasPad |= isPad;
    return known_[{id, axis}] = program_.add(std::move(other));
  }

  bool hasPad = false;

 private:
  Program& program_;
  Axis length_;
  std::map<std::pair<ValueId, int>, ValueId> known_;
};

// Without its repeats, if it is the same in all positions.
std::optional<ValueId> fillerOf(const Program& program, ValueId id, int axis) {
  while (program[id].is<op::Repeat>()) id = program[id].inputs[0];
  return program[id].axes[axis].isOne() ? std::optional(id) : std::nullopt;
}

// The axis along which the value only cuts off or fills up the end of its first input, or kNone.
int resizedAxisOf(const Program& program, const Value& value) {
  if (const auto* slice = value.as<op::Slice>())
    return slice->start == Axis{0} && slice->stride == 1 ? slice->axis : kNone;
  const auto* concat = value.as<op::Concat>();
  return concat != nullptr && value.inputs.size() == 2 &&
                 fillerOf(program, value.inputs[1], concat->axis)
             ? concat->axis
             : kNone;
}

ValueId filledUp(Program& program, ValueId whole, const Value& concat, int axis) {
  const Axis added = program[concat.inputs[1]].axes[axis];
  if (!added.isFixed() && program.signature.variables[added.variable].most == 0) return whole;
  const ValueId positions = program.add({op::Positions{}, {}, Number::I64, {concat.axes[axis]}});
  const ValueId end =
      program.add({op::SizeOf{program[concat.inputs[0]].axes[axis]}, {}, Number::I64});
  const ValueId isReal =
      program.map(Operation::Less, {program.arranged(positions, {axis}, concat.rank()),
                                    program.arranged(end, {}, concat.rank())});
  return program.map(Operation::Where, {program.cast(isReal, concat.type), whole,
                                        fillerOf(program, concat.inputs[1], axis).value_or(kNone)});
}

int64_t costlyOpsOf(const Program& program) {
  return std::ranges::count_if(
      program.values, [](const Value& value) { return value.is<op::Product, op::Contract>(); });
}

std::optional<Program> withPadsResizedFor(const Program& program, ValueId id) {
  const Value& value = program[id];
  const int axis = resizedAxisOf(program, value);
  if (axis == kNone || program[value.inputs[0]].axes[axis].isOne()) return std::nullopt;
  Program next = program;
  Resizer resizer(next, value.axes[axis]);
  std::optional<ValueId> whole = resizer.resized(value.inputs[0], axis);
  if (!whole || !resizer.hasPad) return std::nullopt;
  if (value.is<op::Concat>()) whole = filledUp(next, *whole, value, axis);
  next.values[id] = {op::Repeat{}, {*whole}, value.type, value.axes};
  next = simplifyViews(pruned(next));
  return costlyOpsOf(next) <= costlyOpsOf(program) ? std::optional(std::move(next)) : std::nullopt;
}

}  // namespace

Program resizePads(Program program) {
  for (ValueId id = 0; id < program.size(); ++id) {
    if (auto next = withPadsResizedFor(program, id)) {
      program = std::move(*next);
      id = 0;
    }
  }
  return program;
}

}  // namespace recfuse::rows
