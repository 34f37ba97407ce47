#include "tools/inspect/contenders.h"

#include <fmt/format.h>

#include <ranges>

#include "passes/module/state_copier.h"
#include "runtime/model_file.h"
#include "runtime/requests.h"
#include "tools/inspect/timing.h"

namespace recfuse {
namespace {

// The interpreter profiles a graph and then optimizes it, over its first calls.
constexpr int kWarmUpCalls = 4;
constexpr int kMinRounds = 5;

Contender warmedUp(const std::string& form, const NamedModule& model,
                   const std::vector<Request>& requests, Engine engine, c10::Device device) {
  Contender contender{form, Predictor(model.module, {engine, device, /*rewrite=*/false})};
  for (const Request& request : requests) {
    contender.requests.push_back(fitRequest(request, contender.predictor.module(), device));
    try {
      timeCalls(contender.predictor, contender.requests.back(), kWarmUpCalls, device);
    } catch (const std::exception& error) {
      throw Error(
          fmt::format("{}: request {} raises: {}. Profile with requests that the model accepts.",
                      model.name, contender.times.size(), briefMessage(error)));
    }
    contender.times.emplace_back();
  }
  return contender;
}

// As torch.jit.freeze leaves it, and so with batch norm folded. The result has a graph of its own.
jit::Module frozenCopyOf(const jit::Module& module) {
  return module.hasattr("training") ? jit::freeze(inEvalMode(module)) : module.clone(true);
}

}  // namespace

std::string Contender::engine() const {
  return predictor.engine() == Engine::StaticRuntime ? "Static Runtime" : "interpreter";
}

double Contender::median(size_t request) const { return percentile(times[request], 0.5); }

double Contender::sumOfMedians() const {
  double sum = 0;
  for (size_t i = 0; i < times.size(); ++i) sum += median(i);
  return sum;
}

std::vector<Contender> contendersFor(const NamedModule& model, const std::vector<Request>& requests,
                                     const ProfileOptions& options) {
  const bool isFree = options.engine == Engine::Auto;
  const Engine first = isFree ? Engine::Interpreter : options.engine;
  std::vector<Contender> contenders;
  const auto add = [&](const std::string& form, const jit::Module& module, Engine engine) {
    contenders.push_back(warmedUp(form, {model.name, module}, requests, engine, options.device));
  };
  const auto tolerate = [](const auto& attempt) {
    try {
      attempt();
    } catch (const std::exception&) {
      return;  // torch has no such way to run this model
    }
  };
  if (isRewritten(model.module)) {
    add("rewritten", model.module, first);
    // Static Runtime only where Predictor would take it.
    if (isFree) add("rewritten", model.module, Engine::Auto);
    return contenders;
  }
  tolerate([&] { add("frozen", frozenCopyOf(model.module), first); });
  if (contenders.empty()) add("as saved", model.module, first);
  if (isFree) tolerate([&] { add("frozen", frozenCopyOf(model.module), Engine::StaticRuntime); });
  if (options.device.is_cpu()) {
    tolerate([&] {
      jit::Module frozen = frozenCopyOf(model.module);
      add("optimize_for_inference", jit::optimize_for_inference(frozen), first);
    });
  }
  return contenders;
}

double race(std::vector<std::vector<Contender>>& models, const ProfileOptions& options) {
  const double start = microsecondsOn(c10::kCPU);
  const double ranBefore = microsecondsOnCore();
  const double end = start + options.seconds * 1e6;
  for (int round = 0; round < kMinRounds || microsecondsOn(c10::kCPU) < end; ++round) {
    for (Contender& contender : std::views::join(models)) {
      for (size_t i = 0; i < contender.requests.size(); ++i) {
        // The first call of a turn refills the caches that the other model emptied.
        const std::vector<double> times =
            timeCalls(contender.predictor, contender.requests[i], 5, options.device);
        contender.times[i].insert(contender.times[i].end(), times.begin() + 1, times.end());
      }
    }
  }
  return (microsecondsOnCore() - ranBefore) / (microsecondsOn(c10::kCPU) - start);
}

}  // namespace recfuse
