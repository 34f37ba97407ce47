// Traces a value back to its place in the request.
#include "passes/analysis/facts.h"

namespace recfuse {

std::optional<PartId> Facts::itemOf(Value* container, const IValue& indexOrKey,
                                    const TypePtr& type) {
  const c10::TypeKind kind = container->type()->kind();
  const bool named = kind == c10::TypeKind::DictType || kind == c10::TypeKind::ClassType
                         ? indexOrKey.isString()
                         : indexOrKey.isInt() && indexOrKey.toInt() >= 0;
  const bool canChange = kind != c10::TypeKind::TupleType;
  const auto parent =
      named && !(canChange && distrust_.requestContainers) ? partOf(container) : std::nullopt;
  return parent ? std::optional(assumptions_.part(*parent, indexOrKey, type)) : std::nullopt;
}

std::optional<PartId> Facts::partOf(Value* value) {
  const c10::TypeKind kind = value->type()->kind();
  if (!assumptions_.enabled() || kind == c10::TypeKind::UnionType || kind == c10::TypeKind::AnyType)
    return std::nullopt;
  Node* node = value->node();
  const auto offset = static_cast<int64_t>(value->offset());
  if (node == value->owningGraph()->param_node()) {
    if (offset == 0) return std::nullopt;
    return assumptions_.part(0, offset - 1, value->type());
  }
  if (node->kind() == c10::prim::unchecked_cast) return partOf(node->input());
  if (hasMark(node, Mark::OnEntry))
    return itemOf(node->input(), node->s(c10::attr::name), value->type());
  if (node->kind() == c10::prim::ListUnpack || node->kind() == c10::prim::TupleUnpack) {
    return itemOf(node->input(), offset, value->type());
  }
  const bool indexes =
      node->kind() == c10::prim::TupleIndex ||
      (node->kind() == c10::aten::__getitem__ && isContainer(node->input(0)->type()));
  const auto key = indexes ? jit::toIValue(node->input(1)) : std::nullopt;
  return key ? itemOf(node->input(0), *key, value->type()) : std::nullopt;
}

bool Facts::assumePresent(Value* value) {
  const auto part = partOf(value);
  return part && assumptions_.assumePresent(*part);
}

// `int(tensor)` or `int(tensor.item())`, where the tensor is still as the guard would see it.
std::optional<LinearSum> Facts::requestItem(Node* cast) {
  if (!isOp(cast, "aten::Int") && !isOp(cast, "aten::IntImplicit")) return std::nullopt;
  Node* read = isOp(cast->input(0)->node(), "aten::item") ? cast->input(0)->node() : cast;
  Block* top = read->owningGraph()->block();
  const auto part = isTensor(read->input(0)) && read->owningBlock() == top ? partOf(read->input(0))
                                                                           : std::nullopt;
  if (!part) return std::nullopt;
  for (Node* earlier : allNodes(top)) {
    if (earlier == read) break;
    if (earlier->kind() != c10::prim::RaiseException && hasEffect(earlier)) return std::nullopt;
  }
  return assumptions_.item(*part);
}

// `key in request` and `argument is None`.
std::optional<bool> Facts::requestTest(Node* node) {
  if (node->kind() == c10::aten::__contains__) {
    const auto dict = node->input(0)->type()->cast<c10::DictType>();
    const auto key = constantString(node->input(1));
    if (!dict || !key || c10::NoneType::get()->isSubtypeOf(*dict->getValueType()))
      return std::nullopt;
    const auto part = itemOf(node->input(0), *key, dict->getValueType());
    const auto presence = part ? assumptions_.settlePresence(*part) : std::nullopt;
    return presence ? std::optional(presence == Presence::Present) : std::nullopt;
  }
  const bool asksForNone = node->kind() == c10::aten::__is__;
  if ((!asksForNone && node->kind() != c10::aten::__isnot__) || !isNone(node->input(1)))
    return std::nullopt;
  const auto part = partOf(node->input(0));
  const auto presence = part ? assumptions_.settlePresence(*part) : std::nullopt;
  return presence ? std::optional((presence == Presence::None) == asksForNone) : std::nullopt;
}

}  // namespace recfuse
