// What each value of a program with histories follows from.
#pragma once

#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {

// Changes and windows are found before any step along a history runs, so they cannot wait for one.
class Dependence {
 public:
  Dependence(const Program& program, const OptimizeSettings& settings);

  // A comparison of the position with a number changes at one position alone. `position` is which
  // of its inputs the position is.
  Change thresholdOf(const Value& reader, size_t position) const;

  std::vector<bool> followsHistory;
  std::vector<bool> followsRequest;

 private:
  const Program& program_;
};

}  // namespace recfuse::rows
