// What every fused op is made of: a kernel, built from a plan.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ops/core/plan_text.h"
#include "ops/core/tensors.h"

namespace recfuse {

// Static Runtime plans Tensor outputs but no list, so each count of outputs has a name of its own.
inline constexpr size_t kMaxFixedOutputs = 64;

inline std::string fixedOpName(std::string_view family, size_t outputs) {
  return "recfuse::" + std::string(family) + "_" + std::to_string(outputs);
}

inline constexpr std::string_view kOddTensor =
    "a tensor has a dtype, a shape or a layout that the kernel does not take";

// The arguments after the plan.
class Arguments {
 public:
  Arguments() = default;
  explicit Arguments(c10::ArrayRef<c10::IValue> values) {
    for (const c10::IValue& value : values) add(value);
  }

  void add(const c10::IValue& value) { values_.push_back(&value); }
  const c10::IValue& operator[](size_t i) const { return *values_[i]; }
  bool needGradients() const;

 private:
  c10::SmallVector<const c10::IValue*, 6> values_;
};

// In huge pages, if it is large.
at::Tensor emptyOnCpu(c10::IntArrayRef sizes, c10::ScalarType dtype);

// The slots that results go to. A slot that holds a tensor belongs to the memory planner, and is
// filled in place.
class Outputs {
 public:
  explicit Outputs(c10::IValue* slots) : slots_(slots) {}

  // A contiguous tensor with unspecified contents.
  const at::Tensor& make(size_t slot, c10::IntArrayRef sizes, c10::ScalarType dtype,
                         c10::Device device);
  // `result` must not share memory with an input.
  void adopt(size_t slot, const at::Tensor& result);

  // Says why torch makes some or all of the results. Returns false, as runFast then does.
  bool leaveToTorch(std::string_view reason) {
    whyLeft_ = reason;
    return false;
  }
  const std::string& whyLeft() const { return whyLeft_; }

 private:
  c10::IValue* slots_;
  std::string whyLeft_;
};

// Empty tensors like the results.
struct Outline {
  std::vector<at::Tensor> results;
  // The results whose first size depends on data. It is the same for all, and stands here as 0.
  std::vector<int64_t> unsized;
};

// Immutable once built, and shared by all threads.
class FusedKernel {
 public:
  virtual ~FusedKernel() = default;
  virtual size_t outputCount() const = 0;
  // Returns false for arguments that the kernels do not cover.
  virtual bool runFast(const Arguments& arguments, Outputs& outputs) const = 0;
  // The op's meaning, in ATen calls. It takes the rest: odd ranks and dtypes, and gradients.
  virtual std::vector<at::Tensor> runReference(const Arguments& arguments) const = 0;
  // For meta tensors, whose sizes may be symbolic.
  virtual Outline outline(const Arguments& arguments) const { return {runReference(arguments)}; }

  std::vector<at::Tensor> runToList(const Arguments& arguments) const;
  void run(const Arguments& arguments, Outputs& outputs) const;
  // As a part of a model, for which its fallbacks and errors count.
  void runCounted(std::string_view name, const Arguments& arguments, Outputs& outputs) const;
};

}  // namespace recfuse
