// The module's attributes. Trusted ones are known values; the others are read at run time.
#include "passes/specializer/specializer.h"

namespace recfuse {
namespace {

using Path = std::shared_ptr<const StatePath>;

Path extend(const Path& parent, IValue step, const TypePtr& type) {
  return std::make_shared<StatePath>(StatePath{parent, std::move(step), plainType(type)});
}

bool isTensorQueue(const IValue& object) {
  return object.toObjectRef().type()->name() ==
         c10::QualifiedName("__torch__.torch.classes.fbgemm.TensorQueue");
}

}  // namespace

Abstract Specializer::fromState(const IValue& value, Path path) {
  if (value.isTuple()) {
    const TypePtr type =
        path->type->kind() == c10::TypeKind::TupleType ? path->type : plainType(value.type());
    path = std::make_shared<StatePath>(StatePath{path, IValue(), type});
    Abstracts elements;
    for (const IValue& element : value.toTupleRef().elements()) {
      elements.push_back(fromState(
          element, extend(path, std::ssize(elements), type->containedType(elements.size()))));
    }
    return Abstract::tuple(type, std::move(elements));
  }
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (tensor.defined() && !tensor.is_cpu() && !tensor.is_meta()) {
      throw Error(fmt::format(
          "the model has a tensor on {}. Load it with map_location='cpu' to rewrite it; "
          "the result runs on either device.",
          tensor.device().str()));
    }
    if (tensor.defined() && (tensor.is_meta() || !tensor.has_storage() || tensor.is_nested()))
      state_.distrust(value);
    if (state_.trusts(value)) {
      state_.setPath(tensor, path);
      return Abstract::of(value);
    }
  } else if (!value.isList() && !value.isGenericDict() && !value.isObject()) {
    return Abstract::of(value);
  }
  const TypePtr type = plainType(value.type());
  // An optional or an interface is narrowed to what it holds, by a step that names nothing.
  if (*type != *path->type) path = std::make_shared<StatePath>(StatePath{path, IValue(), type});
  return {.kind = Kind::State, .type = type, .constant = value, .path = std::move(path)};
}

// A frozen or traced model keeps its state in the graph.
Abstract Specializer::fromConstant(Node* node) {
  const TypePtr type = plainType(node->output()->type());
  const auto value = jit::toIValue(node->output());
  if (!value) return Abstract::unset(type);  // a function, whose calls were inlined
  return fromValue(*value, type, [&](const IValue& leaf, const TypePtr&) {
    if (!leaf.isObject() && (!leaf.isTensor() || state_.trusts(leaf))) return Abstract::of(leaf);
    const Path self = std::make_shared<StatePath>();
    return fromState(leaf, extend(self, state_.adopt(leaf), leaf.type()));
  });
}

Abstract Specializer::stateAttribute(const Abstract& object, const std::string& name) {
  const auto& type = object.type->expectRef<c10::ClassType>();
  const size_t slot = type.getAttributeSlot(name);
  const Path path = extend(object.path, name, type.getAttribute(slot));
  if (state_.isReassigned(object.constant, name)) return Abstract::runtime(readState(*path));
  state_.noteRead(object.constant, slot);
  return fromState(object.constant.toObjectRef().getSlot(slot), path);
}

const Cell& Specializer::stateContents(const Abstract& container) {
  const auto [found, added] = stateContents_.try_emplace(container.constant.internalToPointer(),
                                                         Cell{.type = container.type});
  Cell& cell = found->second;
  if (!added) return cell;
  const auto item = [&](const IValue& step, const IValue& value) {
    return fromState(value, extend(container.path, step, container.type->containedTypes().back()));
  };
  if (container.constant.isList()) {
    for (const IValue& value : container.constant.toListRef())
      cell.items.push_back(item(std::ssize(cell.items), value));
  } else {
    for (const auto& entry : container.constant.toGenericDict())
      cell.set(entry.key(), item(entry.key(), entry.value()));
  }
  return cell;
}

// FBGEMM's quantized tables pop a queue on each request, which only a GPU cache ever pushes to. An
// empty queue answers with a fixed tensor and stays as it is. Any other use of it ends the trust.
bool Specializer::runQueueCall(Node* node, const Abstracts& inputs) {
  static const Names kReadsWhenEmpty{"pop", "top", "size"};
  const Abstract& queue = inputs[0];
  if (queue.kind != Kind::State || !isTensorQueue(queue.constant) ||
      !kReadsWhenEmpty.contains(node->s(c10::attr::name))) {
    return false;
  }
  jit::Object object(queue.constant.toObject());
  if (object.run_method("size").toInt() != 0) return false;
  const IValue result = object.run_method(node->s(c10::attr::name));
  return state_.trusts(result) && bind(node, Abstract::of(result));
}

Value* Specializer::readState(const StatePath& path) {
  if (path.parent == nullptr) return result_.graph->inputs()[0];
  Value* holder = readState(*path.parent);
  if (path.step.isNone()) {
    return *holder->type() == *path.type
               ? holder
               : append(c10::prim::unchecked_cast, holder, {path.type})->output();
  }
  const c10::TypeKind kind = holder->type()->kind();
  if (kind == c10::TypeKind::ClassType) {
    return append(c10::prim::GetAttr, holder, {path.type})
        ->s_(c10::attr::name, path.step.toStringRef())
        ->output();
  }
  const c10::Symbol read =
      kind == c10::TypeKind::TupleType ? c10::prim::TupleIndex : c10::aten::__getitem__;
  return append(read, {holder, use(Abstract::of(path.step))}, {path.type})->output();
}

}  // namespace recfuse
