// What the Python package calls. These are torch ops, so the library needs no Python headers, and
// the GIL is released while they run. Options and results travel as JSON.
#include <torch/library.h>

#include "passes/ir/inlining.h"
#include "passes/module/state_copier.h"
#include "tools/inspect/profile.h"
#include "tools/inspect/verify.h"
#include "tools/python/arguments.h"

namespace recfuse {
namespace {

// For running a model without moving its owner's state on.
Module privateCopyOf(const IValue& model, c10::Device device) {
  if (model.isString()) return moduleOf(model, device);
  return movedTo(StateCopier().copy(model).toModule(), device);
}

std::tuple<IValue, std::string> optimizeModel(const IValue& model, const IValue& requests,
                                              const std::string& optionsText) {
  const Json options = Json::parse(optionsText);
  const Module module = moduleOf(model);
  const Optimized result = optimize(module, {.samples = requestsOf(requests, module),
                                             .stockOps = options.at("stock_ops"),
                                             .passes = options.at("passes"),
                                             .skip = options.at("skip"),
                                             .preserve = options.at("preserve"),
                                             .exact = options.at("exact"),
                                             .precision = precisionOf(options),
                                             .tolerance = toleranceIn(options)});
  Json report = toJson(result.report);
  report["programs"] = result.report.programs;
  return {result.module._ivalue(), dump(report)};
}

std::string verifyModels(const IValue& first, const IValue& second, const IValue& requests,
                         const std::string& optionsText) {
  const Json options = Json::parse(optionsText);
  const c10::Device device = deviceOf(options);
  const PlainModes modes;
  const auto copiesOf = [&](const IValue& model) {
    return [&] {
      const Module module = privateCopyOf(model, device);
      return options.at("for_optimize") == true ? inEvalMode(module) : module;
    };
  };
  try {
    return dump(compareModels(
        copiesOf(first), copiesOf(second),
        [&](const Module& module) { return requestsOf(requests, module); }, device,
        options.at("exact")));
  } catch (const NeedsGpu& reason) {
    if (options.at("for_optimize") != true) throw;
    return dump({{"skipped", reason.what()}});
  }
}

std::string profileModels(const IValue& given, const IValue& requests,
                          const std::string& optionsText) {
  const Json options = Json::parse(optionsText);
  std::vector<NamedModule> models;
  for (const IValue& model : given.toTupleRef().elements())
    models.push_back({options.at("names").at(models.size()), privateCopyOf(model, c10::kCPU)});
  const Json result =
      profile(models, requestsOf(requests, models.at(0).module),
              {deviceOf(options), parseEngine(options.at("engine")), options.at("seconds")});
  if (!options.at("html").is_null())
    saveText(renderHtml(result), options.at("html").get<std::string>());
  return dump(result);
}

}  // namespace

TORCH_LIBRARY(recfuse_tools, library) {
  library.def("optimize", optimizeModel);
  library.def("tables",
              [](const IValue& model) { return dump(toJson(tablesOf(moduleOf(model)))); });
  library.def("counters",
              [](const IValue& model) { return dump(toJson(countersOf(model.toModule()))); });
  library.def("verify", verifyModels);
  library.def("profile", profileModels);
}

}  // namespace recfuse
