// A call that could not be inlined or folded, as on a TorchBind object, is made through an op
// instead. It is the same call, but Static Runtime accepts it.
#include "passes/passes.h"

namespace recfuse {

void wrapMethodCalls(PassContext& context) {
  for (Node* call : allNodes(context.graph.block())) {
    if (call->kind() != c10::prim::CallMethod) continue;
    call->output()->replaceAllUsesWith(Builder(call).callMethod(
        call->input(0), call->s(c10::attr::name), call->inputs().slice(1), call->output()->type()));
    context.remarks.applied(call, "wrapped a call of {}() for Static Runtime",
                            call->s(c10::attr::name));
    call->destroy();
  }
}

}  // namespace recfuse
