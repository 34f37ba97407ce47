// Decides which regroupings of a graph may become one. ops/regroup/open_plan.h works out the plan.
#pragma once

#include <list>

#include "passes/fusions/regroup/regroupings.h"

namespace recfuse {

// Merges those that share a source, composes those that chain, and takes in the splits and casts
// that follow. `all` is in graph order. The graph is not changed.
void combineRegroupings(std::list<Regrouping>& all, Rewriter& rewriter);

// Whether nothing but `reader` sees the value.
bool feedsOnly(Value* value, const Regrouping& reader);

}  // namespace recfuse
