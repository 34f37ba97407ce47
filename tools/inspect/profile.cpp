#include "tools/inspect/profile.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <algorithm>

#include "ops/core/tally.h"
#include "ops/rows/cpu/step_timer.h"
#include "passes/analysis/module_state.h"
#include "passes/ir/remarks.h"
#include "passes/module/state_copier.h"
#include "runtime/model_file.h"
#include "tools/inspect/contenders.h"
#include "tools/inspect/op_times.h"
#include "tools/inspect/timing.h"
#include "tools/inspect/verify.h"

namespace recfuse {
namespace {

Json describeOps(const OpTimes& times, const NodeCounts& counts) {
  std::vector<std::pair<std::string, OpTime>> sorted(times.begin(), times.end());
  std::ranges::sort(sorted, std::greater(), [](const auto& op) { return op.second.microseconds; });
  Json ops = Json::array();
  for (const auto& [kind, time] : sorted) {
    ops.push_back({{"kind", kind},
                   {"nodes", counts.contains(kind) ? counts.at(kind) : 0},
                   {"runs", time.runs},
                   {"time_us", time.microseconds},
                   {"mode", time.mode}});
  }
  return ops;
}

// Why row programs leave the requests to torch, and how often.
Json fallbacksOf(const Contender& contender) {
  static const auto counts = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("recfuse::fallbacks", "")
                                 .typed<c10::Dict<std::string, int64_t>()>();
  const auto before = counts.call();
  for (const Request& request : contender.requests) contender.predictor(request);
  Json added = Json::object();
  for (const auto& each : counts.call()) {
    const int64_t count = each.value() - (before.contains(each.key()) ? before.at(each.key()) : 0);
    if (count > 0) added[each.key()] = count;
  }
  return added;
}

// Of each row program, for the request with the longest time.
Json stepsOf(const Contender& contender, int rounds) {
  size_t slowest = 0;
  for (size_t i = 0; i < contender.requests.size(); ++i)
    slowest = contender.median(i) > contender.median(slowest) ? i : slowest;
  rows::StepTimer timer;
  for (int round = 0; round < rounds; ++round) contender.predictor(contender.requests[slowest]);
  Json programs = Json::array();
  for (const auto& program : timer.programs()) {
    Json steps = Json::array();
    for (const auto& [text, microseconds] : program)
      steps.push_back({{"step", text}, {"time_us", microseconds / rounds}});
    programs.push_back({{"request", slowest}, {"steps", steps}});
  }
  return programs;
}

// A stock model gets its fastest way for each request. A rewritten one keeps to one engine.
Json describe(const NamedModule& model, const std::vector<Contender>& ways, c10::Device device) {
  const Contender& contender = *std::ranges::min_element(ways, {}, &Contender::sumOfMedians);
  const Predictor& predictor = contender.predictor;
  const bool planned = predictor.engine() == Engine::StaticRuntime;
  const int rounds = std::clamp(static_cast<int>(2e5 / contender.sumOfMedians()), 1, 200);
  const OpTimes interpreted =
      timeInInterpreter(predictor.module(), contender.requests, planned ? 1 : rounds, device);
  double nodesRun = 0;
  for (const auto& op : interpreted) nodesRun += op.second.runs;
  const NodeCounts counts = countNodes(predictor.module().get_method("forward").graph()->block());

  Json byRequest = Json::array();
  std::vector<double> allTimes;
  double allocations = 0;
  for (size_t i = 0; i < contender.requests.size(); ++i) {
    const Contender& way =
        isRewritten(model.module)
            ? contender
            : *std::ranges::min_element(ways, {}, [&](const auto& each) { return each.median(i); });
    const auto batch = batchOf(predictor(contender.requests[i]));
    const int64_t count = countAllocations(way.predictor, way.requests[i]).count;
    allocations += static_cast<double>(count) / static_cast<double>(contender.requests.size());
    allTimes.insert(allTimes.end(), way.times[i].begin(), way.times[i].end());
    byRequest.push_back({{"batch", batch ? Json(*batch) : Json()},
                         {"form", way.form},
                         {"engine", way.engine()},
                         {"p50_us", way.median(i)},
                         {"p99_us", percentile(way.times[i], 0.99)},
                         {"allocations", count}});
  }
  return {
      {"name", model.name},
      {"form", contender.form},
      {"engine", contender.engine()},
      {"predictor", isRewritten(model.module) ? Json(ways.back().predictor.engineNote()) : Json()},
      {"nodes_in_graph", total(counts)},
      {"nodes_run", std::round(nodesRun * 10) / 10},
      {"p50_us", percentile(allTimes, 0.5)},
      {"p99_us", percentile(allTimes, 0.99)},
      {"allocations", std::round(allocations * 10) / 10},
      {"requests", byRequest},
      {"fallbacks", fallbacksOf(contender)},
      {"programs", isRewritten(model.module) ? stepsOf(contender, rounds) : Json::array()},
      {"ops", describeOps(planned ? timeInStaticRuntime(predictor, contender.requests, rounds)
                                  : interpreted,
                          counts)}};
}

}  // namespace

std::optional<int64_t> batchOf(const IValue& result) {
  if (result.isTensor())
    return result.toTensor().dim() > 0 ? std::optional(result.toTensor().size(0)) : std::nullopt;
  std::optional<int64_t> batch;
  forEachChild(result, [&](const IValue& child) { batch = batch ? batch : batchOf(child); });
  return batch;
}

Engine parseEngine(const std::string& name) {
  if (name == "auto") return Engine::Auto;
  if (name == "static") return Engine::StaticRuntime;
  if (name == "interpreter") return Engine::Interpreter;
  throw Error(
      fmt::format("there is no engine '{}'. The engines are: auto, static, interpreter.", name));
}

Json profile(std::vector<NamedModule> models, const std::vector<Request>& requests,
             const ProfileOptions& options) {
  const auto step = [&](const std::string& text) {
    options.onStep ? options.onStep(text) : void();
  };
  // The result tells of fallbacks, so no warning need.
  const TallyScope uncounted(nullptr);
  Json result{{"device", options.device.str()},
              {"threads", at::get_num_threads()},
              {"models", Json::array()},
              {"remarks", Json::array()}};
  if (!isRewritten(models[0].module) &&
      (models.size() == 1 || (options.withRemarks && isRewritten(models[1].module)))) {
    const Optimized rewritten =
        optimize(models[0].module, {.samples = requests, .onStep = options.onStep});
    if (models.size() == 1) models.push_back({models[0].name + ", rewritten", rewritten.module});
    result["remarks"] = toJson(rewritten.report)["remarks"];
  }
  if (options.withRemarks && models.size() == 2 && toleranceOf(models[1].module)) {
    step("verifying");
    const auto copiesOf = [&](const NamedModule& model) {
      return [&] {
        return inEvalMode(
            movedTo(StateCopier().copy(model.module._ivalue()).toModule(), options.device));
      };
    };
    result["verify"] = compareModels(
        copiesOf(models[0]), copiesOf(models[1]), [&](const jit::Module&) { return requests; },
        options.device, false);
  }
  std::vector<std::vector<Contender>> contenders;
  for (const NamedModule& model : models) {
    step("warming up " + model.name);
    contenders.push_back(contendersFor(model, requests, options));
  }
  step("timing");
  constexpr double kWholeCore = 0.9;
  const double share = std::min(race(contenders, options), 1.0);
  result["core_share"] = share;
  if (share < kWholeCore) {
    result["warning"] = fmt::format(
        "the process had only {:.0f}% of a core, so the times are too long and the ratios "
        "uncertain. "
        "Stop other work, or raise its CPU limit",
        100 * share);
  }

  step("timing each op");
  for (size_t i = 0; i < models.size(); ++i)
    result["models"].push_back(describe(models[i], contenders[i], options.device));
  if (models.size() < 2) return result;
  double logarithms = 0;
  for (size_t i = 0; i < requests.size(); ++i) {
    const auto timeOf = [&](size_t model) {
      return result["models"][model]["requests"][i]["p50_us"].get<double>();
    };
    const double speedup = timeOf(0) / timeOf(1);
    logarithms += std::log(speedup);
    result["speedups"].push_back(speedup);
  }
  result["speedup"] = std::exp(logarithms / static_cast<double>(requests.size()));
  return result;
}

}  // namespace recfuse
