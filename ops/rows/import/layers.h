// What the rows of the op table share: the larger ops are made of these.
#pragma once

#include "ops/rows/import/op_table.h"

namespace recfuse::rows {

inline View integer(const Call& call, int64_t value) {
  return call.to.operand(Tracked::known(value), c10::kLong);
}

// Integers are computed in 64 bits, and a result of int32 keeps the low ones.
inline View wrapped(const Call& call, const View& view) {
  return call.dtype() == c10::kInt ? call.to.converted(view, Number::I32) : view;
}

// For an op with kMakesTwin, whose result is contiguous.
Tracked withTwin(const Call& call, View view, c10::ScalarType dtype);

Tracked lookUpIn(const Call& call, const Tracked& table, const Tracked& ids);
// The same, for a vector of integer weights.
View entriesOf(const Call& call, const Tracked& table, const Tracked& ids);
// Of the first two arguments: toward 0 if it `truncates`, and else down.
View roundedQuotient(const Call& call, bool truncates);
// Along the first dimension of the first argument. `bounds` are lengths, or else offsets.
View sumsOverWindows(const Call& call, const at::Tensor& bounds, bool areLengths, bool averages);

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
