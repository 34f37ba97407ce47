#include "runtime/compare/outcomes.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/jit_exception.h>
#include <torch/custom_class.h>

#include "ops/core/tally.h"
#include "passes/analysis/module_state.h"
#include "passes/ir/inlining.h"
#include "passes/module/state_copier.h"
#include "runtime/fast_path.h"
#include "runtime/model_file.h"
#include "runtime/requests.h"

namespace recfuse {
namespace {

constexpr size_t kMaxKeptBytes = size_t{256} << 20;

// A TorchBind object hides its size, and may refuse to be copied.
bool fitsIn(size_t& bytes, const IValue& value) {
  if (torch::isCustomClass(value)) return false;
  if (value.isTensor() && value.toTensor().defined()) {
    const size_t own = value.toTensor().numel() * value.toTensor().element_size();
    return own <= std::exchange(bytes, bytes - std::min(own, bytes));
  }
  bool fits = true;
  forEachChild(value, [&](const IValue& child) { fits = fits && fitsIn(bytes, child); });
  return fits;
}

}  // namespace

// Runs forward as torch's executor would, but for the optimizations that take minutes on a large
// model and are not what is being checked.
class Runner::Forward {
 public:
  explicit Forward(std::shared_ptr<Graph> source)
      : source_(std::move(source)), code_(compile(false)) {}

  const std::shared_ptr<Graph>& source() const { return source_; }

  Outcome runOnce(const jit::Module& module, const Request& request, c10::Device device,
                  const OpHandler& handler) {
    Outcome outcome{fitRequest(request, module, device)};
    // Both models draw the same random numbers, and the caller's generator is left as it was.
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const at::Tensor state = generator.get_state();
    const auto restore = c10::make_scope_exit([&] { generator.set_state(state); });
    try {
      // The result may be part of the module's state, which the next request changes.
      outcome.result =
          StateCopier(torch::isCustomClass).copy(run(module, outcome.arguments, handler));
    } catch (const std::exception& error) {
      outcome.error = briefMessage(error);
    }
    return outcome;
  }

 private:
  static constexpr const char* kNeedsGeneralPath = "recfuse: the request needs the general path";

  IValue run(const jit::Module& module, const Request& request, const OpHandler& handler) {
    try {
      return runOn(module, request, handler);
    } catch (const jit::JITException& error) {
      if (std::string_view(error.what()).find(kNeedsGeneralPath) == std::string_view::npos) throw;
    }
    code_ = compile(true);
    return runOn(module, request, handler);
  }

  // A general path is as long as the original, so it waits until a request misses the guard.
  jit::Code compile(bool withGeneralPath) const {
    const std::shared_ptr<Graph> graph = source_->copy();
    for (Node* call : allNodes(graph->block())) {
      if (call->kind() != c10::prim::CallMethod || call->s(c10::attr::name) != kGeneralForward)
        continue;
      if (withGeneralPath) {
        jit::GraphFunction* callee = jit::tryToGraphFunction(call);
        jit::inlineCallTo(call, callee, callee->graph().get());
        continue;
      }
      const Builder here(call);
      here.raise(kNeedsGeneralPath);
      call->output()->replaceAllUsesWith(
          here.op("prim::Uninitialized", {}, call->output()->type()));
      call->destroy();
    }
    return jit::Code(asTorchRunsIt(*graph), "forward");
  }

  IValue runOn(const jit::Module& module, jit::Stack stack, const OpHandler& handler) const {
    stack.insert(stack.begin(), module._ivalue());
    if (handler) {
      const Interception interception(handler);
      // A fork stays on this thread, so that its ops are seen too, and in one order.
      jit::InterpreterState(code_, [](const std::function<void()>& task) { task(); }).run(stack);
    } else {
      jit::InterpreterState(code_).run(stack);
    }
    return stack.at(0);
  }

  std::shared_ptr<Graph> source_;
  jit::Code code_;
};

Runner::Runner(ModelMaker make, RequestMaker requests, c10::Device device)
    : make_(std::move(make)), requests_(std::move(requests)), device_(device) {}

Runner::~Runner() = default;

Runner::Forward& Runner::forwardOf(const jit::Module& module, bool generalPath) {
  const std::shared_ptr<Graph> source =
      module
          .get_method(generalPath && module.find_method(kGeneralForward) ? kGeneralForward
                                                                         : "forward")
          .graph();
  if (forward_ == nullptr || forward_->source() != source)
    forward_ = std::make_unique<Forward>(source);
  return *forward_;
}

std::vector<Outcome> Runner::run(const RunOptions& options) {
  std::optional<Loaded> loaded = std::exchange(kept_, std::nullopt);
  if (!loaded) {
    const jit::Module made = make_();
    loaded = {made, requests_(made)};
    isRewritten_ = recfuse::isRewritten(made);
    isExact_ = recfuse::isExact(made);
    tolerance_ = toleranceOf(made);
  }
  const PlainModes modes;
  const TallyScope uncounted(nullptr);
  size_t room = kMaxKeptBytes;
  const bool keeps = std::exchange(hasRun_, true) && fitsIn(room, loaded->module._ivalue());
  const jit::Module module =
      keeps ? StateCopier().copy(loaded->module._ivalue()).toModule() : loaded->module;
  Forward& forward = forwardOf(module, options.generalPath);
  std::vector<Outcome> outcomes;
  for (size_t i = 0; i < std::min(options.count, loaded->requests.size()); ++i) {
    outcomes.push_back(forward.runOnce(module, loaded->requests[i], device_,
                                       options.handlerFor ? options.handlerFor(i) : OpHandler()));
  }
  if (keeps) kept_ = std::move(loaded);
  // The code of a frozen model holds its weights.
  if (!keeps && !module.hasattr("training")) forward_.reset();
  return outcomes;
}

}  // namespace recfuse
