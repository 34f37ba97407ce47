// What the Python package calls. These are torch ops, so the library needs no Python headers, and
// the GIL is released while they run. Options and results travel as JSON.
#include <torch/custom_class.h>
#include <torch/library.h>

#include <deque>
#include <mutex>

#include "passes/ir/inlining.h"
#include "passes/module/state_copier.h"
#include "runtime/model_file.h"
#include "runtime/requests.h"
#include "tools/inspect/profile.h"
#include "tools/inspect/timing.h"
#include "tools/inspect/verify.h"

namespace recfuse {
namespace {

using c10::IValue;
using torch::jit::Module;

// A path, or a module that is used as it is.
Module moduleOf(const IValue& model, c10::Device device = c10::kCPU) {
  return model.isString() ? loadModel(model.toStringRef(), device).module : model.toModule();
}

// For running a model without moving its owner's state on.
Module privateCopyOf(const IValue& model, c10::Device device) {
  return model.isString() ? moduleOf(model, device) : StateCopier().copy(model).toModule();
}

// A path, or a tuple of requests.
std::vector<Request> requestsOf(const IValue& given, const Module& module) {
  if (given.isString()) return loadRequests(given.toStringRef(), module);
  if (given.toTupleRef().elements().empty()) return {};
  c10::impl::GenericList list(c10::AnyType::get());
  for (const IValue& request : given.toTupleRef().elements()) list.push_back(request);
  return toRequests(list, module);
}

c10::Device deviceOf(const Json& options) { return {options.at("device").get<std::string>()}; }

std::tuple<IValue, std::string> optimizeModel(const IValue& model, const IValue& requests,
                                              const std::string& optionsText) {
  const Json options = Json::parse(optionsText);
  const Module module = moduleOf(model);
  const Optimized result = optimize(module, {.samples = requestsOf(requests, module),
                                             .stockOps = options.at("stock_ops"),
                                             .passes = options.at("passes"),
                                             .skip = options.at("skip"),
                                             .preserve = options.at("preserve"),
                                             .exact = options.at("exact")});
  return {result.module._ivalue(), dump(toJson(result.report))};
}

std::string verifyModels(const IValue& first, const IValue& second, const IValue& requests,
                         const std::string& optionsText) {
  const Json options = Json::parse(optionsText);
  const c10::Device device = deviceOf(options);
  const PlainModes modes;
  const auto copiesOf = [&](const IValue& model) {
    return [&] {
      const Module module = privateCopyOf(model, device);
      return options.at("eval") == true ? inEvalMode(module) : module;
    };
  };
  return dump(compareModels(
      copiesOf(first), copiesOf(second),
      [&](const Module& module) { return requestsOf(requests, module); }, device,
      options.at("exact")));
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

class BoundPredictor : public torch::CustomClassHolder {
 public:
  BoundPredictor(const IValue& model, const IValue& samples, const std::string& optionsText)
      : BoundPredictor(moduleOf(model), samples, Json::parse(optionsText), 0) {}

  IValue run(const IValue& arguments) const { return predictor_(fit(arguments)); }
  // torch takes some 10 µs to convert a dict, so the usual request comes as its values and the
  // number of its keys.
  int64_t addKeys(const c10::List<std::string>& keys) {
    const std::scoped_lock lock(mutex_);
    keys_.push_back(c10::fmap<IValue>(keys.vec()));
    return std::ssize(keys_) - 1;
  }
  IValue runDict(int64_t number, const c10::List<at::Tensor>& values, const IValue& others) const {
    std::unique_lock lock(mutex_);
    const std::vector<IValue>& keys = keys_.at(number);
    lock.unlock();
    c10::impl::GenericDict dict(c10::StringType::get(), c10::TensorType::get());
    dict.reserve(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) dict.insert(keys[i], values.get(i));
    Request request{dict};
    if (others.isTuple())
      std::ranges::copy(others.toTupleRef().elements(), std::back_inserter(request));
    return predictor_(fit(std::move(request)));
  }
  // Each is a name, the values, and the rows or None.
  void update(const IValue& given) {
    predictor_.update(c10::fmap(given.toTupleRef().elements().vec(), [](const IValue& each) {
      const auto& fields = each.toTupleRef().elements();
      return WeightUpdate{fields.at(0).toStringRef(), fields.at(1).toTensor(),
                          fields.at(2).toOptional<at::Tensor>()};
    }));
  }
  std::string engineNote() const { return predictor_.engineNote(); }
  std::vector<double> time(const IValue& arguments, int64_t calls) const {
    return timeCalls(predictor_, fit(arguments), calls, device_);
  }
  std::vector<int64_t> allocations(const IValue& arguments) const {
    const Allocations counted = countAllocations(predictor_, fit(arguments));
    return {counted.count, counted.peakBytes};
  }

 private:
  BoundPredictor(const Module& module, const IValue& samples, const Json& options, int /*overload*/)
      : device_(deviceOf(options)),
        predictor_(module, {parseEngine(options.at("engine")), device_, options.at("rewrite"),
                            requestsOf(samples, module)}) {}

  Request fit(const IValue& arguments) const {
    return fit(arguments.toTupleRef().elements().vec());
  }
  Request fit(Request request) const {
    const auto& parameters =
        predictor_.module().get_method("forward").function().getSchema().arguments();
    bool fits = request.size() + 1 == parameters.size();
    for (size_t i = 0; fits && i < request.size(); ++i)
      fits = request[i].type()->isSubtypeOf(*parameters[i + 1].type());
    return fits ? request : fitRequest(request, predictor_.module());
  }

  c10::Device device_;
  Predictor predictor_;
  mutable std::mutex mutex_;
  std::deque<std::vector<IValue>> keys_;
};

}  // namespace

TORCH_LIBRARY(recfuse_tools, library) {
  library.def("optimize", optimizeModel);
  library.def("verify", verifyModels);
  library.def("profile", profileModels);
  library.class_<BoundPredictor>("Predictor")
      .def(torch::init<IValue, IValue, std::string>())
      .def("run", &BoundPredictor::run)
      .def("add_keys", &BoundPredictor::addKeys)
      .def("run_dict", &BoundPredictor::runDict)
      .def("update", &BoundPredictor::update)
      .def("engine_note", &BoundPredictor::engineNote)
      .def("time", &BoundPredictor::time)
      .def("allocations", &BoundPredictor::allocations);
}

}  // namespace recfuse
