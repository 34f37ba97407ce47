// The arithmetic of intervals.
#pragma once

#include <span>

#include "ops/rows/ir/expression.h"

namespace recfuse::rows {

Interval mapIntervals(Operation operation, std::span<const Interval> operands, Number type);
Interval castInterval(const Interval& interval, Number from, Number to);
Interval productOf(const Interval& a, const Interval& b);
// Of up to `count` terms, in any order.
Interval sumOf(const Interval& terms, double count);
// Of a softmax. It is NaN if all its inputs are minus infinity.
Interval sharesOf(const Interval& scores, bool mayAllBeHidden);

}  // namespace recfuse::rows
