// Deals the arguments of recfuse::quantized_lookup out to its batches.
#pragma once

#include "ops/core/fused_op.h"
#include "ops/quantized/quantized_plan.h"

namespace recfuse {

struct BatchArguments {
  TensorSpan tables;
  TensorSpan ids;
  TensorSpan bounds;
  TensorSpan weights;
  TensorSpan warnings;
  std::optional<int64_t> size;
};

inline c10::SmallVector<BatchArguments, 4> dealArguments(const QuantizedPlan& plan,
                                                         const Arguments& arguments) {
  TensorSpan tables(arguments[0]);
  TensorSpan bags(arguments[1]);
  TensorSpan warnings(arguments[2]);
  auto sizes = arguments[4].isNone() ? c10::ArrayRef<c10::IValue>() : arguments[4].toListRef();
  c10::SmallVector<BatchArguments, 4> dealt;
  for (const TableBatch& batch : plan.batches) {
    TORCH_CHECK(tables.size() >= batch.tableCount() && bags.size() >= batch.partCount() &&
                    warnings.size() >= batch.checkCount() && !(batch.takesSize() && sizes.empty()),
                "recfuse::quantized_lookup: too few arguments for the plan");
    dealt.push_back({tables.take(batch.tableCount()), bags.take(batch.idParts),
                     bags.take(batch.boundParts), bags.take(batch.weightParts),
                     warnings.take(batch.checkCount()), std::nullopt});
    if (batch.takesSize()) dealt.back().size = std::exchange(sizes, sizes.slice(1))[0].toInt();
  }
  return dealt;
}

}  // namespace recfuse
