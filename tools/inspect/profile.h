#pragma once

#include "runtime/predictor.h"
#include "tools/inspect/json.h"

namespace recfuse {

struct NamedModule {
  std::string name;
  torch::jit::Module module;
};

struct ProfileOptions {
  c10::Device device = c10::kCPU;
  // Auto takes whichever is faster for each model.
  Engine engine = Engine::Auto;
  double seconds = 2;
  std::function<void(std::string_view)> onStep;
  // These take a rewrite of the first model. With them comes the check of the second's tolerance.
  bool withRemarks = true;
};

// Times one or two models, which are on the CPU, taking turns. A model that is not rewritten runs
// in every stock way, and if it is alone, is compared with its own rewrite.
Json profile(std::vector<NamedModule> models, const std::vector<Request>& requests,
             const ProfileOptions& options);

// The first dimension of the first tensor in a result.
std::optional<int64_t> batchOf(const c10::IValue& result);

// Of a model or a request in a profile, such as "frozen, Static Runtime".
inline std::string wayOf(const Json& timed) {
  return timed["form"].get<std::string>() + ", " + timed["engine"].get<std::string>();
}

// One page that needs no other file.
std::string renderHtml(const Json& profile);

// "auto", "static" or "interpreter".
Engine parseEngine(const std::string& name);

}  // namespace recfuse
