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
};

// Times one or two models, which are on the CPU, taking turns. A model that is not rewritten is
// frozen, and if it is alone, is compared with its own rewrite.
Json profile(std::vector<NamedModule> models, const std::vector<Request>& requests,
             const ProfileOptions& options);

// One page that needs no other file.
std::string renderHtml(const Json& profile);

// "auto", "static" or "interpreter".
Engine parseEngine(const std::string& name);

}  // namespace recfuse
