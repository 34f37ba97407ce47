// A call that could not be inlined or folded, as on a TorchBind object, is made through an op
// instead. It is the same call, but Static Runtime accepts it.
#include "passes/passes.h"

namespace recfuse {

void wrapMethodCalls(PassContext& context) {
  for (Node* call : allNodes(context.graph.block())) {
    if (call->kind() != c10::prim::CallMethod) continue;
    const Builder here(call);
    const std::string& name = call->s(c10::attr::name);
    Value* result =
        here.op("recfuse::call_method",
                {call->input(0), here.constant(name), here.tuple(call->inputs().slice(1))},
                c10::AnyType::get());
    call->output()->replaceAllUsesWith(
        here.op("prim::unchecked_cast", result, call->output()->type()));
    context.remarks.applied(call, "wrapped a call of {}() for Static Runtime", name);
    call->destroy();
  }
}

}  // namespace recfuse
