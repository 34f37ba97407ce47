// One StaticModule, and a StaticRuntime for each call in flight.
#pragma once

#include <torch/csrc/jit/runtime/static/impl.h>

#include <mutex>

#include "passes/optimize.h"

namespace recfuse {

class RuntimePool {
 public:
  // `module` is frozen or rewritten, and its graph is edited. Raises c10::Error if Static Runtime
  // refuses it.
  explicit RuntimePool(const torch::jit::Module& module);

  c10::IValue run(const Request& request);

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
