#include "tools/inspect/outcomes.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/randn.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/runtime/jit_exception.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "passes/ir/inlining.h"
#include "passes/module/state_copier.h"
#include "runtime/model_file.h"
#include "runtime/requests.h"

namespace recfuse {
namespace {

at::Tensor jittered(const at::Tensor& terms, int64_t seed) {
  if (terms.scalar_type() != c10::kFloat || terms.layout() != c10::kStrided) return terms;
  const at::Tensor noise =
      at::randn(terms.sizes(), at::detail::createCPUGenerator(seed), c10::kFloat);
  return terms.mul(noise.to(terms.device()).mul_(std::numeric_limits<float>::epsilon()).add_(1));
}

TORCH_LIBRARY_FRAGMENT(recfuse_tools, library) {
  library.def("jitter(Tensor(a) terms, int seed) -> Tensor(a)", jittered);
}

void jitterSums(Graph& graph, int64_t seed) {
  static const Names kSums{
      "aten::addmm",      "aten::baddbmm", "aten::batch_norm", "aten::bmm",         "aten::conv1d",
      "aten::layer_norm", "aten::linear",  "aten::matmul",     "aten::mean",        "aten::mm",
      "aten::softmax",    "aten::sum",     "aten::tensordot",  "aten::_convolution"};
  for (Node* node : allNodes(graph.block())) {
    const size_t terms = isOp(node, "aten::addmm") || isOp(node, "aten::baddbmm") ? 1 : 0;
    if (!kSums.contains(nameOf(node)) || !isTensor(node->input(terms))) continue;
    const Builder here(node);
    node->replaceInput(
        terms, here.op("recfuse_tools::jitter", {node->input(terms), here.constant(seed += 1000)},
                       c10::TensorType::get()));
  }
}

// Runs forward as torch's executor would, but for the optimizations that take minutes on a large
// model and are not what is being checked.
class Forward {
 public:
  Forward(const jit::Module& module, int64_t jitter)
      : module_(module), jitter_(jitter), code_(compile(false)) {}

  IValue run(const Request& request) {
    try {
      return runWith(code_, request);
    } catch (const jit::JITException& error) {
      if (std::string_view(error.what()).find(kNeedsGeneralPath) == std::string_view::npos) throw;
    }
    code_ = compile(true);
    return runWith(code_, request);
  }

 private:
  static constexpr const char* kNeedsGeneralPath = "recfuse: the request needs the general path";

  // A general path is as long as the original, so it waits until a request misses the guard.
  jit::Code compile(bool withGeneralPath) const {
    const std::shared_ptr<Graph> graph = module_.get_method("forward").graph()->copy();
    for (Node* call : allNodes(graph->block())) {
      if (call->kind() != c10::prim::CallMethod ||
          call->s(c10::attr::name) != "recfuse_general_forward")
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
    const std::shared_ptr<Graph> prepared = asTorchRunsIt(*graph);
    if (jitter_ != 0) jitterSums(*prepared, jitter_);
    return jit::Code(prepared, "forward");
  }

  IValue runWith(const jit::Code& code, jit::Stack stack) const {
    stack.insert(stack.begin(), module_._ivalue());
    jit::InterpreterState(code).run(stack);
    return stack.at(0);
  }

  const jit::Module& module_;
  int64_t jitter_;
  jit::Code code_;
};

Outcome runOnce(const jit::Module& module, Forward& forward, const Request& request,
                c10::Device device) {
  Outcome outcome{fitRequest(request, module, device)};
  // Both models draw the same random numbers, and the caller's generator is left as it was.
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const at::Tensor state = generator.get_state();
  const auto restore = c10::make_scope_exit([&] { generator.set_state(state); });
  try {
    // The result may be part of the module's state, which the next request changes.
    outcome.result = StateCopier(torch::isCustomClass).copy(forward.run(outcome.arguments));
  } catch (const std::exception& error) {
    outcome.error = briefMessage(error);
  }
  return outcome;
}

}  // namespace

std::vector<Outcome> runAll(const jit::Module& module, const std::vector<Request>& requests,
                            c10::Device device, int64_t jitter) {
  const PlainModes modes;
  Forward forward(module, jitter);
  return c10::fmap(
      requests, [&](const Request& request) { return runOnce(module, forward, request, device); });
}

}  // namespace recfuse
