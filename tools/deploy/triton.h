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
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  // What a wrapper does. Empty if the module is the model itself.
  std::vector<std::string> adaptations;
};

// Runs the samples to learn the results. Raises Error, with the reason, if no wrapper can fit.
TritonModel fitForTriton(const torch::jit::Module& module, const std::vector<Request>& samples,
                         c10::Device device);

// The text of config.pbtxt.
std::string tritonConfig(const TritonModel& model, c10::Device device);

}  // namespace recfuse
