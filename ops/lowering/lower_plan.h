#pragma once

#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>

#include "ops/rows/program.h"
#include "ops/rows/rows_plan.h"

namespace recfuse::rows {

// The calls on twins are no part of any request.
struct TwinModes {
  c10::InferenceMode inference;
  at::RecordFunctionGuard unrecorded{false};
  c10::impl::ExcludeDispatchKeyGuard noAutocast{c10::autocast_dispatch_keyset};
};

// The program for requests whose sources are like `values`. Raises if there is none.
Program lowerPlan(const RowsPlan& plan, const std::vector<c10::IValue>& values);

}  // namespace recfuse::rows
