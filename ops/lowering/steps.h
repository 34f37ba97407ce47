// Adds the steps that compute. Each has as few rows as its operands allow.
#pragma once

#include "ops/lowering/shapes.h"

namespace recfuse::rows {

Rows converted(Draft& draft, const Rows& rows, Storage storage);
// The operands are all F32 or all I64, and so is the result.
Rows mapped(Draft& draft, Operation operation, std::vector<Rows> operands);
// For F32. The dimensions stay, with a size of 1.
Rows reduced(Draft& draft, Operation operation, const Rows& rows,
             const std::vector<int64_t>& dimensions);
// The value of a size, as I64.
Rows valueOfSize(Draft& draft, Extent size);

struct PackedMatrix {
  int source;
  bool transposed;
  at::Tensor weights;
};

// Along the last dimension. With `splits`, columns that have fewer rows get a product of their own.
Rows timesWeights(Draft& draft, const Rows& rows, const PackedMatrix& matrix,
                  const std::optional<Rows>& bias, bool splits);
// As matmul, for two of at least two dimensions.
Rows timesRows(Draft& draft, Rows left, Rows right);

}  // namespace recfuse::rows
