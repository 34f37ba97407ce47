// The walk over the original graph, and the nodes that only pass values around.
#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>

#include "passes/ir/inlining.h"
#include "passes/specializer/specializer.h"

namespace recfuse {

Specialized Specializer::run(Graph& source) {
  result_.graph = std::make_shared<Graph>();
  block_ = result_.graph->block();
  source_ = source.return_node();
  sourceSize_ = std::ssize(allNodes(source.block()));
  for (Value* input : source.inputs())
    result_.graph->addInput()->copyMetadata(input)->setType(plainType(input->type()));
  for (Value* input : source.inputs().slice(1))
    values_[input] = fromArgument(result_.graph->inputs()[input->offset()]);
  Value* self = source.inputs()[0];
  values_[self] = fromState(state_.module()._ivalue(),
                            std::make_shared<StatePath>(StatePath{.type = self->type()}));

  const Flow flow = runBlock(source.block());
  Value* output = source.outputs()[0];
  const TypePtr type = plainType(output->type());
  result_.graph->registerOutput(
      useAs(flow == Flow::Raises ? Abstract::unset(type) : get(output)[0], type));
  return std::move(result_);
}

Specializer::Flow Specializer::runBlock(Block* source) {
  if (++nesting_ > options_.maxNesting) {
    throw Unsupported(fmt::format("its blocks are nested more than {} deep", options_.maxNesting));
  }
  Flow flow = Flow::Continues;
  int skippedWiths = 0;
  for (Node* node : source->nodes()) {
    if (flow == Flow::Continues) {
      flow = runNode(node);
    } else if (node->kind() == c10::prim::Enter) {
      ++skippedWiths;
    } else if (node->kind() == c10::prim::Exit && skippedWiths-- <= 0) {
      // Never reached, but a saved `with` block needs its end.
      skippedWiths = 0;
      emit(node, get(node->inputs()));
    }
  }
  --nesting_;
  return flow;
}

Specializer::Flow Specializer::runNode(Node* node) {
  if (++steps_ > options_.maxSteps) throw OverBudget();
  source_ = node;
  if (node->kind() == c10::prim::If) return runIf(node);
  if (node->kind() == c10::prim::Loop) return runLoop(node);
  if (!node->blocks().empty()) throw Unsupported(fmt::format("it has a {} node", nameOf(node)));

  const Abstracts inputs = get(node->inputs());
  if (node->kind() == c10::prim::CallMethod) return runCall(node, inputs);
  const bool done = runPlumbing(node, inputs) || runTypeTest(node, inputs) ||
                    runConstructor(node, inputs) || runAttribute(node, inputs) ||
                    runItemAccess(node, inputs) || runRearrangement(node, inputs) ||
                    facts_.tentatively([&] { return foldDeviceQuery(node, inputs); }) ||
                    facts_.tentatively([&] { return fold(node, inputs); });
  if (!done) emit(node, withOptionalsSettled(node, inputs));
  return node->kind() == c10::prim::RaiseException ? Flow::Raises : Flow::Continues;
}

// Inlining leaves the calls on interfaces and on C++ objects.
Specializer::Flow Specializer::runCall(Node* node, const Abstracts& inputs) {
  const auto type = inputs[0].type->cast<c10::ClassType>();
  const jit::GraphFunction* method =
      type ? jit::tryToGraphFunction(type->getMethod(node->s(c10::attr::name))) : nullptr;
  if (method == nullptr || method->num_inputs() != inputs.size()) {
    if (!runQueueCall(node, inputs)) emit(node, inputs);
    return Flow::Continues;
  }
  const std::shared_ptr<Graph> callee = callees_.emplace_back(asTorchRunsIt(*method->graph()));
  for (size_t i = 0; i < inputs.size(); ++i) values_[callee->inputs()[i]] = inputs[i];
  const Flow flow = runBlock(callee->block());
  if (flow == Flow::Continues) bind(node, get(callee->outputs()));
  return flow;
}

bool Specializer::runPlumbing(Node* node, const Abstracts& inputs) {
  const c10::Symbol kind = node->kind();
  if (kind == c10::prim::Constant) return bind(node, fromConstant(node));
  if (kind == c10::prim::Uninitialized) return bind(node, Abstract::unset(node->output()->type()));
  if (kind == c10::prim::TupleConstruct)
    return bind(node, Abstract::tuple(plainType(node->output()->type()), inputs));
  if (inputs.empty()) return false;
  const Abstract& first = inputs[0];
  if (kind == c10::prim::unchecked_cast) {
    const TypePtr type = plainType(node->output()->type());
    if (first.type->isSubtypeOf(*type)) return bind(node, first);
    return first.kind != Kind::Runtime && bind(node, Abstract::unset(type));
  }
  if (isOp(node, "prim::unchecked_unwrap_optional") || isOp(node, "aten::_unwrap_optional")) {
    return !c10::NoneType::get()->isSubtypeOf(*first.type) && bind(node, first);
  }
  if (first.kind != Kind::Tuple) return false;
  if (kind == c10::prim::TupleUnpack) return bind(node, *first.elements);
  const auto index = kind == c10::prim::TupleIndex ? inputs[1].asInt() : std::nullopt;
  const int64_t size = std::ssize(*first.elements);
  return index && *index >= -size && *index < size &&
         bind(node, (*first.elements)[static_cast<size_t>((*index + size) % size)]);
}

bool Specializer::runTypeTest(Node* node, const Abstracts& inputs) {
  const auto isExact = [](const Abstract& value) {
    return value.kind != Kind::Unset && !holdsType(value.type, [](const TypePtr& type) {
             using TypeKind = c10::TypeKind;
             return type->isUnionType() || type->kind() == TypeKind::AnyType ||
                    type->kind() == TypeKind::NumberType || type->kind() == TypeKind::InterfaceType;
           });
  };
  if (node->kind() == c10::prim::isinstance) {
    const auto fits = [&](const TypePtr& type) { return inputs[0].type->isSubtypeOf(*type); };
    const bool is = std::ranges::any_of(node->tys(c10::attr::types), fits);
    if (is || isExact(inputs[0])) return bind(node, Abstract::of(is));
    // An optional tensor is no list, whichever it turns out to be.
    const auto optional = inputs[0].type->cast<c10::OptionalType>();
    const auto mayFit = [&](const TypePtr& type) {
      return c10::NoneType::get()->isSubtypeOf(*type) || c10::TensorType::get()->isSubtypeOf(*type);
    };
    return optional && optional->getElementType()->kind() == c10::TypeKind::TensorType &&
           std::ranges::none_of(node->tys(c10::attr::types), mayFit) &&
           bind(node, Abstract::of(false));
  }
  const bool asksSame = node->kind() == c10::aten::__is__;
  if (!asksSame && node->kind() != c10::aten::__isnot__) return false;
  const auto answer = [&](bool same) { return bind(node, Abstract::of(same == asksSame)); };
  const Abstract& a = inputs[0];
  const Abstract& b = inputs[1];
  const auto isFlag = [](const Abstract& value) {
    return value.isConstant() && (value.constant.isBool() || value.isNone());
  };
  // Two lists of the request may be one.
  const bool areCells = a.kind == Kind::Cell && b.kind == Kind::Cell && !isMirror(a);
  if ((isFlag(a) && isFlag(b)) || areCells) return answer(areIdentical(a, b));
  const auto neverNone = [](const Abstract& value) {
    return !c10::NoneType::get()->isSubtypeOf(*value.type);
  };
  return ((a.isNone() && neverNone(b)) || (b.isNone() && neverNone(a))) && answer(false);
}

// A container may have escaped, or lost its trust, since the value was made.
Abstract Specializer::current(Abstract value) {
  if (value.kind == Kind::Cell && heap_.read(value.cell).escaped != nullptr) {
    return Abstract::runtime(heap_.read(value.cell).escaped);
  }
  if (value.kind == Kind::State && (value.constant.isTensor() || !state_.trusts(value.constant))) {
    Value* read = readState(*value.path);
    if (value.constant.isTensor() && !value.constant.toTensor().is_meta())
      mark(read->node(), Mark::OnModelDevice);
    return Abstract::runtime(read);
  }
  return value;
}

Abstracts Specializer::get(c10::ArrayRef<Value*> sources) {
  Abstracts values;
  values.reserve(sources.size());
  for (const Value* source : sources) values.push_back(current(values_.at(source)));
  return values;
}

bool Specializer::bind(Node* node, const Abstracts& results) {
  for (size_t i = 0; i < node->outputs().size(); ++i) values_[node->output(i)] = results.at(i);
  return true;
}

}  // namespace recfuse
