// The ops that look into a request, or call an object. They exist only in graphs.
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/static/ops.h>

#include "ops/core/node_plan.h"
#include "ops/core/tally.h"
#include "ops/core/tensors.h"
#include "ops/request/request_probe.h"

namespace recfuse {
namespace {

namespace jit = torch::jit;

std::shared_ptr<const RequestMatcher> parseMatcher(std::string_view plan) {
  static ContentCache<RequestMatcher> matchers(1024);
  return matchers.get(
      plan, [&] { return std::make_shared<RequestMatcher>(decodePlan<RequestPlan>(plan)); });
}

void requestMatches(jit::Stack& stack) {
  const auto& matcher =
      parsedPlan<RequestMatcher>(jit::peek(stack, 0, 3), "request_matches", parseMatcher);
  const TensorSpan constants(jit::peek(stack, 1, 3));
  const c10::Device device = constants.empty() ? c10::kCPU : constants[0].device();
  bool matches = matcher.isFor(device);
  if (const auto miss = matches ? matcher.firstMiss(device, stack.back()) : std::nullopt) {
    matches = false;
    countMiss(*matcher.reasonFor(*miss, stack.back()));
  }
  jit::drop(stack, 3);
  stack.emplace_back(matches);
}

struct KeysToRead {
  DictReader reader;
  std::vector<size_t> order;  // a list may hold a key twice
};

std::shared_ptr<const KeysToRead> parseKeys(std::string_view plan) {
  std::unordered_map<std::string, size_t> numbers;
  std::vector<std::string> distinct;
  std::vector<size_t> order;
  for (const std::string& key : decodePlan<KeysPlan>(plan).keys) {
    if (numbers.try_emplace(key, distinct.size()).second) distinct.push_back(key);
    order.push_back(numbers[key]);
  }
  return std::make_shared<KeysToRead>(DictReader(std::move(distinct)), std::move(order));
}

void dictValues(jit::Stack& stack) {
  const c10::IValue dict = jit::pop(stack);
  const auto& [reader, order] = parsedPlan<KeysToRead>(stack.back(), "dict_values", parseKeys);
  c10::SmallVector<const c10::IValue*, 128> found(reader.keys().size(), nullptr);
  reader.read(dict, [&](size_t key, const c10::IValue& value) { found[key] = &value; });
  c10::impl::GenericList values(c10::TensorType::get());
  values.reserve(order.size());
  for (const size_t key : order) {
    TORCH_CHECK(found[key] != nullptr, "KeyError: ", reader.keys()[key]);
    values.push_back(*found[key]);
  }
  stack.back() = values;
}

void elementCounts(jit::Stack& stack) {
  const TensorSpan tensors(stack.back());
  c10::List<int64_t> counts;
  counts.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) counts.push_back(tensors[i].numel());
  stack.back() = std::move(counts);
}

template <auto Parse, void (*Run)(jit::Stack&)>
jit::Operation createChecked(const jit::Node* node) {
  if (const std::string* plan = constantPlan(node)) Parse(*plan);
  return {Run};
}

// Static Runtime refuses prim::CallMethod, but runs the same call when an op makes it.
void callMethod(jit::Stack& stack) {
  const auto arguments = jit::pop(stack).toTuple();
  const c10::IValue name = jit::pop(stack);
  jit::Stack call{jit::pop(stack)};
  call.insert(call.end(), arguments->elements().begin(), arguments->elements().end());
  jit::Function& method = call[0].toObjectRef().type()->getMethod(name.toStringRef());
  method.getSchema().checkAndNormalizeInputs<c10::Type>(call);
  method.run(call);
  stack.push_back(std::move(call.back()));
}

// The general path is a method, and may call objects itself. Static Runtime inlines what it can,
// but first refuses any graph with a call, unless it has a kernel for one.
class MethodCallKernel final : public jit::SROperatorFunctor {
 public:
  jit::SROperator Generate(jit::Node* node) override {
    return [name = node->s(c10::attr::name)](jit::ProcessedNode* call) {
      jit::Stack stack;
      for (uint32_t i = 0; i < call->num_inputs(); ++i) stack.push_back(call->Input(i));
      stack[0].toObjectRef().type()->getMethod(name).run(stack);
      call->Output(0) = std::move(stack.back());
    };
  }
};

// The registry ends the process on a duplicate.
const bool kCallsMethods = [] {
  if (jit::SRNativeOperatorRegistry()->Has("prim::CallMethod")) return false;
  jit::SRNativeOperatorRegistry()->Register("prim::CallMethod",
                                            [] { return std::make_unique<MethodCallKernel>(); });
  return true;
}();

const jit::RegisterOperators kRequestOps({
    jit::Operator("recfuse::request_matches(str plan, Tensor[] constants, Any arguments) -> bool",
                  createChecked<parseMatcher, requestMatches>,
                  c10::AliasAnalysisKind::PURE_FUNCTION),
    jit::Operator("recfuse::dict_values(str plan, Dict(str, Tensor) dict) -> Tensor(*)[]",
                  createChecked<parseKeys, dictValues>, c10::AliasAnalysisKind::FROM_SCHEMA),
    jit::Operator("recfuse::element_counts(Tensor[] tensors) -> int[]",
                  jit::Operation(elementCounts), c10::AliasAnalysisKind::PURE_FUNCTION),
    jit::Operator("recfuse::call_method(Any object, str name, Any arguments) -> Any",
                  jit::Operation(callMethod), c10::AliasAnalysisKind::CONSERVATIVE),
});

}  // namespace
}  // namespace recfuse
