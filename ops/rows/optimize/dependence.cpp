#include "ops/rows/optimize/dependence.h"

namespace recfuse::rows {

Dependence::Dependence(const Program& program, const OptimizeSettings& settings)
    : program_(program) {
  for (const Value& value : program.values) {
    followsHistory.push_back(std::ranges::any_of(value.inputs, [&](ValueId input) {
      const auto isHistory = [](const Axis& axis) { return axis.history != kNone; };
      return followsHistory[input] || std::ranges::any_of(program[input].axes, isHistory);
    }));
    const auto* input = value.as<op::Input>();
    const auto isOfRequest = [&](ValueId each) -> bool { return followsRequest[each]; };
    followsRequest.push_back(input != nullptr ? settings.weight(input->source) == nullptr
                                              : value.is<op::Pad, op::Pool>() ||
                                                    std::ranges::any_of(value.inputs, isOfRequest));
  }
}

Change Dependence::thresholdOf(const Value& reader, size_t position) const {
  const auto* map = reader.as<op::Map>();
  if (map == nullptr || (map->operation != Operation::Less && map->operation != Operation::AtMost))
    return {};
  const ValueId other = reader.inputs[1 - position];
  const auto isRows = [](const Axis& axis) { return axis.isOne() || axis.isBatch; };
  if (followsHistory[other] || !std::ranges::all_of(program_[other].axes, isRows)) return {};
  return {Change::Kind::Threshold, other,
          (map->operation == Operation::AtMost) == (position == 0) ? 1 : 0};
}

}  // namespace recfuse::rows
