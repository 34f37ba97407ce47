// Before:  result = prim::CallMethod[name](object, arguments...)
// After:   result = recfuse::call_method(object, name, (arguments...))
// When:    the call could not be inlined or folded, as on a TorchBind object. It is the same call,
//          but Static Runtime accepts it.
#include "passes/fusions/rewriter.h"

namespace recfuse {

void wrapMethodCalls(Rewriter& rewriter) {
  rewriter.tryEach([&](Node* call) {
    if (call->kind() != c10::prim::CallMethod) return false;
    const Builder here(call);
    const std::string& name = call->s(c10::attr::name);
    Value* result =
        here.op("recfuse::call_method",
                {call->input(0), here.constant(name), here.tuple(call->inputs().slice(1))},
                c10::AnyType::get());
    rewriter.replace(call->output(),
                     here.op("prim::unchecked_cast", result, call->output()->type()));
    rewriter.remarks.applied(call, "wrapped a call of {}() for Static Runtime", name);
    rewriter.retire(call);
    return true;
  });
}

}  // namespace recfuse
