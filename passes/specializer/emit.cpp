// Writes what is left for the request to do, and builds the values that it needs.
#include <algorithm>

#include "passes/rules/effects.h"
#include "passes/specializer/specializer.h"

namespace recfuse {
Node* Specializer::append(c10::Symbol kind, c10::ArrayRef<Value*> inputs,
                          const std::vector<TypePtr>& results) {
  ++emitted_;
  Node* node = result_.graph->create(kind, inputs, results.size());
  for (size_t i = 0; i < results.size(); ++i) node->output(i)->setType(results[i]);
  copyOrigin(source_, node);
  return block_->appendNode(node);
}

// A copy for each look-up would cost more than the container.
bool Specializer::looksUpInLargeContainer(const Node* node, const Abstract& container) {
  static const Names kLookUps{"aten::__contains__", "aten::__getitem__", "aten::get",
                              "aten::index",        "aten::len",         "prim::ListUnpack"};
  constexpr size_t kSmall = 16;
  if (!kLookUps.contains(nameOf(node))) return false;
  const Cell* cell = container.kind == Kind::Runtime ? nullptr : contentsOf(container);
  return cell == nullptr || cell->items.size() > kSmall;
}

// An optional tensor of the request, such as weights, is given or not as in all the samples.
Abstracts Specializer::withOptionalsSettled(const Node* node, Abstracts inputs) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  for (size_t i = 0; schema != nullptr && i < std::min(inputs.size(), schema->arguments().size());
       ++i) {
    const bool isOptional = inputs[i].kind == Kind::Runtime &&
                            *inputs[i].type == *c10::OptionalType::ofTensor() &&
                            *schema->arguments()[i].type() == *inputs[i].type;
    if (isOptional) inputs[i] = fromRequestPart(inputs[i].value);
  }
  return inputs;
}

void Specializer::emit(Node* node, const Abstracts& inputs) {
  // A container that is only read need not escape: the op gets a copy of its present contents.
  const bool returnsContainers = std::ranges::any_of(
      node->outputs(), [](const Value* output) { return holdsContainer(output->type()); });
  std::vector<Value*> values(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (onlyReads(node, i) && (i > 0 || !looksUpInLargeContainer(node, inputs[0]))) continue;
    // A trusted container of the module is handed on as itself. If the op changes it, say so now.
    if (inputs[i].kind == Kind::State && writesTo(node, i)) state_.distrust(inputs[i].constant);
    values[i] = use(inputs[i]);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (values[i] == nullptr)
      values[i] = snapshot(inputs[i], !returnsContainers || !mayReturnPartOf(node, i));
  }
  std::vector<TypePtr> types;
  for (const Value* output : node->outputs()) types.push_back(plainType(output->type()));
  Node* made = append(node->kind(), values, types);
  made->copyAttributes(*node);
  if (node->kind() == c10::prim::DictConstruct) mark(made, Mark::Mutable);

  if (facts_.tentatively([&] { return foldIdentity(made); })) {
    bind(node, inputs[0]);
    made->destroy();
    return;
  }
  Abstracts results;
  for (Value* output : made->outputs()) {
    // A list of the request stays itself. A new list of known length is known item by item.
    auto items = facts_.partOf(output) ? std::nullopt : unpack(output);
    results.push_back(items ? heap_.allocate({output->type(), std::move(*items)}) : refine(output));
  }
  bind(node, results);
}

Abstract Specializer::refine(Value* value) {
  if (const auto number = facts_.knownInt(value)) return Abstract::of(*number);
  if (const auto holds = Facts::holdsValue(value)) {
    return *holds ? Abstract::runtime(
                        append(c10::prim::unchecked_cast, value, {value->type()->containedType(0)})
                            ->output())
                  : Abstract::of(IValue());
  }
  const c10::TypeKind kind = value->type()->kind();
  if (kind == c10::TypeKind::BoolType) {
    if (const auto flag = asNumber(facts_.integer(value))) return Abstract::of(*flag != 0);
  }
  // Keys that come with the request: the fast path is for those of the samples.
  const bool isListItem = value->node()->kind() == c10::prim::ListUnpack ||
                          value->node()->kind() == c10::aten::__getitem__;
  if (kind == c10::TypeKind::StringType && isListItem) {
    const auto part = facts_.partOf(value);
    if (const auto text = part ? facts_.assumptions().settleText(*part) : std::nullopt)
      return Abstract::of(*text);
  }
  return Abstract::runtime(value);
}

Value* Specializer::constant(const Abstract& value) {
  Value*& made = constants_[(value.onHost ? "h" : "") + fingerprint(value.constant)];
  if (made != nullptr) return made;
  Graph& graph = *result_.graph;
  if (value.constant.isTensor()) {
    // insertConstant() would refuse a parameter.
    Node* node = graph.prependNode(graph.create(c10::prim::Constant))
                     ->t_(c10::attr::value, value.constant.toTensor());
    if (value.onHost) mark(node, Mark::OnHost);
    return made = node->output();
  }
  const jit::WithInsertPoint top(*graph.nodes().begin());
  return made = graph.insertConstant(value.constant);
}

Value* Specializer::use(const Abstract& given) {
  const Abstract value = current(given);
  switch (value.kind) {
    case Kind::Unset: return append(c10::prim::Uninitialized, {}, {value.type})->output();
    case Kind::Constant: return constant(value);
    case Kind::Runtime: return value.value;
    case Kind::Cell: return isMirror(value) ? heap_.read(value.cell).mirrored : escape(value.cell);
    case Kind::State:
      // An object's methods, which might run elsewhere, could change any field.
      if (holdsType(value.type,
                    [](const TypePtr& type) { return type->kind() == c10::TypeKind::ClassType; })) {
        state_.distrust(value.constant);
      }
      result_.exposedState.push_back(value.constant);
      return readState(*value.path);
    case Kind::Tuple: break;
  }
  std::vector<Value*> elements;
  for (const Abstract& element : *value.elements)
    elements.push_back(useAs(element, value.type->containedType(elements.size())));
  return append(c10::prim::TupleConstruct, elements, {value.type})->output();
}

// Where the saved code would otherwise be read with a narrower type.
Value* Specializer::useAs(const Abstract& value, const TypePtr& type) {
  Value* made = use(value.kind == Kind::Unset ? Abstract::unset(type) : value);
  return *made->type() == *type ? made : append(c10::prim::unchecked_cast, made, {type})->output();
}

// Unless `deep`, the containers inside do escape.
Value* Specializer::snapshot(const Abstract& given, bool deep) {
  const Abstract value = current(given);
  const Cell* cell = contentsOf(value);
  if (cell == nullptr || (value.kind == Kind::State && std::ssize(cell->items) > kMaxKnownItems))
    return use(value);
  return construct(*cell,
                   [&](const Abstract& item) { return deep ? snapshot(item, true) : use(item); });
}

Value* Specializer::construct(const Cell& cell,
                              const std::function<Value*(const Abstract&)>& element) {
  // The interpreter counts the inputs of a node in 16 bits.
  if (cell.items.size() + cell.keys.size() > UINT16_MAX) throw OverBudget();
  const TypePtr itemType = cell.type->containedTypes().back();
  std::vector<Value*> inputs;
  for (size_t i = 0; i < cell.items.size(); ++i) {
    if (!cell.keys.empty()) inputs.push_back(use(Abstract::of(cell.keys[i])));
    const Abstract& item = cell.items[i];
    inputs.push_back(element(item.kind == Kind::Unset ? Abstract::unset(itemType) : item));
    if (*inputs.back()->type() != *itemType && !itemType->isUnionType()) {
      inputs.back() = append(c10::prim::unchecked_cast, inputs.back(), {itemType})->output();
    }
  }
  const bool isList = cell.type->kind() == c10::TypeKind::ListType;
  return append(isList ? c10::prim::ListConstruct : c10::prim::DictConstruct, inputs, {cell.type})
      ->output();
}

Value* Specializer::escape(CellId id) {
  const Cell cell = heap_.read(id);
  if (cell.escaped != nullptr) return cell.escaped;
  Value* made = nullptr;
  if (cell.mirrored != nullptr) {
    made = cell.mirrored;
  } else if (cell.type->kind() == c10::TypeKind::ClassType) {
    made = append(c10::prim::CreateObject, {}, {cell.type})->output();
    for (size_t slot = 0; slot < cell.items.size(); ++slot) {
      if (cell.items[slot].kind != Kind::Unset) setField(made, slot, cell.items[slot]);
    }
  } else {
    made = construct(cell, [&](const Abstract& item) { return use(item); });
    mark(made->node(), Mark::Mutable);
  }
  heap_.write(id) = {.type = cell.type, .escaped = made};
  return made;
}

void Specializer::setField(Value* object, size_t slot, const Abstract& item) {
  const std::string& name = object->type()->expectRef<c10::ClassType>().getAttributeName(slot);
  Value* field = use(item);
  mark(append(c10::prim::SetAttr, {object, field}, {})->s_(c10::attr::name, name),
       Mark::KnownWrite);
}

}  // namespace recfuse
