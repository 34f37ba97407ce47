// Objects that come with the request, such as a KeyedJaggedTensor.
//
// Each is read once, at the top, into a cell. The caller can see what the method stores in it, even
// after an error, so each store is also made at once on the real object: the cell is a mirror. It
// stays true unless the new graph changes such a container in some other way, which the pipeline
// checks, or two arguments are one object, which the guard does.
#include "passes/specializer/specializer.h"

namespace recfuse {
namespace {

bool isScriptObject(const TypePtr& type) {
  return type->kind() == c10::TypeKind::ClassType && !type->is_module() && !isTorchBind(type);
}

// The pipeline looks for writes by the types that the request declares.
bool declaresItsContainers(const TypePtr& type) {
  return !holdsType(type, [](const TypePtr& inner) {
    return inner->kind() == c10::TypeKind::AnyType || inner->kind() == c10::TypeKind::InterfaceType;
  });
}

}  // namespace

Abstract Specializer::fromArgument(Value* value) {
  const TypePtr type = value->type();
  if (type->kind() == c10::TypeKind::TupleType && holdsType(type, isScriptObject)) {
    Abstracts elements;
    for (Value* element :
         append(c10::prim::TupleUnpack, value, type->containedTypes().vec())->outputs())
      elements.push_back(fromArgument(element));
    return Abstract::tuple(type, std::move(elements));
  }
  return isScriptObject(withoutOptional(type)) ? fromRequestPart(value) : Abstract::runtime(value);
}

// As much of it as the samples agree on.
Abstract Specializer::fromRequestPart(Value* value) {
  const auto part = facts_.trustsRequestContainers() ? facts_.partOf(value) : std::nullopt;
  const auto presence = part ? facts_.assumptions().settlePresence(*part) : std::nullopt;
  if (!presence) return Abstract::runtime(value);
  if (presence != Presence::Present) return Abstract::of(IValue());
  if (const auto optional = value->type()->cast<c10::OptionalType>())
    value = append(c10::prim::unchecked_cast, value, {optional->getElementType()})->output();

  Cell cell{.type = value->type(), .mirrored = value};
  if (isScriptObject(cell.type)) {
    const auto& type = cell.type->expectRef<c10::ClassType>();
    for (size_t slot = 0; slot < type.numAttributes(); ++slot) {
      Node* read = append(c10::prim::GetAttr, value, {plainType(type.getAttribute(slot))});
      mark(read->s_(c10::attr::name, type.getAttributeName(slot)), Mark::OnEntry);
      cell.items.push_back(fromRequestPart(read->output()));
    }
    Abstract object = heap_.allocate(std::move(cell));
    labelByFields(object.cell);
    return object;
  }
  // Keys describe the model. The length of any other list may be that of the batch.
  auto keys = *cell.type == *c10::ListType::ofStrings() ? unpack(value) : std::nullopt;
  if (!keys) return refine(value);
  cell.items = std::move(*keys);
  return heap_.allocate(std::move(cell));
}

void Specializer::storeField(CellId object, size_t slot, const Abstract& item) {
  if (Value* real = heap_.read(object).mirrored) {
    if (areIdentical(heap_.read(object).items[slot], item)) return;
    const auto& type = real->type()->expectRef<c10::ClassType>();
    if (declaresItsContainers(type.getAttribute(slot))) mirror(item);
    setField(real, slot, item);
  }
  heap_.write(object).items[slot] = item;
  labelByFields(object);
}

// Builds the containers in `given`, and still knows them.
void Specializer::mirror(const Abstract& given) {
  const Abstract value = current(given);
  const auto mirrorAll = [&](const Abstracts& items) {
    for (const Abstract& item : items) mirror(item);
  };
  if (value.kind == Kind::Tuple) mirrorAll(*value.elements);
  if (value.kind != Kind::Cell || heap_.read(value.cell).mirrored != nullptr) return;
  Cell cell = heap_.read(value.cell);
  mirrorAll(cell.items);
  cell.mirrored = escape(value.cell);
  heap_.write(value.cell) = std::move(cell);
}

}  // namespace recfuse
