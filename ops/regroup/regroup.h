// recfuse::regroup, and the parts of it that the lookup ops share.
#pragma once

#include "ops/core/fused_op.h"
#include "ops/regroup/column_copier.h"

namespace recfuse {

using Matrices = c10::SmallVector<Matrix, 8>;

// Looks at a call's sources in turn, to learn whether the kernels can serve it.
class SourceSurvey {
 public:
  // `repeats` is the op's argument of that name.
  SourceSurvey(const ColumnPlan& plan, const c10::IValue& repeats, c10::Device device);

  // A source that the op itself computes into the outputs.
  bool add(int64_t rows, int64_t width, c10::ScalarType dtype);
  bool addInput(const at::Tensor& input);
  // All the sources that are left.
  bool addInputs(TensorSpan inputs);
  // Empty if the dtypes ask for more than one rounding.
  std::optional<Matrices> makeOutputs(c10::ArrayRef<int64_t> widths, Outputs& outputs) const;

  int64_t rows() const { return rows_; }
  const Matrices& inputs() const { return inputs_; }

 private:
  const ColumnPlan& plan_;
  c10::ArrayRef<c10::IValue> repeats_;
  c10::Device device_;
  int64_t rows_ = -1;
  c10::ScalarType promoted_ = c10::ScalarType::Undefined;
  c10::SmallVector<c10::ScalarType, 128> dtypes_;
  Matrices inputs_;
};

std::vector<int64_t> outputWidths(const ColumnPlan& plan);

std::vector<at::Tensor> regroupReference(const ColumnPlan& plan, at::TensorList inputs,
                                         const c10::IValue& repeats);

// With its backward pass. Empty if the plan is one that the reference must take.
std::optional<std::vector<at::Tensor>> regroupWithGradient(const std::string& plan,
                                                           const Arguments& arguments);

class RegroupKernel final : public FusedKernel {
 public:
  explicit RegroupKernel(ColumnPlan plan);

  const ColumnPlan& plan() const { return plan_; }
  size_t outputCount() const override { return widths_.size(); }
  bool runFast(const Arguments& arguments, Outputs& outputs) const override;
  std::vector<at::Tensor> runReference(const Arguments& arguments) const override;
  Outline outline(const Arguments& arguments) const override;

 private:
  bool runInParts(const Arguments& arguments, Outputs& outputs) const;

  ColumnPlan plan_;
  size_t inputCount_;
  std::vector<int64_t> widths_;
  ColumnCopier copier_;
  // If sources come in parts: a kernel for each list of input widths seen.
  mutable ContentCache<RegroupKernel> byWidths_{64};
};

}  // namespace recfuse
