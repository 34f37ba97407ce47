// An op registers itself by defining one OpFamily. Its kernel then serves three forms:
//   recfuse::NAME(str plan, ...) -> Tensor[]         in the dispatcher
//   recfuse::NAME_3(str plan, ...) -> three Tensors  in graphs, where the plan is parsed once
//   the Static Runtime out variant of the latter
#pragma once

#include <torch/csrc/jit/ir/ir.h>
#include <torch/library.h>

#include "ops/core/content_cache.h"
#include "ops/core/fused_op.h"

namespace recfuse {

struct OpSpec {
  const char* name;
  const char* parameters;  // after the plan
  std::shared_ptr<const FusedKernel> (*parse)(std::string_view plan);
  size_t maxOutputs = kMaxFixedOutputs;
  // The op with its backward pass. If absent or empty, autograd follows the reference.
  std::optional<std::vector<at::Tensor>> (*withGradient)(const std::string& plan,
                                                         const Arguments& arguments) = nullptr;
};

template <class Kernel, class Plan>
std::shared_ptr<const FusedKernel> parseKernel(std::string_view plan) {
  return std::make_shared<Kernel>(decodePlan<Plan>(plan));
}

class OpFamily {
 public:
  explicit OpFamily(const OpSpec& spec);

  static const std::vector<const OpFamily*>& all();
  static const OpFamily& named(std::string_view name);

  const OpSpec& spec() const { return spec_; }
  // Parses each distinct plan once.
  std::shared_ptr<const FusedKernel> kernel(std::string_view plan) const;
  // Raises unless the plan has that many outputs.
  std::shared_ptr<const FusedKernel> kernel(std::string_view plan, size_t outputs) const;

 private:
  bool writes() const { return std::string_view(spec_.parameters).find('!') != std::string::npos; }
  c10::AliasAnalysisKind aliasKind() const {
    return writes() ? c10::AliasAnalysisKind::FROM_SCHEMA : c10::AliasAnalysisKind::PURE_FUNCTION;
  }
  std::string schema(const std::string& name, const std::string& results) const {
    return name + "(str plan, " + spec_.parameters + ") -> " + results;
  }
  void registerInDispatcher();
  void registerNumberedOps() const;
  void registerOutVariants() const;

  OpSpec spec_;
  // Never destroyed: a kernel may hold memory of a GPU, whose driver ends before our statics do.
  ContentCache<FusedKernel>& kernels_ = *new ContentCache<FusedKernel>(1024);
  torch::Library library_;
  torch::Library outlines_;
};

}  // namespace recfuse
