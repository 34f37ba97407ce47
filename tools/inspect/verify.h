#pragma once

#include "runtime/compare/outcomes.h"
#include "tools/inspect/json.h"

namespace recfuse {

// The model's quantized tables were placed on a GPU, so FBGEMM runs it on no other device.
struct NeedsGpu : Error {
  using Error::Error;
};

// Runs both on a copy of each request in turn, and compares results, errors and writes to the
// request. They may differ by the first one's rounding (see docs/check.md), unless `exact`, or one
// was rewritten with `exact` and the other is no rewrite that may round. One that has a tolerance
// is held to that. Raises Error if every request raised in both, which would show nothing.
Json compareModels(const ModelMaker& first, const ModelMaker& second, const RequestMaker& requests,
                   c10::Device device, bool exact);

}  // namespace recfuse
