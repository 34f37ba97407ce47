#pragma once

#include "ops/quantized/batch_arguments.h"

namespace recfuse {

// Runs the steps of a batch with FBGEMM's own ops, which repair, count and raise as in the
// original.
at::Tensor lookUpWithFbgemm(const TableBatch& batch, const BatchArguments& arguments);

// An empty tensor like the result. It has no rows if their number depends on data.
at::Tensor outlineBatch(const TableBatch& batch, const BatchArguments& arguments);
bool rowsDependOnData(const TableBatch& batch);

}  // namespace recfuse
