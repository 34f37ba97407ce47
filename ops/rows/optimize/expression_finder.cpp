#include "ops/rows/optimize/expression_finder.h"

namespace recfuse::rows {

int Placed::axisAt(int axis) const {
  const auto found = std::ranges::find(places, axis, &Place::axis);
  return found != places.end() ? static_cast<int>(found - places.begin()) : kNone;
}

int ExpressionFinder::addNode(ExpressionNode node) {
  nodes_.push_back(std::move(node));
  return static_cast<int>(nodes_.size()) - 1;
}

Placed ExpressionFinder::inputOf(const Placed& placed, size_t input, int summed) const {
  const Value& value = program_[placed.value];
  Placed own{value.inputs[input]};
  for (const AxisUse& use : usesOf(program_, value, input)) {
    const bool isOne = program_[own.value].axes[own.places.size()].isOne();
    own.places.push_back(isOne                             ? Placed::Place{}
                         : use.kind == AxisUse::Kind::Each ? placed.places[use.result]
                                                           : Placed::Place{summed});
  }
  return own;
}

Placed ExpressionFinder::throughViews(Placed placed) const {
  while (true) {
    const Value& value = program_[placed.value];
    if (const auto* slice = value.as<op::Slice>()) {
      Placed::Place& place = placed.places[slice->axis];
      if (place.axis == kNone || place.start != Axis{0} || slice->stride != 1) return placed;
      place.start = slice->start;
      placed.value = value.inputs[0];
      continue;
    }
    if (!value.is<op::Reshape, op::Transpose, op::Repeat>()) return placed;
    const auto regroups = [](const AxisUse& use) { return use.kind != AxisUse::Kind::Each; };
    if (std::ranges::any_of(usesOf(program_, value, 0), regroups)) return placed;
    placed = inputOf(placed, 0);
  }
}

ValueId ExpressionFinder::arranged(const Placed& placed) {
  ValueId value = placed.value;
  std::vector<int> places;
  for (const auto& [axis, start] : placed.places) {
    if (axis != kNone)
      value = program_.slice(value, {static_cast<int>(places.size()), start}, axes_[axis]);
    places.push_back(axis);
  }
  return program_.arranged(value, places, static_cast<int>(axes_.size()));
}

int ExpressionFinder::nodeFor(const Placed& given) {
  using Kind = ExpressionNode::Kind;
  const Placed placed = throughViews(given);
  if (const auto known = known_.find(placed); known != known_.end()) return known->second;
  const Value value = program_[placed.value];
  std::optional<int> node;
  if (isInside(placed) && value.is<op::Map, op::Cast>()) {
    ExpressionNode own{Kind::Cast, value.type};
    if (const auto* map = value.as<op::Map>()) own = {Kind::Map, value.type, {}, map->operation};
    for (size_t i = 0; i < value.inputs.size(); ++i)
      own.inputs.push_back(nodeFor(inputOf(placed, i)));
    node = addNode(std::move(own));
  } else if (isInside(placed)) {
    node = specialNode(placed);
  }
  if (!node) {
    node = addNode(
        {.kind = Kind::Operand, .type = value.type, .operand = static_cast<int>(inputs_.size())});
    inputs_.push_back(arranged(placed));
    operands_.emplace(*node, placed);
  }
  return known_[placed] = *node;
}

}  // namespace recfuse::rows
