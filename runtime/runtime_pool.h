// One StaticModule, and a StaticRuntime for each call in flight.
#pragma once

#include <torch/csrc/jit/runtime/static/impl.h>

#include <mutex>

namespace recfuse {

class RuntimePool {
 public:
  // Raises c10::Error if Static Runtime refuses the graph.
  explicit RuntimePool(const std::shared_ptr<torch::jit::Graph>& graph);

  // The first input is the module.
  c10::IValue run(const torch::jit::Stack& inputs);

 private:
  // torch's own out variants keep the dtype of their first call, so a runtime only ever sees
  // requests of one signature.
  struct Idle {
    size_t signature;
    std::unique_ptr<torch::jit::StaticRuntime> runtime;
  };

  std::unique_ptr<torch::jit::StaticRuntime> take(size_t signature);
  void giveBack(Idle idle);

  torch::jit::StaticModule module_;
  std::mutex mutex_;
  std::vector<Idle> idle_;  // the most recently used last
};

}  // namespace recfuse
