// The tensors that a program returns, and where its steps write them.
#pragma once

#include "ops/core/fused_op.h"
#include "ops/rows/ir/binding.h"

namespace recfuse::rows {

class ResultTensors {
 public:
  ResultTensors(const Program& program, const Binding& binding, Outputs& outputs);

  // For each result: its rows, by batch and then by history.
  c10::ArrayRef<char*> places() const { return places_; }
  // With the axes of the output's value.
  at::Tensor byAxes(size_t output) const;
  // Moves those that the steps could not write in place.
  void finish() const;

 private:
  const Program& program_;
  const Binding& binding_;
  c10::SmallVector<const at::Tensor*, 4> results_;
  c10::SmallVector<char*, 4> places_;
  std::vector<std::pair<size_t, at::Tensor>> staged_;
};

}  // namespace recfuse::rows
