// Before:  y = where(mask, f(product(x, w)), other)
// After:   y = where(mask, f(product(x, w, only where mask)), other)
// When:    the mask has one element for each row, and nothing else reads those rows.
#include <algorithm>

#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {
namespace {

// Which rows of a value anything needs.
struct Demand {
  enum class Kind : uint8_t { None, Masked, All };
  Kind kind = Kind::None;
  ValueId mask = kNone;
  bool neededIf = true;

  bool operator==(const Demand&) const = default;
  void add(const Demand& other) {
    *this = kind == Kind::None || *this == other ? other : Demand{Kind::All};
  }
};

Axes rowAxesOf(const Value& value) {
  Axes axes;
  std::ranges::remove_copy_if(value.axes, std::back_inserter(axes), &Axis::isInRow);
  std::ranges::sort(axes);
  return axes;
}

Demand demandOn(const Program& program, const Value& value, const Demand& own, size_t input) {
  const Value& read = program[value.inputs[input]];
  const std::vector<AxisUse> uses = usesOf(program, value, input);
  for (size_t at = 0; at < uses.size(); ++at) {
    if (!read.axes[at].isInRow() && uses[at].kind != AxisUse::Kind::Each)
      return {Demand::Kind::All};
  }
  if (rowAxesOf(read) != rowAxesOf(value)) return {Demand::Kind::All};
  const auto* map = value.as<op::Map>();
  if (map == nullptr || map->operation != Operation::Where || input == 0) return own;
  const Value& test = program[value.inputs[0]];
  const auto isRows = [](const Axis& axis) { return axis.isOne() || !axis.isInRow(); };
  const bool hidesWholeRows = test.type == Number::F32 && std::ranges::all_of(test.axes, isRows);
  return hidesWholeRows ? Demand{Demand::Kind::Masked, value.inputs[0], input == 1} : own;
}

}  // namespace

void maskProducts(Program& program) {
  std::vector<Demand> demands(program.size());
  for (const Output& output : program.outputs) demands[output.value] = {Demand::Kind::All};
  for (ValueId id = program.size() - 1; id >= 0; --id) {
    Value& value = program.values[id];
    const Demand own = value.mayRaise() ? Demand{Demand::Kind::All} : demands[id];
    for (size_t i = 0; i < value.inputs.size(); ++i)
      demands[value.inputs[i]].add(demandOn(program, value, own, i));
    auto* product = std::get_if<op::Product>(&value.op);
    if (product == nullptr || own.kind != Demand::Kind::Masked) continue;
    product->neededIf = own.neededIf;
    value.inputs.push_back(own.mask);
  }
}

}  // namespace recfuse::rows
