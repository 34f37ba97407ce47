// Small helpers for reading and editing TorchScript graphs.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <functional>
#include <optional>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "ops/core/plan_text.h"
#include "ops/export.h"

namespace recfuse {

namespace jit = torch::jit;
using c10::IValue;
using c10::TypePtr;
using jit::Block;
using jit::Graph;
using jit::Node;
using jit::Value;
using Names = std::unordered_set<std::string_view>;

// Such as "aten::cat".
inline std::string_view nameOf(const Node* node) { return node->kind().toQualString(); }
inline bool isOp(const Node* node, std::string_view name) { return nameOf(node) == name; }
inline bool isTensor(const Value* value) {
  return value->type()->kind() == c10::TypeKind::TensorType;
}
inline bool isInt(const Value* value) { return value->type()->kind() == c10::TypeKind::IntType; }
inline bool isNone(const Value* value) { return value->type()->kind() == c10::TypeKind::NoneType; }

// Whether the type is or holds a type that satisfies `test`.
bool holdsType(const TypePtr& type, const std::function<bool(const TypePtr&)>& test);
bool isContainer(const TypePtr& type);
inline bool holdsContainer(const TypePtr& type) { return holdsType(type, isContainer); }
bool holdsTensor(const TypePtr& type);
TypePtr withoutOptional(const TypePtr& type);
// Without the shapes that tracing records.
TypePtr plainType(const TypePtr& type);

// What the specializer knows of a node and the IR cannot say. Marks are not saved.
enum class Mark : uint8_t {
  Mutable,        // a list or dict that the graph may change or pass on
  OnHost,         // a constant that stays on the CPU wherever the model is
  OnModelDevice,  // a tensor attribute that is never reassigned
  OnEntry,        // a field of an argument, read before anything else happens
  KnownWrite,     // a store in a field, of which the specializer took note
};
void mark(Node* node, Mark which);
bool hasMark(const Node* node, Mark which);

// The input that the node's schema calls `name`, or null. Overloads are told apart by this.
Value* argument(Node* node, std::string_view name);
inline bool isGiven(const Value* value) { return value != nullptr && !isNone(value); }

// These take null, for an argument that the overload lacks.
std::optional<int64_t> constantInt(const Value* value);
std::optional<bool> constantBool(const Value* value);
std::optional<std::string> constantString(const Value* value);
std::optional<at::Tensor> constantTensor(const Value* value);
std::optional<std::vector<int64_t>> constantInts(Value* list);

// Whether the node is our op of that name, in a form with numbered results.
bool isFused(const Node* node, std::string_view family);

// The plan of a fused node.
template <class Plan>
Plan planOf(const Node* node) {
  return decodePlan<Plan>(node->input(0)->node()->s(c10::attr::value));
}

// The elements of a list that is built in the graph and never changed.
std::optional<c10::ArrayRef<Value*>> listElements(Value* list);

// The node that uses `value`, if there is just one use. Else null.
Node* onlyUser(const Value* value);

// Parents before their blocks' nodes. A copy, so that the caller may edit the graph.
RECFUSE_API std::vector<Node*> allNodes(Block* block);

// The source line, and the calls that led to it.
void copyOrigin(const Node* from, Node* to);

// Inserts nodes before a given one, with its source location.
class RECFUSE_API Builder {
 public:
  explicit Builder(Node* before) : before_(before) {}

  Node* node(std::string_view name, c10::ArrayRef<Value*> inputs,
             const std::vector<TypePtr>& results) const;
  Value* op(std::string_view name, c10::ArrayRef<Value*> inputs, const TypePtr& result) const {
    return node(name, inputs, {result})->output();
  }
  Value* constant(const IValue& value) const;
  Value* list(const TypePtr& element, c10::ArrayRef<Value*> items) const;
  Value* tensors(c10::ArrayRef<Value*> items) const { return list(c10::TensorType::get(), items); }
  Value* integers(const std::vector<int64_t>& items) const;
  Value* tuple(c10::ArrayRef<Value*> items) const;
  Value* attribute(Value* object, const std::string& name, const TypePtr& type) const {
    return node("prim::GetAttr", object, {type})->s_(c10::attr::name, name)->output();
  }
  void raise(const std::string& message) const;
  // A fused op with `count` results.
  std::vector<Value*> fused(std::string_view family, const std::string& plan,
                            std::vector<Value*> arguments, size_t count) const;

 private:
  Node* before_;
};

// Destroys those of `nodes` that nothing uses, or only others that go. The caller answers for the
// errors that they might have raised.
void destroyUnused(std::vector<Node*> nodes);

}  // namespace recfuse
