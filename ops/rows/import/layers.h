// What the rows of the op table share: the larger ops are made of these.
#pragma once

#include "ops/rows/import/op_table.h"

namespace recfuse::rows {

// For a float table.
Tracked lookUpIn(const Call& call, const Tracked& table, const Tracked& ids);

// An operand of a product that is not packed.
View factorOf(const Call& call, const Tracked& value);
// As linear, for weights that may be packed.
View layerOf(const Call& call, const View& view, const Tracked& weights, const Tracked* bias);
// As matmul.
View timesView(const Call& call, View left, View right);
View swapLastTwo(const Call& call, const View& view);

View softmaxOf(const Call& call, const View& view, int64_t dimension, op::Softmax::Kind kind);
// Over the last `count` dimensions.
View layerNormOf(const Call& call, const View& view, int64_t count, double epsilon,
                 const Tracked* weight, const Tracked* bias);

// 0, 1, 2 and so on along one dimension of `rank`.
View positionsAlong(const Call& call, const Extent& size, int64_t dimension, int64_t rank);
// For the last two dimensions: 1 up to that diagonal, and 0 above it.
View lowerTriangleOf(const Call& call, const View& view, int64_t diagonal);
// The request is left to torch unless all are at least `least` and less than `end`.
void checkRange(const Call& call, const View& integers, int64_t least, const Extent& end);
// As take_along_dim.
View takenFrom(const Call& call, const View& view, int64_t dimension, const View& positions);
// As x[arange(len(x)), positions].
View takenForEachRow(const Call& call, const Tracked& rows, const Tracked& positions);

}  // namespace recfuse::rows
