// The op with which each rewritten method begins, and the refresh.
#include <torch/csrc/jit/runtime/custom_operator.h>

#include "ops/weights/weights.h"

namespace recfuse {
namespace {

namespace jit = torch::jit;

bool autocastIsOn() {
  const c10::DispatchKeySet excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  return !excluded.has(c10::DispatchKey::AutocastCPU) ||
         !excluded.has(c10::DispatchKey::AutocastCUDA);
}

void currentWeights(jit::Stack& stack) {
  const c10::IValue module = jit::pop(stack);
  c10::IValue& holder = stack.back();
  Weights& weights = Weights::in(holder);
  countRequest(weights.tally());
  // The rewrite worked out its dtypes without autocast.
  if (autocastIsOn()) {
    countMiss("autocast is on");
    holder = noWeights();
  } else {
    holder = weights.current(module.toObjectRef(), holder.toObjectRef());
  }
}

void forgetWeights(jit::Stack& stack) { Weights::in(jit::pop(stack)).forget(); }

const jit::RegisterOperators kWeightsOps({
    jit::Operator("recfuse::current_weights(Any holder, Any module) -> Tensor(*)[]",
                  jit::Operation(currentWeights), c10::AliasAnalysisKind::FROM_SCHEMA),
    jit::Operator("recfuse::forget_weights(Any holder) -> ()", jit::Operation(forgetWeights),
                  c10::AliasAnalysisKind::CONSERVATIVE),
});

}  // namespace
}  // namespace recfuse
