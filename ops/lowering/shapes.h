// Views of rows. None adds a step, unless a fixed size must become the steps of an axis.
#pragma once

#include "ops/lowering/draft.h"

namespace recfuse::rows {

Rows permuted(const Rows& rows, const std::vector<int64_t>& order);
Rows transposed(const Rows& rows, int64_t a, int64_t b);
Rows unsqueezed(Rows rows, int64_t dimension);
Rows squeezed(Rows rows, int64_t dimension);
// The size at `inferred`, if there is one, takes what the others leave.
Rows reshaped(Draft& draft, const Rows& rows, std::vector<Extent> sizes, int64_t inferred = -1);
// With the sizes from `first` to `last` as one.
Rows flattened(Draft& draft, const Rows& rows, int64_t first, int64_t last);

// Makes the steps of `axis` of a fixed size.
Rows asSteps(Draft& draft, Rows rows, int64_t dimension, int axis);
Rows positionsOf(Draft& draft, int axis);

// Gives all the same sizes, as torch broadcasts them, in each dimension but `except`.
void broadcast(Draft& draft, std::span<Rows> all, int64_t except = -1);
Rows expanded(Draft& draft, Rows rows, const std::vector<Extent>& sizes);
Rows tiled(Rows rows, const std::vector<Extent>& counts);
// The pieces have one storage.
Rows concatenated(Draft& draft, std::vector<Rows> pieces, int64_t dimension);

}  // namespace recfuse::rows
