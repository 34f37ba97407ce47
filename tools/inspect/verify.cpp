#include "tools/inspect/verify.h"

#include <ATen/Context.h>
#include <ATen/ops/isclose.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/runtime/jit_exception.h>
#include <torch/custom_class.h>

#include "passes/ir/inlining.h"
#include "passes/module/state_copier.h"
#include "runtime/model_file.h"
#include "runtime/requests.h"

namespace recfuse {
namespace {

class Comparison {
 public:
  explicit Comparison(bool exact) : exact_(exact) {}

  void compare(const IValue& a, const IValue& b, const std::string& place) {
    if (a.tagKind() != b.tagKind()) return differ(place, "is {} and {}", a.tagKind(), b.tagKind());
    if (a.isTensor()) return compareTensors(a.toTensor(), b.toTensor(), place);
    if (a.isList()) return compareItems(a.toListRef(), b.toListRef(), place);
    if (a.isTuple())
      return compareItems(a.toTupleRef().elements().asArrayRef(),
                          b.toTupleRef().elements().asArrayRef(), place);
    if (a.isObject()) return compareItems(a.toObjectRef().slots(), b.toObjectRef().slots(), place);
    if (a.isGenericDict()) return compareDicts(a.toGenericDict(), b.toGenericDict(), place);
    // As text, by which NaN equals NaN, and enums of two modules can be equal.
    if (!a.isCapsule() && c10::str(a) != c10::str(b))
      differ(place, "is {} and {}", c10::str(a), c10::str(b));
  }

  template <class... Args>
  void differ(const std::string& place, fmt::format_string<Args...> text, Args&&... args) {
    differences_.push_back(place + " " + fmt::format(text, std::forward<Args>(args)...));
  }

  const std::vector<std::string>& differences() const { return differences_; }
  double largestRounding() const { return largestRounding_; }

 private:
  void compareItems(c10::ArrayRef<IValue> a, c10::ArrayRef<IValue> b, const std::string& place) {
    if (a.size() != b.size()) return differ(place, "has {} and {} items", a.size(), b.size());
    for (size_t i = 0; i < a.size(); ++i) compare(a[i], b[i], fmt::format("{}[{}]", place, i));
  }

  void compareDicts(const c10::impl::GenericDict& a, const c10::impl::GenericDict& b,
                    const std::string& place) {
    if (a.size() != b.size()) return differ(place, "has {} and {} keys", a.size(), b.size());
    for (auto x = a.begin(), y = b.begin(); x != a.end(); ++x, ++y) {
      compare(x->key(), y->key(), "a key of " + place);
      compare(x->value(), y->value(), c10::str(place, "[", x->key(), "]"));
    }
  }

  void compareTensors(const at::Tensor& a, const at::Tensor& b, const std::string& place) {
    if (!a.defined() || !b.defined())
      return a.defined() == b.defined() ? void() : differ(place, "is undefined in one");
    if (a.dtype() != b.dtype())
      return differ(place, "has dtypes {} and {}", c10::str(a.dtype()), c10::str(b.dtype()));
    if (a.sizes() != b.sizes())
      return differ(place, "has shapes {} and {}", a.sizes().vec(), b.sizes().vec());
    if (a.device() != b.device())
      return differ(place, "is on {} and {}", a.device().str(), b.device().str());
    const at::Tensor x = a.to_dense();
    const at::Tensor y = b.to_dense();
    const at::Tensor same = x.eq(y).logical_or(x.ne(x).logical_and(y.ne(y)));
    if (same.all().item<bool>()) return;
    const at::Tensor wrong = same.logical_not();
    const auto largest =
        x.to(at::kDouble).sub(y.to(at::kDouble)).abs().masked_select(wrong).max().item<double>();
    // The tolerances of torch.testing.
    const double relative = a.scalar_type() == at::kHalf       ? 1e-3
                            : a.scalar_type() == at::kBFloat16 ? 1.6e-2
                                                               : 1.3e-6;
    if (!exact_ && a.is_floating_point() &&
        at::isclose(y, x, relative, 1e-5, true).all().item<bool>()) {
      largestRounding_ = std::max(largestRounding_, largest);
      return;
    }
    differ(place, "differs in {} of {} elements, by up to {:g}", wrong.sum().item<int64_t>(),
           a.numel(), largest);
  }

  bool exact_;
  std::vector<std::string> differences_;
  double largestRounding_ = 0;
};

// Runs forward as torch's executor would, but for the optimizations that take minutes on a large
// model and are not what is being checked.
class Forward {
 public:
  explicit Forward(const jit::Module& module) : module_(module), code_(compile(false)) {}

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
    return jit::Code(asTorchRunsIt(*graph), "forward");
  }

  IValue runWith(const jit::Code& code, jit::Stack stack) const {
    stack.insert(stack.begin(), module_._ivalue());
    jit::InterpreterState(code).run(stack);
    return stack.at(0);
  }

  const jit::Module& module_;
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
                            c10::Device device) {
  const PlainModes modes;
  Forward forward(module);
  return c10::fmap(
      requests, [&](const Request& request) { return runOnce(module, forward, request, device); });
}

Json compareOutcomes(const std::vector<Outcome>& firsts, const std::vector<Outcome>& seconds,
                     bool exact) {
  Comparison comparison(exact);
  std::vector<std::string> errors;
  for (size_t i = 0; i < firsts.size(); ++i) {
    const Outcome& first = firsts[i];
    const Outcome& second = seconds.at(i);
    const std::string name = fmt::format("request {}:", i);
    if (first.error && second.error) {
      errors.push_back(*first.error);
    } else if (first.error || second.error) {
      comparison.differ(name, "only the {} model raises: {}", first.error ? "first" : "second",
                        first.error.value_or(second.error.value_or("")));
    } else {
      comparison.compare(first.result, second.result, name + " the result");
    }
    comparison.compare(c10::ivalue::Tuple::create(first.arguments),
                       c10::ivalue::Tuple::create(second.arguments),
                       name + " afterwards, argument");
  }
  if (!errors.empty() && errors.size() == firsts.size()) {
    throw Error(
        fmt::format("every request raises in both models, so nothing was verified. The first: {}. "
                    "Give requests that the model accepts.",
                    errors[0]));
  }
  return {{"ok", comparison.differences().empty()},
          {"requests", firsts.size()},
          {"raised_in_both", errors.size()},
          {"largest_rounding", comparison.largestRounding()},
          {"differences", comparison.differences()}};
}

}  // namespace recfuse
