// What each value of a program with histories follows from.
#pragma once

#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {

// Changes and windows are found before any step along a history runs, so they cannot wait for one.
class Dependence {
 public:
  Dependence(const Program& program, const OptimizeSettings& settings) : program_(program) {
    for (const Value& value : program.values) {
      followsHistory.push_back(std::ranges::any_of(value.inputs, [&](ValueId input) {
        const auto isHistory = [](const Axis& axis) { return axis.history != kNone; };
        return followsHistory[input] || std::ranges::any_of(program[input].axes, isHistory);
      }));
      const auto* input = value.as<op::Input>();
      const auto isOfRequest = [&](ValueId each) -> bool { return followsRequest[each]; };
      followsRequest.push_back(input != nullptr
                                   ? settings.weight(input->source) == nullptr
                                   : value.is<op::Pad, op::Pool>() ||
                                         std::ranges::any_of(value.inputs, isOfRequest));
    }
  }

  // A comparison of the position with a number changes at one position alone. `position` is which
  // of its inputs the position is.
  Change thresholdOf(const Value& reader, size_t position) const {
    const auto* map = reader.as<op::Map>();
    if (map == nullptr ||
        (map->operation != Operation::Less && map->operation != Operation::AtMost))
      return {};
    const ValueId other = reader.inputs[1 - position];
    const auto isRows = [](const Axis& axis) { return axis.isOne() || axis.isBatch; };
    if (followsHistory[other] || !std::ranges::all_of(program_[other].axes, isRows)) return {};
    return {Change::Kind::Threshold, other,
            (map->operation == Operation::AtMost) == (position == 0) ? 1 : 0};
  }

  std::vector<bool> followsHistory;
  std::vector<bool> followsRequest;

 private:
  const Program& program_;
};

}  // namespace recfuse::rows
