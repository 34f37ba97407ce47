// The names that the printers of the IR and of the steps share.
#pragma once

#include <c10/util/overloaded.h>
#include <fmt/ranges.h>

#include "ops/rows/ir/program.h"

namespace recfuse::rows {

const char* nameOf(Number type);
const char* nameOf(Pooling pooling);
// Such as 64, batch0, n1 for another variable, or t0 for a history.
std::string nameOf(const Axis& axis);
// Such as s3[0:16 + 32:48].
std::string nameOf(const WeightMatrix& matrix);
inline std::string suffixFor(Precision precision) {
  return precision == Precision::Float32 ? "" : fmt::format(" in {}", recfuse::nameOf(precision));
}

}  // namespace recfuse::rows
