// What the rules of our ops share: the results of a scan, and of a column plan.
#pragma once

#include "ops/offsets/scan_plan.h"
#include "ops/regroup/column_plan.h"
#include "passes/rules/call.h"

namespace recfuse {

// Of a tensor list that the node takes. Empty if they are not known.
inline c10::ArrayRef<Value*> itemsOf(const Call& call, size_t input) {
  return listElements(call.input(input)).value_or(c10::ArrayRef<Value*>());
}

// The node may be a user's own call, with a plan that is no constant or is damaged.
template <class Plan>
std::optional<Plan> validPlanOf(const Call& call) {
  const auto text = constantString(call.input(0));
  try {
    return text ? std::optional(decodePlan<Plan>(*text)) : std::nullopt;
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

// `made` has the dtypes of the plan's first sources, and `inputs` the parts of the others.
std::optional<Dtype> dtypeOfColumns(const Call& call, const ColumnPlan& plan,
                                    std::vector<Dtype> made, c10::ArrayRef<Value*> inputs);

// For a plan whose sources are matrices.
std::optional<Shape> shapeOfColumns(const Call& call, const ColumnPlan& plan,
                                    const LinearSum& rows);

}  // namespace recfuse
