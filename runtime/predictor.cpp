#include "runtime/predictor.h"

#include <torch/csrc/jit/passes/freeze_module.h>

#include <algorithm>

#include "passes/ir/inlining.h"
#include "passes/module/state_copier.h"
#include "runtime/compare/tolerance.h"
#include "runtime/engine_choice.h"
#include "runtime/model_file.h"
#include "runtime/runtime_pool.h"
#include "runtime/update_lock.h"
#include "runtime/vetted_kernels.h"
#include "runtime/weight_updates.h"

namespace recfuse {
namespace {

jit::Module frozen(const jit::Module& module) {
  return module.hasattr("training") ? jit::freeze_module(inEvalMode(module)) : module;
}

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

}  // namespace

struct Predictor::Parts {
  jit::Module module;
  Report report;
  std::optional<jit::Method> forward;
  std::unique_ptr<RuntimePool> pool;
  // Auto gives Static Runtime only code that can safely run again.
  bool retries = false;
  std::string note;
  UpdateLock lock;
};

Predictor::Predictor(const std::filesystem::path& path, const PredictorOptions& options)
    : Predictor(loadModel(path).module, options) {}

Predictor::Predictor(const jit::Module& module, const PredictorOptions& options)
    : parts_(std::make_unique<Parts>()) {
  if (!module.find_method("forward"))
    throw Error("the model has no forward method. Export a module that has one.");
  const PlainModes modes;
  Parts& parts = *parts_;
  parts.module = module;
  if (options.rewrite && !isRewritten(module)) {
    Optimized result = optimize(module, {.samples = options.samples,
                                         .precision = options.precision,
                                         .tolerance = options.tolerance});
    parts.module = result.module;
    parts.report = std::move(result.report);
  } else if (const Tolerance own = toleranceOf(module).value_or(Tolerance());
             (options.precision != Precision::Float32 && options.precision != own.precision) ||
             (options.tolerance && options.tolerance != own.given)) {
    throw Error(
        "a precision or a tolerance takes a rewrite of the original model. Give that, or leave "
        "them out.");
  }
  parts.module = movedTo(parts.module, options.device);
  std::optional<std::string> refusal;
  try {
    if (!isRewritten(parts.module)) parts.module = frozen(parts.module);
  } catch (const std::exception& failure) {
    refusal = "torch cannot freeze the model: " + briefMessage(failure);
  }
  parts.forward = parts.module.get_method("forward");

  if (!options.device.is_cpu()) refusal = "Static Runtime plans CPU memory only";
  if (options.engine == Engine::Interpreter) refusal = "as asked";
  try {
    if (!refusal) {
      const bool cautious = options.engine == Engine::Auto;
      const std::shared_ptr<Graph> planned = fastPathOf(parts.module);
      refusal = objectionToStaticRuntime(*planned, cautious);
      if (!refusal && cautious && hidesNames(*planned, resultTypeOf(*parts.forward)))
        refusal = "Static Runtime would lose the names of a prim::TupleConstruct";
      if (!refusal && isExact(parts.module)) keepInterpretersBits(*planned);
      if (!refusal) parts.pool = std::make_unique<RuntimePool>(planned);
      parts.retries = cautious;
    }
  } catch (const std::exception& failure) {
    refusal = "Static Runtime refuses the model: " + briefMessage(failure);
  }
  if (refusal && options.engine == Engine::StaticRuntime)
    throw Error(*refusal + ". Use the interpreter.");
  parts.note = refusal ? "interpreter: " + *refusal : "Static Runtime";
}

Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;
Predictor::~Predictor() = default;

c10::IValue Predictor::operator()(Request request) const {
  const c10::InferenceMode inference;
  jit::Function& forward = parts_->forward->function();
  request.insert(request.begin(), parts_->module._ivalue());
  forward.getSchema().checkAndNormalizeInputs<c10::Type>(request);
  const auto oneVersion = parts_->lock.forRequest();
  if (parts_->pool != nullptr) {
    try {
      const c10::IValue result = parts_->pool->run(request);
      if (result.isTuple())
        return withNames(result.toTupleRef().elements()[0], resultTypeOf(*parts_->forward));
    } catch (const std::exception&) {
      // Some kernels refuse what the interpreter takes.
      if (!parts_->retries) throw;
    }
  }
  forward.run(request);
  return std::move(request.front());
}

void Predictor::update(const std::vector<WeightUpdate>& updates) {
  const c10::InferenceMode inference;
  const auto alone = parts_->lock.forUpdate();
  writeWeights(parts_->module, updates);
}

Engine Predictor::engine() const {
  return parts_->pool != nullptr ? Engine::StaticRuntime : Engine::Interpreter;
}
const std::string& Predictor::engineNote() const { return parts_->note; }
const jit::Module& Predictor::module() const { return parts_->module; }
const Report& Predictor::report() const { return parts_->report; }

}  // namespace recfuse
