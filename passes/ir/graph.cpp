#include "passes/ir/graph.h"

#include <algorithm>

#include "ops/core/fused_op.h"

namespace recfuse {
namespace {

c10::Symbol symbolOf(Mark which) {
  static const std::array symbols{
      c10::Symbol::attr("recfuse_mutable"), c10::Symbol::attr("recfuse_on_host"),
      c10::Symbol::attr("recfuse_on_model_device"), c10::Symbol::attr("recfuse_on_entry"),
      c10::Symbol::attr("recfuse_known_write")};
  return symbols.at(static_cast<size_t>(which));
}

const Node* constantOfKind(const Value* value, c10::TypeKind kind) {
  const bool matches = value != nullptr && value->node()->kind() == c10::prim::Constant &&
                       value->type()->kind() == kind;
  return matches ? value->node() : nullptr;
}

void collectNodes(Block* block, std::vector<Node*>& nodes) {
  for (Node* node : block->nodes()) {
    nodes.push_back(node);
    for (Block* inner : node->blocks()) collectNodes(inner, nodes);
  }
}

}  // namespace

bool holdsType(const TypePtr& type, const std::function<bool(const TypePtr&)>& test) {
  return test(type) || std::ranges::any_of(type->containedTypes(), [&](const TypePtr& inner) {
           return holdsType(inner, test);
         });
}

bool isContainer(const TypePtr& type) {
  using Kind = c10::TypeKind;
  const Kind kind = type->kind();
  return kind == Kind::ListType || kind == Kind::DictType || kind == Kind::ClassType ||
         kind == Kind::InterfaceType || kind == Kind::AnyType;
}

bool holdsTensor(const TypePtr& type) {
  return holdsType(type, [](const TypePtr& inner) {
    return inner->kind() == c10::TypeKind::TensorType || inner->kind() == c10::TypeKind::AnyType;
  });
}

TypePtr withoutOptional(const TypePtr& type) {
  return type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
}

TypePtr plainType(const TypePtr& type) {
  // A class has none, and walking a module of many tables takes long.
  return type->kind() == c10::TypeKind::ClassType ? type : c10::unshapedType(type);
}

void mark(Node* node, Mark which) { node->i_(symbolOf(which), 1); }

bool hasMark(const Node* node, Mark which) { return node->hasAttribute(symbolOf(which)); }

Value* argument(Node* node, std::string_view name) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema == nullptr) return nullptr;
  const std::optional<int> index = schema->argumentIndexWithName(name);
  return index ? node->input(static_cast<size_t>(*index)) : nullptr;
}

std::optional<int64_t> constantInt(const Value* value) {
  const Node* node = constantOfKind(value, c10::TypeKind::IntType);
  return node != nullptr ? std::optional(node->i(c10::attr::value)) : std::nullopt;
}

std::optional<bool> constantBool(const Value* value) {
  const Node* node = constantOfKind(value, c10::TypeKind::BoolType);
  return node != nullptr ? std::optional(node->i(c10::attr::value) != 0) : std::nullopt;
}

std::optional<std::string> constantString(const Value* value) {
  const Node* node = constantOfKind(value, c10::TypeKind::StringType);
  return node != nullptr ? std::optional(node->s(c10::attr::value)) : std::nullopt;
}

std::optional<at::Tensor> constantTensor(const Value* value) {
  const Node* node = constantOfKind(value, c10::TypeKind::TensorType);
  return node != nullptr ? std::optional(node->t(c10::attr::value)) : std::nullopt;
}

std::optional<std::vector<int64_t>> constantInts(Value* list) {
  const auto elements = listElements(list);
  if (!elements) return std::nullopt;
  std::vector<int64_t> numbers;
  for (const Value* element : *elements) {
    const auto number = constantInt(element);
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

std::optional<c10::ArrayRef<Value*>> listElements(Value* list) {
  if (list == nullptr || list->node()->kind() != c10::prim::ListConstruct ||
      hasMark(list->node(), Mark::Mutable)) {
    return std::nullopt;
  }
  return list->node()->inputs();
}

bool isFused(const Node* node, std::string_view family) {
  return nameOf(node).starts_with("recfuse::") &&
         isOp(node, fixedOpName(family, node->outputs().size()));
}

Node* onlyUser(const Value* value) {
  return value->uses().size() == 1 ? value->uses()[0].user : nullptr;
}

std::vector<Node*> allNodes(Block* block) {
  std::vector<Node*> nodes;
  collectNodes(block, nodes);
  return nodes;
}

void copyOrigin(const Node* from, Node* to) {
  to->setSourceRange(from->sourceRange());
  if (const auto calls = from->callstack()) to->setCallStack(*calls);
}

Node* Builder::node(std::string_view name, c10::ArrayRef<Value*> inputs,
                    const std::vector<TypePtr>& results) const {
  Node* made = before_->owningGraph()->create(c10::Symbol::fromQualString(std::string(name)),
                                              inputs, results.size());
  for (size_t i = 0; i < results.size(); ++i) made->output(i)->setType(results[i]);
  copyOrigin(before_, made);
  return made->insertBefore(before_);
}

Value* Builder::constant(const IValue& value) const {
  // insertConstant() would refuse a parameter.
  if (value.isTensor() && value.toTensor().defined())
    return node("prim::Constant", {}, {c10::TensorType::get()})
        ->t_(c10::attr::value, value.toTensor())
        ->output();
  const jit::WithInsertPoint here(before_);
  return before_->owningGraph()->insertConstant(value);
}

Value* Builder::list(const TypePtr& element, c10::ArrayRef<Value*> items) const {
  return op("prim::ListConstruct", items, c10::ListType::create(element));
}

Value* Builder::integers(const std::vector<int64_t>& items) const {
  std::vector<Value*> values;
  values.reserve(items.size());
  for (const int64_t item : items) values.push_back(constant(item));
  return list(c10::IntType::get(), values);
}

Value* Builder::tuple(c10::ArrayRef<Value*> items) const {
  return op(
      "prim::TupleConstruct", items,
      c10::TupleType::create(c10::fmap(items, [](const Value* item) { return item->type(); })));
}

void Builder::raise(const std::string& message) const {
  node("prim::RaiseException", {constant(message), constant(IValue())}, {});
}

std::vector<Value*> Builder::fused(std::string_view family, const std::string& plan,
                                   std::vector<Value*> arguments, size_t count) const {
  arguments.insert(arguments.begin(), constant(plan));
  const std::vector<TypePtr> results(count, c10::TensorType::get());
  if (count <= kMaxFixedOutputs)
    return node(fixedOpName(family, count), arguments, results)->outputs().vec();
  Value* all = op("recfuse::" + std::string(family), arguments, c10::ListType::ofTensors());
  return node("prim::ListUnpack", all, results)->outputs().vec();
}

void destroyUnused(std::vector<Node*> nodes) {
  std::unordered_set<Node*> left(nodes.begin(), nodes.end());
  while (!nodes.empty()) {
    Node* node = nodes.back();
    nodes.pop_back();
    if (!left.contains(node) || node->hasUses()) continue;
    left.erase(node);
    for (Value* input : node->inputs()) {
      // An unused list cannot raise, but would hold on to its elements.
      if (listElements(input)) left.insert(input->node());
      nodes.push_back(input->node());
    }
    node->destroy();
  }
}

}  // namespace recfuse
