#pragma once

#include "ops/rows/import/importer.h"
#include "ops/rows/ir/binding.h"
#include "ops/rows/optimize/optimize.h"

namespace recfuse::rows {

// Smaller products would spend more on rounding their inputs than they save. The sums of a deeper
// one could overflow, and factors change the weights for each row.
inline bool gainsByRounding(const Program& program, const Value& product) {
  const int64_t depth = program[product.inputs[0]].axes.back().width;
  const int64_t width = product.axes.back().width;
  return std::min(depth, width) >= 32 && depth * width >= 2048 && depth <= 65536 &&
         !product.as<op::Product>()->hasFactors;
}

inline void setPrecisions(Program& program, const RowsPlan& plan) {
  for (Value& value : program.values) {
    auto* product = std::get_if<op::Product>(&value.op);
    if (product != nullptr && gainsByRounding(program, value))
      product->precision = plan.sources[product->matrix.source].precision;
  }
}

// The program for requests whose sources are like `values`. Raises Declined if there is none.
inline OptimizedProgram compile(const RowsPlan& plan, const std::vector<c10::IValue>& values) {
  const TwinModes modes;
  const auto isTensor = [&](int source) { return !isQuantizedLayer(values[source]); };
  std::map<int, at::Tensor> unpacked;
  const auto weight = [&](int source) -> const at::Tensor* {
    if (!isTensor(source)) return &(unpacked[source] = weightsIn(values[source]));
    return plan.sources[source].isWeight() ? tensorIn(values[source]).rows : nullptr;
  };
  const auto isFixed = [&](int source) {
    return source != kNone &&
           (plan.sources[source].kind == Source::Kind::PackedWeight || !isTensor(source));
  };
  OptimizedProgram optimized = optimize(
      importPlan(plan, values),
      {plan.computesOnce, plan.skipsPadding, weight, isFixed, isTensor, plan.approximates});
  setPrecisions(optimized.program, plan);
  for (const int source : packedBy(optimized.program))
    require(source == kNone || isFixed(source), "it needs all the scores of its items");
  // When a packed weight changes, so does the cache that holds the program.
  std::erase_if(optimized.program.signature.tensors, [&](const ExpectedTensor& tensor) {
    return !tensor.isRead && isFixed(tensor.source) && !optimized.scored.contains(tensor.source);
  });
  return optimized;
}

// How a failure that is no Declined is reported.
inline std::string internalError(const std::exception& failure) {
  const auto* torchs = dynamic_cast<const c10::Error*>(&failure);
  const std::string message = torchs != nullptr ? torchs->msg() : failure.what();
  TORCH_WARN(
      "recfuse: internal error in a row program, whose calls torch now makes. Please report it: ",
      message);
  return "internal error: " + message.substr(0, message.find('\n'));
}

}  // namespace recfuse::rows
