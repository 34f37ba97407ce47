// The fused ops as graphs hold them. They are known to the JIT alone, which shows them their node.
#include <ATen/record_function.h>
#include <torch/csrc/jit/runtime/operator.h>

#include "ops/core/node_plan.h"
#include "ops/core/op_family.h"

namespace recfuse {
namespace {

namespace jit = torch::jit;

// A creator is a plain function, and learns its family and arity from the node. It also checks a
// constant plan, so that a damaged one is found before the first request.
jit::Operation createFixedOp(const jit::Node* node) {
  TORCH_CHECK(
      node != nullptr,
      "recfuse: ops with a numbered name run only inside graphs. Call the one without a number.");
  const std::string_view name = node->kind().toUnqualString();
  const OpFamily* family = &OpFamily::named(name.substr(0, name.rfind('_')));
  if (const std::string* plan = constantPlan(node)) family->kernel(*plan, node->outputs().size());
  return [family, op = &node->getOperator(), inputs = node->inputs().size(),
          count = node->outputs().size(), shown = node->kind().toQualString()](jit::Stack& stack) {
    RECORD_FUNCTION(shown, c10::ArrayRef<const c10::IValue>());
    const auto parse = [&](std::string_view plan) { return family->kernel(plan, count); };
    c10::SmallVector<c10::IValue, 4> slots(count);
    Outputs outputs(slots.data());
    parsedPlan<FusedKernel>(jit::peek(stack, 0, inputs), op, parse)
        .runCounted(family->spec().name, Arguments(jit::last(stack, inputs - 1)), outputs);
    jit::drop(stack, inputs);
    for (c10::IValue& slot : slots) stack.push_back(std::move(slot));
  };
}

}  // namespace

void OpFamily::registerNumberedOps() const {
  std::string results = "Tensor";
  for (size_t count = 1; count <= spec_.maxOutputs; ++count, results += ", Tensor") {
    jit::registerOperator(jit::Operator(schema(fixedOpName(spec_.name, count), "(" + results + ")"),
                                        createFixedOp, aliasKind()));
  }
}

}  // namespace recfuse
