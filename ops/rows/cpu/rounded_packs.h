// Weights in int8 and bfloat16.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/rows/cpu/kernels/product_jobs.h"

namespace recfuse::rows {

// A tensor whose data is a RoundedWeights, for a matrix with a row for each input. Undefined if a
// weight is not finite, or nearly so.
at::Tensor packRounded(const at::Tensor& matrix, Dot dot,
                       std::shared_ptr<InputCounts> counts = nullptr);

}  // namespace recfuse::rows
