// Runs forward in Static Runtime or in the interpreter. For a rewritten model, all paths are
// compiled at once: torch's executor would stall the first requests of each.
#pragma once

#include <torch/csrc/jit/runtime/interpreter.h>

#include "runtime/predictor.h"
#include "runtime/runtime_pool.h"

namespace recfuse {

class Engines {
 public:
  // `refusal` is what is already known against Static Runtime. Raises Error if that was asked for,
  // and cannot run the model.
  Engines(const torch::jit::Module& module, Engine asked, std::optional<std::string> refusal);

  // The first input is the module.
  c10::IValue run(torch::jit::Stack inputs) const;
  // Runs no general path, and counts nothing. False if the request raises or misses the guard.
  bool warmUp(const torch::jit::Stack& inputs) const;

  bool isStatic() const { return pool_ != nullptr; }
  const std::string& note() const { return note_; }

 private:
  // These give the result in a tuple, or None for a request that misses the guard.
  c10::IValue runFastPath(const torch::jit::Stack& inputs) const;
  c10::IValue interpret(torch::jit::Stack inputs) const;

  torch::jit::Method forward_;
  std::unique_ptr<RuntimePool> pool_;
  torch::jit::Code fast_;
  torch::jit::Code general_;
  // Auto gives Static Runtime only code that can safely run again.
  bool retries_;
  std::string note_;
};

}  // namespace recfuse
