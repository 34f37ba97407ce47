// The larger ops of the IR, on whole tensors, for the evaluator.
#pragma once

#include <functional>

#include "ops/rows/ir/program.h"

namespace recfuse::rows {

using at::Tensor;

Tensor mapTensors(Operation operation, const std::vector<Tensor>& operands);
Tensor castTensor(const Tensor& tensor, Number type);
Tensor safeSoftmax(const Tensor& scores, int64_t axis);

using LookUp = std::function<Tensor(const Table& table, const Tensor& ids)>;

// Each takes the inputs of its op. They skip nothing, so they also tell whether a proof was right.
Tensor attendTensors(const op::Attend& own, const std::vector<Tensor>& inputs,
                     const LookUp& lookUp);
Tensor recurTensors(const op::Recur& own, const std::vector<Tensor>& inputs, const Tensor& weights);
// `weights` is undefined if it has no items.
Tensor bestOfTensors(const op::Best& own, const std::vector<Tensor>& inputs, const Tensor& weights,
                     int64_t count, const LookUp& lookUp);
Tensor scatterTensors(const Tensor& tensor, const Tensor& positions, float value);
Tensor unpackTensor(const Tensor& best, Number type);

}  // namespace recfuse::rows
