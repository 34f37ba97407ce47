#include "runtime/engines.h"

#include <ATen/autocast_mode.h>

#include <algorithm>

#include "ops/core/tally.h"
#include "passes/ir/inlining.h"
#include "runtime/engine_choice.h"
#include "runtime/fast_path.h"
#include "runtime/model_file.h"
#include "runtime/vetted_kernels.h"

namespace recfuse {
namespace {

bool holdsNamedTuple(const TypePtr& type) {
  const auto* tuple = type->castRaw<c10::TupleType>();
  return (tuple != nullptr && tuple->name()) ||
         std::ranges::any_of(type->containedTypes(), holdsNamedTuple);
}

const TypePtr& resultTypeOf(const jit::Method& method) {
  return method.function().getSchema().returns()[0].type();
}

// Whether the graph makes a named tuple that the declared result does not show.
bool hidesNames(Graph& graph, const TypePtr& result) {
  return !holdsNamedTuple(result) && std::ranges::any_of(allNodes(graph.block()), [](Node* node) {
    return node->kind() == c10::prim::TupleConstruct && holdsNamedTuple(node->output()->type());
  });
}

// Static Runtime builds every tuple without its names.
IValue withNames(const IValue& value, const TypePtr& type) {
  if (value.isNone() || !holdsNamedTuple(type)) return value;
  if (type->kind() == c10::TypeKind::OptionalType) return withNames(value, type->containedType(0));
  if (const auto tuple = type->cast<c10::TupleType>()) {
    std::vector<IValue> items;
    for (const IValue& item : value.toTupleRef().elements())
      items.push_back(withNames(item, tuple->containedType(items.size())));
    return c10::ivalue::Tuple::createNamed(std::move(items), tuple);
  }
  if (type->kind() == c10::TypeKind::ListType) {
    c10::impl::GenericList list(type->containedType(0));
    for (const IValue& item : value.toListRef())
      list.push_back(withNames(item, list.elementType()));
    return list;
  }
  if (type->kind() != c10::TypeKind::DictType) return value;
  const c10::impl::GenericDict dict = value.toGenericDict().copy();
  for (const auto& entry : dict) entry.setValue(withNames(entry.value(), type->containedType(1)));
  return dict;
}

// torch's executor compiles a method in another way for that.
bool autocastIsOn() {
  return at::autocast::is_autocast_enabled(c10::kCPU) ||
         at::autocast::is_autocast_enabled(c10::kCUDA);
}

}  // namespace

Engines::Engines(const jit::Module& module, Engine asked, std::optional<std::string> refusal)
    : forward_(module.get_method("forward")), retries_(asked == Engine::Auto) {
  if (asked == Engine::Interpreter) refusal = "as asked";
  try {
    if (!refusal) {
      const bool cautious = asked == Engine::Auto;
      const std::shared_ptr<Graph> planned = fastPathOf(module, /*cpuOnly=*/true);
      refusal = objectionToStaticRuntime(*planned, cautious);
      if (!refusal && cautious && hidesNames(*planned, resultTypeOf(forward_)))
        refusal = "Static Runtime would lose the names of a prim::TupleConstruct";
      if (!refusal && isExact(module)) keepInterpretersBits(*planned);
      if (!refusal) pool_ = std::make_unique<RuntimePool>(planned);
    }
  } catch (const std::exception& failure) {
    refusal = "Static Runtime refuses the model: " + briefMessage(failure);
  }
  if (refusal && asked == Engine::StaticRuntime) throw Error(*refusal + ". Use the interpreter.");
  note_ = refusal ? "interpreter: " + *refusal : "Static Runtime";
  if (!isRewritten(module)) return;
  fast_ = jit::Code(asTorchRunsIt(*fastPathOf(module, /*cpuOnly=*/false)), "forward");
  if (const auto general = module.find_method(kGeneralForward))
    general_ = jit::Code(asTorchRunsIt(*general->graph()), "forward");
}

IValue Engines::interpret(jit::Stack inputs) const {
  if (fast_ && !autocastIsOn()) {
    jit::InterpreterState(fast_).run(inputs);
    return std::move(inputs.front());
  }
  forward_.function().run(inputs);
  return c10::ivalue::Tuple::create(std::move(inputs.front()));
}

IValue Engines::runFastPath(const jit::Stack& inputs) const {
  if (pool_ == nullptr) return interpret(inputs);
  std::string failure;
  try {
    return pool_->run(inputs);
  } catch (const std::exception& error) {
    if (!retries_) throw;
    failure = withoutNumbers(briefMessage(error));
  }
  // Some kernels refuse what the interpreter takes.
  IValue result;
  {
    const TallyScope countedOnce(nullptr);
    result = interpret(inputs);
  }
  countFallback("Static Runtime raised, and the interpreter ran it again: " + failure);
  return result;
}

IValue Engines::run(jit::Stack inputs) const {
  IValue result = runFastPath(inputs);
  if (pool_ != nullptr && result.isTuple())
    return withNames(result.toTupleRef().elements()[0], resultTypeOf(forward_));
  if (pool_ != nullptr) {
    // A later version may take it.
    const TallyScope countedOnce(nullptr);
    result = interpret(inputs);
  }
  if (result.isTuple()) return result.toTupleRef().elements()[0];
  general_ ? jit::InterpreterState(general_).run(inputs) : forward_.function().run(inputs);
  return std::move(inputs.front());
}

bool Engines::warmUp(const jit::Stack& inputs) const {
  const TallyScope uncounted(nullptr);
  const c10::impl::ExcludeDispatchKeyGuard noAutocast(c10::autocast_dispatch_keyset);
  try {
    return runFastPath(inputs).isTuple();
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace recfuse
