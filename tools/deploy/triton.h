// A model as Triton's PyTorch backend takes it: tensors or one Dict[str, Tensor] in, and a tensor
// or a tuple of them out.
#pragma once

#include "passes/optimize.h"

namespace recfuse {

// One tensor of the requests or of the results.
struct Port {
  std::string name;
  // In each sample.
  std::vector<at::Tensor> seen;
};

struct TritonModel {
  torch::jit::Module module;
  // Where it can be tried, which is the CPU on a machine with no GPU.
  c10::Device trialDevice = c10::kCPU;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  // If it is packed, its inputs are the packs, which hold these.
  std::vector<Port> packed;
  // What a wrapper does. Empty if the module is the model itself.
  std::vector<std::string> adaptations;
};

// Runs the samples to learn the results. Raises Error, with the reason, if no wrapper can fit.
TritonModel fitForTriton(const torch::jit::Module& module, const std::vector<Request>& samples,
                         c10::Device device, bool packs);

using Tensors = std::vector<at::Tensor>;
// As Triton has them, which is with a dimension at least.
Tensors sampleOf(const std::vector<Port>& ports, size_t sample);

// Calls a copy of the model with a tensor for each input, as the backend does. Empty where it
// raises.
std::vector<std::optional<Tensors>> callAsTriton(const TritonModel& model,
                                                 const std::vector<Tensors>& requests);

// Raises Error, with the reason, unless Triton may join requests along their first dimension.
// `module` is the model inside the wrapper.
void requireBatchable(const TritonModel& model, const torch::jit::Module& module);

// A tensor for each input, without the samples' data. Empty if no such request runs.
Tensors warmUpRequest(const TritonModel& model, bool oneRow);

}  // namespace recfuse
