#include "tools/inspect/op_times.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/runtime/static/ops.h>

#include "passes/ir/graph.h"
#include "tools/inspect/timing.h"

namespace recfuse {
namespace {

// Charges the time since the last switch to the op that was running.
class Stopwatch {
 public:
  Stopwatch(c10::Device device, size_t calls)
      : device_(device), share_(1.0 / static_cast<double>(calls)) {
    current() = this;
  }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { current() = nullptr; }

  // The hooks below are plain functions, and find it here.
  static Stopwatch*& current() {
    static thread_local Stopwatch* stopwatch = nullptr;
    return stopwatch;
  }

  void stop() {
    if (running_ != nullptr) running_->microseconds += (microsecondsOn(device_) - start_) * share_;
    running_ = nullptr;
  }
  void start(const std::string& kind, const char* mode) {
    running_ = &times_[kind];
    running_->runs += share_;
    running_->mode = mode;
    start_ = microsecondsOn(device_);
  }
  void setMode(const std::string& kind, const char* mode) { times_[kind].mode = mode; }
  const OpTimes& times() const { return times_; }

 private:
  c10::Device device_;
  double share_;
  OpTimes times_;
  OpTime* running_ = nullptr;
  double start_ = 0;
};

void tick(jit::Stack& stack) {
  const IValue kind = jit::pop(stack);
  if (Stopwatch* stopwatch = Stopwatch::current()) {
    stopwatch->stop();
    stopwatch->start(kind.toStringRef(), "interpreter");
  }
}

const jit::RegisterOperators kTick({jit::Operator("recfuse_tools::tick(str kind) -> ()",
                                                  jit::Operation(tick),
                                                  c10::AliasAnalysisKind::CONSERVATIVE)});

std::unique_ptr<at::ObserverContext> beginOp(const at::RecordFunction& op) {
  Stopwatch& stopwatch = *Stopwatch::current();
  stopwatch.stop();
  stopwatch.start(op.name(),
                  jit::SRNativeOperatorRegistry()->Has(op.name()) ? "native" : "fallback");
  return nullptr;
}

void endOp(const at::RecordFunction& op, at::ObserverContext* /*context*/) {
  Stopwatch::current()->stop();
  // Static Runtime says so only once the op has begun.
  if (op.isStaticRuntimeOutVariant()) Stopwatch::current()->setMode(op.name(), "out variant");
}

}  // namespace

OpTimes timeInInterpreter(const jit::Module& module, const std::vector<Request>& requests,
                          int rounds, c10::Device device) {
  const auto graph = module.get_method("forward").graph()->copy();
  for (Node* node : allNodes(graph->block())) {
    const Builder before(node);
    if (node->kind() != c10::prim::Constant)
      before.node("recfuse_tools::tick", before.constant(std::string(nameOf(node))), {});
  }
  const jit::Code code(graph, "forward");
  const c10::InferenceMode inference;
  Stopwatch stopwatch(device, requests.size() * static_cast<size_t>(rounds));
  for (int round = 0; round < rounds; ++round) {
    for (jit::Stack stack : requests) {
      stack.insert(stack.begin(), module._ivalue());
      jit::InterpreterState(code).run(stack);
      stopwatch.stop();
    }
  }
  return stopwatch.times();
}

OpTimes timeInStaticRuntime(const Predictor& predictor, const std::vector<Request>& requests,
                            int rounds) {
  Stopwatch stopwatch(c10::kCPU, requests.size() * static_cast<size_t>(rounds));
  const auto handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback(beginOp, endOp).scopes({at::RecordScope::STATIC_RUNTIME_OP}));
  const auto remove = c10::make_scope_exit([&] { at::removeCallback(handle); });
  for (int round = 0; round < rounds; ++round) {
    for (const Request& request : requests) predictor(request);
  }
  return stopwatch.times();
}

}  // namespace recfuse
