// Before:  y = best(attend(lookup(ids)), seen = ids)
// After:   y = best(attend(lookup(ids)), seen = ids')
// When:    an op needs a whole row of the request, as it lies. With a value of its own for that,
// the
//          axis can still be a history for all other ops.
#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {
namespace {

// Another value like it, if it only shows a source.
std::optional<ValueId> readAgain(Program& to, ValueId id) {
  Value value = to[id];
  if (value.is<op::Reshape, op::Transpose, op::Cast>()) {
    const auto input = readAgain(to, value.inputs[0]);
    if (!input) return std::nullopt;
    value.inputs[0] = *input;
  } else if (!value.is<op::Input>()) {
    return std::nullopt;
  }
  return to.add(std::move(value));
}

}  // namespace

Program separateReads(const Program& program) {
  return rebuilt(program, [&](Program& to, Value value, ValueId /*id*/) {
    const auto* best = value.as<op::Best>();
    const bool readsSeen = value.is<op::Scatter>() || (best != nullptr && best->ifSeen);
    if (readsSeen || value.is<op::Slice, op::Pick>()) {
      ValueId& input = value.inputs[readsSeen ? 1 : 0];
      input = readAgain(to, input).value_or(input);
    }
    return to.add(std::move(value));
  });
}

}  // namespace recfuse::rows
