// Predictor, for Python. A request comes through a method with forward's own schema, so torch
// converts it once, and just as it would for the module.
#include <ATen/core/builtin_function.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "tools/inspect/profile.h"
#include "tools/inspect/timing.h"
#include "tools/python/arguments.h"

namespace recfuse {
namespace {

bool holdsClass(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::ClassType ||
         std::ranges::any_of(type->containedTypes(), holdsClass);
}

// A class only points to its methods.
struct MethodOwner : torch::CustomClassHolder {
  explicit MethodOwner(std::unique_ptr<torch::jit::Function> method) : method(std::move(method)) {}
  std::unique_ptr<torch::jit::Function> method;
};

// A module with no state, whose forward is `serve`.
IValue moduleThatCalls(std::vector<c10::Argument> parameters,
                       std::function<IValue(Request)> serve) {
  Module module(c10::QualifiedName("__torch__.recfuse.Predictor"));
  parameters.insert(parameters.begin(), c10::Argument("self", module.type()));
  auto forward = std::make_unique<torch::jit::BuiltinOpFunction>(
      c10::QualifiedName("__torch__.recfuse.Predictor.forward"),
      c10::FunctionSchema("forward", "", std::move(parameters),
                          {c10::Argument("", c10::AnyType::get())}),
      [serve = std::move(serve)](torch::jit::Stack& stack) {
        stack.erase(stack.begin());
        IValue result = serve(std::exchange(stack, {}));
        stack.push_back(std::move(result));
      });
  module.type()->addMethod(forward.get());
  module.register_attribute(
      "owner", c10::CapsuleType::get(),
      IValue::make_capsule(c10::make_intrusive<MethodOwner>(std::move(forward))));
  return module._ivalue();
}

class BoundPredictor : public torch::CustomClassHolder {
 public:
  BoundPredictor(const IValue& model, const IValue& samples, const std::string& optionsText)
      : BoundPredictor(moduleOf(model), samples, Json::parse(optionsText), 0) {}

  // It has forward's own schema.
  IValue exactCaller() const {
    return moduleThatCalls(parameters().vec(), [predictor = predictor_](Request request) {
      return (*predictor)(std::move(request));
    });
  }

  // It takes objects as they come, since a loaded model's classes are not those of Python.
  IValue caller() const {
    bool fits = true;
    std::vector<c10::Argument> taken = parameters().vec();
    for (c10::Argument& each : taken) {
      if (!holdsClass(each.type())) continue;
      each = each.cloneWithType(c10::AnyType::get());
      fits = false;
    }
    return moduleThatCalls(taken, [predictor = predictor_, fits](Request request) {
      return (*predictor)(fits ? std::move(request) : fitRequest(request, predictor->module()));
    });
  }

  // Each is a name, the values, and the rows or None.
  void update(const IValue& given) {
    predictor_->update(c10::fmap(given.toTupleRef().elements().vec(), [](const IValue& each) {
      const auto& fields = each.toTupleRef().elements();
      return WeightUpdate{fields.at(0).toStringRef(), fields.at(1).toTensor(),
                          fields.at(2).toOptional<at::Tensor>()};
    }));
  }
  std::string engineNote() const { return predictor_->engineNote(); }
  std::string counters() const { return dump(toJson(predictor_->counters())); }
  std::string tables() const { return dump(toJson(predictor_->tables())); }
  std::string report() const { return dump(toJson(predictor_->report())); }
  std::vector<double> time(const IValue& arguments, int64_t calls) const {
    return timeCalls(*predictor_, fit(arguments), calls, device_);
  }
  std::vector<int64_t> allocations(const IValue& arguments) const {
    const Allocations counted = countAllocations(*predictor_, fit(arguments));
    return {counted.count, counted.peakBytes};
  }

 private:
  BoundPredictor(const Module& module, const IValue& samples, const Json& options, int /*overload*/)
      : device_(deviceOf(options)),
        predictor_(std::make_shared<Predictor>(
            module, PredictorOptions{parseEngine(options.at("engine")), device_,
                                     options.at("rewrite"), requestsOf(samples, module),
                                     precisionOf(options), toleranceIn(options)})) {}

  c10::ArrayRef<c10::Argument> parameters() const {
    const auto& schema = predictor_->module().get_method("forward").function().getSchema();
    return c10::ArrayRef(schema.arguments()).slice(1);
  }
  Request fit(const IValue& arguments) const {
    return fitRequest(withDicts(arguments).toTupleRef().elements().vec(), predictor_->module());
  }

  c10::Device device_;
  std::shared_ptr<Predictor> predictor_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(recfuse_tools, library) {
  library.class_<BoundPredictor>("Predictor")
      .def(torch::init<IValue, IValue, std::string>())
      .def("exact_caller", &BoundPredictor::exactCaller)
      .def("caller", &BoundPredictor::caller)
      .def("update", &BoundPredictor::update)
      .def("engine_note", &BoundPredictor::engineNote)
      .def("counters", &BoundPredictor::counters)
      .def("tables", &BoundPredictor::tables)
      .def("report", &BoundPredictor::report)
      .def("time", &BoundPredictor::time)
      .def("allocations", &BoundPredictor::allocations);
}

}  // namespace recfuse
