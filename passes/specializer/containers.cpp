// Lists, dicts and objects whose structure is known, whatever their items are.
#include <algorithm>

#include "passes/rules/effects.h"
#include "passes/specializer/specializer.h"
#include "passes/specializer/trial_run.h"

namespace recfuse {
namespace {

// Ops that move items around without looking at them.
const Names kRearrangements{"aten::Delete",     "aten::add",   "aten::add_",    "aten::clear",
                            "aten::copy",       "aten::dict",  "aten::get",     "aten::insert",
                            "aten::items",      "aten::keys",  "aten::list",    "aten::mul",
                            "aten::mul_",       "aten::pop",   "aten::popitem", "aten::reverse",
                            "aten::setdefault", "aten::slice", "aten::update",  "aten::values"};

bool isDict(const TypePtr& type) { return type->kind() == c10::TypeKind::DictType; }
bool isList(const TypePtr& type) { return type->kind() == c10::TypeKind::ListType; }
bool isVariable(const TypePtr& type) { return type->kind() == c10::TypeKind::VarType; }

bool isKey(const Abstract& key) {
  return key.isConstant() &&
         (key.constant.isString() || key.constant.isInt() || key.constant.isBool());
}

std::optional<size_t> positionOf(const Cell& cell, const Abstract& index) {
  if (!isKey(index)) return std::nullopt;
  if (isDict(cell.type)) return cell.find(index.constant);
  const int64_t size = std::ssize(cell.items);
  const int64_t at = index.constant.toInt();
  return at >= -size && at < size ? std::optional(static_cast<size_t>((at + size) % size))
                                  : std::nullopt;
}

}  // namespace

Abstract Specializer::fromValue(
    const IValue& value, const TypePtr& type,
    const std::function<Abstract(const IValue&, const TypePtr&)>& leaf) {
  if (value.isTuple()) {
    const TypePtr tupleType = type->kind() == c10::TypeKind::TupleType ? type : value.type();
    Abstracts elements;
    for (const IValue& element : value.toTupleRef().elements()) {
      elements.push_back(fromValue(element, tupleType->containedType(elements.size()), leaf));
    }
    return Abstract::tuple(tupleType, std::move(elements));
  }
  if (!value.isList() && !value.isGenericDict()) return leaf(value, type);
  Cell cell{.type = isList(type) || isDict(type) ? type : value.type()};
  const TypePtr itemType = cell.type->containedTypes().back();
  if (value.isList()) {
    for (const IValue& item : value.toListRef())
      cell.items.push_back(fromValue(item, itemType, leaf));
  } else {
    for (const auto& entry : value.toGenericDict())
      cell.set(entry.key(), fromValue(entry.value(), itemType, leaf));
  }
  return heap_.allocate(std::move(cell));
}

std::optional<Abstracts> Specializer::unpack(Value* list) {
  const auto length = isList(list->type())
                          ? facts_.tentatively([&] { return facts_.listLength(list); })
                          : std::nullopt;
  if (!length || *length > kMaxKnownItems) return std::nullopt;
  Abstracts items;
  if (*length == 0) return items;
  const std::vector<TypePtr> types(static_cast<size_t>(*length), list->type()->containedType(0));
  for (Value* item : append(c10::prim::ListUnpack, list, types)->outputs())
    items.push_back(refine(item));
  return items;
}

// Of a list or dict; null if unknown. For a list of the request, it is a copy that must not be
// changed.
const Cell* Specializer::contentsOf(const Abstract& container) {
  if (!isList(container.type) && !isDict(container.type)) return nullptr;
  if (container.kind == Kind::Cell) return &heap_.read(container.cell);
  if (container.kind == Kind::State) return &stateContents(container);
  if (container.kind != Kind::Runtime || !facts_.partOf(container.value)) return nullptr;
  auto items = unpack(container.value);
  return items ? &heap_.read(heap_.allocate({container.type, std::move(*items)}).cell) : nullptr;
}

bool Specializer::runConstructor(Node* node, const Abstracts& inputs) {
  const c10::Symbol kind = node->kind();
  const bool makesDict =
      kind == c10::prim::DictConstruct || (isOp(node, "aten::dict") && inputs.empty());
  if (kind != c10::prim::ListConstruct && kind != c10::prim::CreateObject && !makesDict)
    return false;
  Cell cell{.type = plainType(node->output()->type())};
  if (kind == c10::prim::ListConstruct) cell.items = inputs;
  if (kind == c10::prim::CreateObject) {
    if (isTorchBind(cell.type)) return false;
    for (const TypePtr& field : cell.type->containedTypes())
      cell.items.push_back(Abstract::unset(field));
  }
  for (size_t i = 0; makesDict && i < inputs.size(); i += 2) {
    if (!isKey(inputs[i])) return false;
    cell.set(inputs[i].constant, inputs[i + 1]);
  }
  return bind(node, heap_.allocate(std::move(cell)));
}

bool Specializer::runAttribute(Node* node, const Abstracts& inputs) {
  const bool writes = node->kind() == c10::prim::SetAttr;
  if (node->kind() == c10::prim::ModuleContainerIndex && inputs[0].kind == Kind::State &&
      isKey(inputs[1])) {
    const IValue& key = inputs[1].constant;
    const std::string name = key.isString() ? key.toStringRef() : std::to_string(key.toInt());
    return inputs[0].type->expectRef<c10::ClassType>().hasAttribute(name) &&
           bind(node, stateAttribute(inputs[0], name));
  }
  if (!writes && node->kind() != c10::prim::GetAttr) return false;
  const Abstract& object = inputs[0];
  const std::string& name = node->s(c10::attr::name);
  if (object.kind == Kind::Cell) {
    const size_t slot = object.type->expectRef<c10::ClassType>().getAttributeSlot(name);
    if (!writes) return bind(node, heap_.read(object.cell).items[slot]);
    storeField(object.cell, slot, inputs[1]);
    return true;
  }
  if (object.kind != Kind::State) return false;
  if (!writes) return bind(node, stateAttribute(object, name));
  state_.noteReassigned(object.constant, name);
  Value* item = use(inputs[1]);
  Value* holder = readState(*object.path);
  // torch's alias analysis fails on such a store, and so could not load the model.
  if (holder->node()->kind() == c10::prim::unchecked_cast &&
      holder->node()->input()->type()->kind() == c10::TypeKind::InterfaceType)
    throw Unsupported("it assigns to an attribute of a module that it holds by an interface");
  append(c10::prim::SetAttr, {holder, item}, {})->s_(c10::attr::name, name);
  return true;
}

// The ops that run once for each key, and so must not take time in the size of the container.
bool Specializer::runItemAccess(Node* node, const Abstracts& inputs) {
  static const Names kReads{"aten::__contains__", "aten::__getitem__", "aten::len",
                            "prim::ListUnpack"};
  static const Names kWrites{"aten::_set_item", "aten::append", "aten::extend"};
  const std::string_view name = nameOf(node);
  const bool writes = kWrites.contains(name);
  if (!writes && !kReads.contains(name)) return false;
  const Abstract& container = inputs[0];
  const bool known = container.kind == Kind::Cell || (!writes && container.kind == Kind::State);
  const Cell* cell = known ? contentsOf(container) : nullptr;
  if (cell == nullptr || (writes && cell->mirrored != nullptr)) return false;

  if (name == "aten::len") return bind(node, Abstract::of(std::ssize(cell->items)));
  if (name == "prim::ListUnpack")
    return cell->items.size() == node->outputs().size() && bind(node, cell->items);
  if (name == "aten::__contains__") {
    return isDict(cell->type) && isKey(inputs[1]) &&
           bind(node, Abstract::of(cell->find(inputs[1].constant).has_value()));
  }
  if (name == "aten::__getitem__") {
    const auto position = positionOf(*cell, inputs[1]);
    if (position) labelByKey(cell->items[*position], inputs[1]);
    return position && bind(node, cell->items[*position]);
  }
  if (name == "aten::append") {
    heap_.write(container.cell).items.push_back(inputs[1]);
  } else if (name == "aten::extend") {
    const Cell* more = contentsOf(inputs[1]);
    if (more == nullptr) return false;
    std::ranges::copy(Abstracts(more->items),
                      std::back_inserter(heap_.write(container.cell).items));
  } else if (isDict(cell->type) && isKey(inputs[1])) {
    heap_.write(container.cell).set(inputs[1].constant, inputs[2]);
  } else if (const auto position = positionOf(*cell, inputs[1])) {
    heap_.write(container.cell).items[*position] = inputs[2];
  } else {
    return false;
  }
  return bind(node, container);
}

// Runs torch's own op on stand-ins, in which each item is its number in a table. So the op's
// meaning is not written a second time.
bool Specializer::runRearrangement(Node* node, const Abstracts& inputs) {
  const c10::FunctionSchema* schema =
      kRearrangements.contains(nameOf(node)) ? node->maybeSchema() : nullptr;
  const auto isGeneric = [](const c10::Argument& argument) {
    return argument.type()->hasFreeVariables();
  };
  if (schema == nullptr || std::ranges::none_of(schema->arguments(), isGeneric)) return false;
  const bool writes = writesTo(node, 0);
  if (writes && (inputs[0].kind != Kind::Cell || isMirror(inputs[0]))) return false;

  Abstracts table;
  const auto standIn = [&](const Abstract& item) {
    table.push_back(item);
    return IValue(std::ssize(table) - 1);
  };
  jit::Stack stack;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TypePtr& formal = schema->arguments()[i].type();
    const bool holdsItems =
        (isList(formal) || isDict(formal)) && isVariable(formal->containedTypes().back());
    const Cell* cell = holdsItems ? contentsOf(inputs[i]) : nullptr;
    if (isVariable(formal)) {
      stack.push_back(standIn(inputs[i]));
    } else if (cell != nullptr && isList(formal)) {
      c10::impl::GenericList list(c10::IntType::get());
      for (const Abstract& item : cell->items) list.push_back(standIn(item));
      stack.emplace_back(std::move(list));
    } else if (cell != nullptr) {
      c10::impl::GenericDict dict(cell->type->containedType(0), c10::IntType::get());
      for (size_t k = 0; k < cell->keys.size(); ++k)
        dict.insert(cell->keys[k], standIn(cell->items[k]));
      stack.emplace_back(std::move(dict));
    } else if (isKey(inputs[i]) || inputs[i].isNone()) {
      if (nameOf(node).starts_with("aten::mul") && inputs[i].asInt() > kMaxKnownItems) return false;
      stack.push_back(inputs[i].constant);
    } else {
      return false;
    }
  }
  const IValue subject = stack[0];
  if (!tryRun(node, stack)) return false;

  // The formal type tells a stand-in from a real int, and the actual type names the containers.
  const std::function<Abstract(const IValue&, const TypePtr&, const TypePtr&)> restore =
      [&](const IValue& value, const TypePtr& formal, const TypePtr& actual) {
        if (value.isNone() || !formal->hasFreeVariables()) {
          return fromValue(value, actual,
                           [](const IValue& leaf, const TypePtr&) { return Abstract::of(leaf); });
        }
        if (value.isInt()) return table.at(static_cast<size_t>(value.toInt()));
        Cell cell{.type = actual};
        const auto restoreItem = [&](const IValue& item, size_t at) {
          return restore(item, formal->containedType(at), actual->containedType(at));
        };
        if (value.isTuple()) {
          for (const IValue& item : value.toTupleRef().elements())
            cell.items.push_back(restoreItem(item, cell.items.size()));
          return Abstract::tuple(actual, std::move(cell.items));
        }
        if (value.isList()) {
          for (const IValue& item : value.toListRef()) cell.items.push_back(restoreItem(item, 0));
        } else {
          for (const auto& entry : value.toGenericDict())
            cell.set(entry.key(), restoreItem(entry.value(), 1));
        }
        return heap_.allocate(std::move(cell));
      };
  if (writes) {
    const Abstract changed = restore(subject, schema->arguments()[0].type(), inputs[0].type);
    heap_.write(inputs[0].cell) = heap_.read(changed.cell);
  }
  if (node->outputs().empty()) return true;
  if (writes && stack[0].isPtrType() && stack[0].isSameIdentity(subject))
    return bind(node, inputs[0]);
  return bind(node,
              restore(stack[0], schema->returns()[0].type(), plainType(node->output()->type())));
}

}  // namespace recfuse
