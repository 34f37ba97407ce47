// A result of which later nodes ask only the sizes, the dtype or the device is not written. An
// empty tensor stands in for it, which has a size of 0 before the result's own.
#pragma once

#include "ops/rows/import/rows_plan.h"
#include "passes/ir/graph.h"

namespace recfuse {

// Whether a stand-in can tell the node all that it asks.
bool onlyMeasures(Node* user);
// Adds the calls that make one. `next` counts the plan's entries. Returns the stand-in's.
size_t addStandIn(rows::RowsPlan& plan, size_t entry, size_t& next);
at::Tensor standInFor(const at::Tensor& outline);
// Its users still count the dimensions as those of the result.
void skipFirstSize(Value* standIn);

}  // namespace recfuse
