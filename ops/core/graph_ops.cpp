#include "ops/core/graph_ops.h"

#include <torch/csrc/jit/runtime/custom_operator.h>

#include "ops/core/dispatcher.h"
#include "ops/request/request_probe.h"

namespace recfuse {
namespace {

namespace jit = torch::jit;

const std::string* constantPlan(const jit::Node* node) {
  if (node == nullptr) return nullptr;
  const jit::Node* producer = node->input(0)->node();
  return producer->kind() == c10::prim::Constant ? &producer->s(c10::attr::value) : nullptr;
}

std::shared_ptr<const FusedKernel> checkedKernel(const OpFamily& family, std::string_view plan,
                                                 size_t outputs) {
  auto kernel = cachedKernel(family, plan);
  TORCH_CHECK(kernel->outputCount() == outputs, "recfuse: damaged plan (", kernel->outputCount(),
              " outputs for ", fixedOpName(family.name, outputs), ")");
  return kernel;
}

// The interpreter shares one operation among all the nodes of a name, so the plan must be looked up
// on each call. A graph passes the same string object every time, which saves reading its text.
template <class Parsed, class Parse>
const Parsed& parsedPlan(const c10::IValue& plan, const void* op, const Parse& parse) {
  constexpr size_t kMaxPlans = 4096;
  struct Entry {
    c10::IValue plan;  // keeps the address from being used again
    const void* op = nullptr;
    std::shared_ptr<const Parsed> parsed;
  };
  static thread_local std::unordered_map<const void*, Entry> entries;
  if (entries.size() > kMaxPlans) entries.clear();
  Entry& entry = entries[plan.internalToPointer()];
  if (entry.op != op) entry = {plan, op, parse(plan.toStringRef())};
  return *entry.parsed;
}

// A creator is a plain function, and learns its family and arity from the node. It also checks a
// constant plan, so that a damaged one is found before the first request.
jit::Operation createFixedOp(const jit::Node* node) {
  TORCH_CHECK(
      node != nullptr,
      "recfuse: ops with a numbered name run only inside graphs. Call the one without a number.");
  const std::string_view name = node->kind().toUnqualString();
  const auto families = opFamilies();
  const OpFamily* family =
      *std::ranges::find(families, name.substr(0, name.rfind('_')), &OpFamily::name);
  kernelOfNode(*family, *node);
  return [family, op = &node->getOperator(), inputs = node->inputs().size(),
          count = node->outputs().size()](jit::Stack& stack) {
    const auto parse = [&](std::string_view plan) { return checkedKernel(*family, plan, count); };
    c10::SmallVector<c10::IValue, 4> slots(count);
    Outputs outputs(slots.data());
    parsedPlan<FusedKernel>(jit::peek(stack, 0, inputs), op, parse)
        .run(argumentsOn(stack, inputs - 1), outputs);
    jit::drop(stack, inputs);
    for (c10::IValue& slot : slots) stack.push_back(std::move(slot));
  };
}

std::shared_ptr<const RequestMatcher> parseMatcher(std::string_view plan) {
  return std::make_shared<RequestMatcher>(decodePlan<RequestPlan>(plan));
}

void requestMatches(jit::Stack& stack) {
  const auto& matcher =
      parsedPlan<RequestMatcher>(jit::peek(stack, 0, 3), "request_matches", parseMatcher);
  const TensorSpan constants(jit::peek(stack, 1, 3));
  const bool matches =
      matcher.matches(constants.empty() ? c10::kCPU : constants[0].device(), stack.back());
  jit::drop(stack, 3);
  stack.emplace_back(matches);
}

std::shared_ptr<const std::vector<c10::IValue>> parseKeys(std::string_view plan) {
  const std::vector<std::string> keys = decodePlan<KeysPlan>(plan).keys;
  return std::make_shared<std::vector<c10::IValue>>(keys.begin(), keys.end());
}

void dictValues(jit::Stack& stack) {
  const auto dict = jit::pop(stack).toGenericDict();
  const auto& keys = parsedPlan<std::vector<c10::IValue>>(stack.back(), "dict_values", parseKeys);
  c10::impl::GenericList values(c10::TensorType::get());
  values.reserve(keys.size());
  for (const c10::IValue& key : keys) {
    const auto found = dict.find(key);
    TORCH_CHECK(found != dict.end(), "KeyError: ", key.toStringRef());
    values.push_back(found->value());
  }
  stack.back() = values;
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

std::vector<std::optional<jit::Operator>> graphOperators() {
  using c10::AliasAnalysisKind;
  std::vector<std::optional<jit::Operator>> operators;
  for (const OpFamily* family : opFamilies()) {
    std::string results = "Tensor";
    for (size_t count = 1; count <= family->maxOutputs; ++count, results += ", Tensor") {
      operators.emplace_back(jit::Operator(fixedOpName(family->name, count) + "(str plan, " +
                                               family->parameters + ") -> (" + results + ")",
                                           createFixedOp, AliasAnalysisKind::PURE_FUNCTION));
    }
  }
  operators.emplace_back(
      jit::Operator("recfuse::request_matches(str plan, Tensor[] constants, Any arguments) -> bool",
                    createChecked<parseMatcher, requestMatches>, AliasAnalysisKind::PURE_FUNCTION));
  operators.emplace_back(
      jit::Operator("recfuse::dict_values(str plan, Dict(str, Tensor) dict) -> Tensor(*)[]",
                    createChecked<parseKeys, dictValues>, AliasAnalysisKind::FROM_SCHEMA));
  operators.emplace_back(
      jit::Operator("recfuse::call_method(Any object, str name, Any arguments) -> Any",
                    jit::Operation(callMethod), AliasAnalysisKind::CONSERVATIVE));
  return operators;
}

const jit::RegisterOperators kGraphOperators(graphOperators());

}  // namespace

std::shared_ptr<const FusedKernel> kernelOfNode(const OpFamily& family, const jit::Node& node) {
  const std::string* plan = constantPlan(&node);
  return plan == nullptr ? nullptr : checkedKernel(family, *plan, node.outputs().size());
}

}  // namespace recfuse
