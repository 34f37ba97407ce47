// What a model does with some requests.
#pragma once

#include "passes/optimize.h"
#include "runtime/compare/interception.h"
#include "runtime/compare/tolerance.h"

namespace recfuse {

// Each call gives a module in its first state, which the requests move on. So only one of two need
// be in memory.
using ModelMaker = std::function<torch::jit::Module()>;
using RequestMaker = std::function<std::vector<Request>(const torch::jit::Module&)>;

struct Outcome {
  Request arguments;
  c10::IValue result;
  std::optional<std::string> error;
};

struct RunOptions {
  // Of a rewritten model, run the original's code.
  bool generalPath = false;
  // Stop after this many requests.
  size_t count = SIZE_MAX;
  // If given, what intercepts the ops of each request.
  std::function<OpHandler(size_t request)> handlerFor;
};

class RECFUSE_API Runner {
 public:
  Runner(ModelMaker make, RequestMaker requests, c10::Device device);
  ~Runner();

  // Runs the model from its first state, in the mode that it is in, on a copy of each request in
  // turn. The outcomes do not hold the module.
  std::vector<Outcome> run(const RunOptions& options = {});

  // These are known after a run.
  bool isRewritten() const { return isRewritten_; }
  bool isExact() const { return isExact_; }
  const std::optional<Tolerance>& tolerance() const { return tolerance_; }

 private:
  class Forward;
  struct Loaded {
    torch::jit::Module module;
    std::vector<Request> requests;
  };

  Forward& forwardOf(const torch::jit::Module& module, bool generalPath);

  ModelMaker make_;
  RequestMaker requests_;
  c10::Device device_;
  // A small model that is run again and again is copied, and not made anew.
  std::optional<Loaded> kept_;
  // That of the last run, which serves again if the module is of the same type.
  std::unique_ptr<Forward> forward_;
  bool hasRun_ = false;
  bool isRewritten_ = false;
  bool isExact_ = false;
  std::optional<Tolerance> tolerance_;
};

}  // namespace recfuse
