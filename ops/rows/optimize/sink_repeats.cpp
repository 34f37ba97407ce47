// Before:  y = map(repeat(a), repeat(b))
// After:   y = repeat(map(a, b))
//
// Each value is rebuilt with a width of 1 for the axes along which it only repeats.
#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {

Program sinkRepeats(const Program& program) {
  return rebuilt(program, [&](Program& to, Value value, ValueId id) {
    // For each axis of the result that follows its inputs', whether they all repeat along it.
    std::vector<std::optional<bool>> repeats(value.axes.size());
    for (size_t i = 0; i < value.inputs.size(); ++i) {
      const std::vector<AxisUse> uses = usesOf(program, program[id], i);
      Axes needed = to[value.inputs[i]].axes;
      for (size_t at = 0; at < uses.size(); ++at) {
        const auto [kind, result, needsRow] = uses[at];
        if (kind != AxisUse::Kind::Each) {
          needed[at] = program[program[id].inputs[i]].axes[at];
        } else if (result != kNone) {
          repeats[result] = repeats[result].value_or(true) && needed[at].isOne();
        }
      }
      value.inputs[i] = to.repeat(value.inputs[i], needed);
    }
    for (size_t at = 0; at < repeats.size(); ++at) {
      if (repeats[at].value_or(false)) value.axes[at] = {};
    }
    return value.is<op::Repeat>() ? value.inputs[0] : to.add(std::move(value));
  });
}

}  // namespace recfuse::rows
