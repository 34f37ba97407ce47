#include "tools/inspect/profile.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <algorithm>

#include "passes/analysis/module_state.h"
#include "passes/ir/remarks.h"
#include "runtime/model_file.h"
#include "runtime/requests.h"
#include "tools/inspect/op_times.h"
#include "tools/inspect/timing.h"

namespace recfuse {
namespace {

// The interpreter profiles a graph and then optimizes it, over its first calls.
constexpr int kWarmUpCalls = 4;
constexpr int kMinRounds = 5;

// A model under one engine.
struct Contender {
  size_t model;
  Predictor predictor;
  std::vector<Request> requests;
  std::vector<std::vector<double>> times;  // by request

  std::vector<double> allTimes() const {
    std::vector<double> all;
    for (const auto& each : times) all.insert(all.end(), each.begin(), each.end());
    return all;
  }
  double sumOfMedians() const {
    double sum = 0;
    for (const auto& each : times) sum += percentile(each, 0.5);
    return sum;
  }
};

// The first dimension of the first tensor in the result.
std::optional<int64_t> batchOf(const IValue& result) {
  if (result.isTensor())
    return result.toTensor().dim() > 0 ? std::optional(result.toTensor().size(0)) : std::nullopt;
  std::optional<int64_t> batch;
  forEachChild(result, [&](const IValue& child) { batch = batch ? batch : batchOf(child); });
  return batch;
}

void addContender(std::vector<Contender>& contenders, size_t index, const NamedModule& model,
                  const std::vector<Request>& requests, const PredictorOptions& options) {
  Contender contender{index, Predictor(model.module, options)};
  for (const Request& request : requests) {
    contender.requests.push_back(fitRequest(request, contender.predictor.module(), options.device));
    try {
      timeCalls(contender.predictor, contender.requests.back(), kWarmUpCalls, options.device);
    } catch (const std::exception& error) {
      throw Error(
          fmt::format("{}: request {} raises: {}. Profile with requests that the model accepts.",
                      model.name, contender.times.size(), briefMessage(error)));
    }
    contender.times.emplace_back();
  }
  contenders.push_back(std::move(contender));
}

void race(std::vector<Contender>& contenders, const ProfileOptions& options) {
  const double end = microsecondsOn(c10::kCPU) + options.seconds * 1e6;
  for (int round = 0; round < kMinRounds || microsecondsOn(c10::kCPU) < end; ++round) {
    for (Contender& contender : contenders) {
      for (size_t i = 0; i < contender.requests.size(); ++i) {
        // The first call of a turn refills the caches that the other model emptied.
        const std::vector<double> times =
            timeCalls(contender.predictor, contender.requests[i], 5, options.device);
        contender.times[i].insert(contender.times[i].end(), times.begin() + 1, times.end());
      }
    }
  }
}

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

Json describe(const std::string& name, const Contender& contender, c10::Device device) {
  const Predictor& predictor = contender.predictor;
  const bool planned = predictor.engine() == Engine::StaticRuntime;
  const int rounds = std::clamp(static_cast<int>(2e5 / contender.sumOfMedians()), 1, 200);
  const OpTimes interpreted =
      timeInInterpreter(predictor.module(), contender.requests, planned ? 1 : rounds, device);
  double nodesRun = 0;
  for (const auto& op : interpreted) nodesRun += op.second.runs;
  const NodeCounts counts = countNodes(predictor.module().get_method("forward").graph()->block());

  Json byRequest = Json::array();
  double allocations = 0;
  for (size_t i = 0; i < contender.requests.size(); ++i) {
    const auto batch = batchOf(predictor(contender.requests[i]));
    const int64_t count = countAllocations(predictor, contender.requests[i]).count;
    allocations += static_cast<double>(count) / static_cast<double>(contender.requests.size());
    byRequest.push_back({{"batch", batch ? Json(*batch) : Json()},
                         {"p50_us", percentile(contender.times[i], 0.5)},
                         {"p99_us", percentile(contender.times[i], 0.99)},
                         {"allocations", count}});
  }
  return {{"name", name},
          {"engine", planned ? "Static Runtime" : "interpreter"},
          {"nodes_in_graph", total(counts)},
          {"nodes_run", std::round(nodesRun * 10) / 10},
          {"p50_us", percentile(contender.allTimes(), 0.5)},
          {"p99_us", percentile(contender.allTimes(), 0.99)},
          {"allocations", std::round(allocations * 10) / 10},
          {"requests", byRequest},
          {"ops", describeOps(planned ? timeInStaticRuntime(predictor, contender.requests, rounds)
                                      : interpreted,
                              counts)}};
}

}  // namespace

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
  Json result{{"device", options.device.str()},
              {"threads", at::get_num_threads()},
              {"models", Json::array()},
              {"remarks", Json::array()}};
  if (!isRewritten(models[0].module) && (models.size() == 1 || isRewritten(models[1].module))) {
    const Optimized rewritten =
        optimize(models[0].module, {.samples = requests, .onStep = options.onStep});
    if (models.size() == 1) models.push_back({models[0].name + ", rewritten", rewritten.module});
    result["remarks"] = toJson(rewritten.report)["remarks"];
  }
  std::vector<Contender> contenders;
  for (size_t i = 0; i < models.size(); ++i) {
    step("warming up " + models[i].name);
    const auto add = [&](Engine engine) {
      addContender(contenders, i, models[i], requests, {engine, options.device, /*rewrite=*/false});
    };
    add(options.engine == Engine::Auto ? Engine::Interpreter : options.engine);
    try {
      if (options.engine == Engine::Auto) add(Engine::StaticRuntime);
    } catch (const Error&) {
      continue;  // the interpreter runs alone
    }
  }
  step("timing");
  race(contenders, options);

  step("timing each op");
  std::vector<double> totals;
  for (size_t i = 0; i < models.size(); ++i) {
    const Contender& fastest = *std::ranges::min_element(
        contenders, {},
        [&](const Contender& each) { return each.model == i ? each.sumOfMedians() : INFINITY; });
    totals.push_back(fastest.sumOfMedians());
    result["models"].push_back(describe(models[i].name, fastest, options.device));
  }
  if (totals.size() == 2) result["speedup"] = totals[0] / totals[1];
  return result;
}

}  // namespace recfuse
