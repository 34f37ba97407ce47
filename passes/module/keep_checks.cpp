// Protects nodes from what torch does to a graph that it loads.
#include <algorithm>

#include "passes/module/finishing.h"
#include "passes/rules/effects.h"

namespace recfuse {
namespace {

// Adds `if size(value) < 0: raise`, which never fires, but which torch cannot see through.
void pin(Value* value, Node* after) {
  const Builder here(after->next());
  const c10::TypeKind kind = value->type()->kind();
  if (!isTensor(value) && kind != c10::TypeKind::ListType && kind != c10::TypeKind::DictType) {
    value = here.op("aten::format", {here.constant("{}"), value}, c10::StringType::get());
  }
  Value* size = here.op(isTensor(value) ? "aten::numel" : "aten::len", value, c10::IntType::get());
  Node* check = here.node("prim::If",
                          here.op("aten::lt", {size, here.constant(0)}, c10::BoolType::get()), {});
  Builder(check->addBlock()->return_node()).raise("unreachable");
  check->addBlock();
}

bool holdsLoop(Node* node) {
  return node->kind() == c10::prim::Loop || std::ranges::any_of(node->blocks(), [](Block* block) {
           return std::ranges::any_of(block->nodes(), holdsLoop);
         });
}

// The interpreter runs a node with one result as late as the operand that it feeds. If that user
// also takes a value that the loop reads, the value is freed on the loop's first trip.
void keepLoopInPlace(Node* node, Graph& graph) {
  std::vector<Value*> used;
  std::ranges::copy_if(node->outputs(), std::back_inserter(used), &Value::hasUses);
  // torch's optimizer may yet remove all uses but one.
  if (used.size() != 1) return;
  // Printing a tuple or an object would be slow, and any check keeps the two apart.
  const TypePtr& type = used[0]->type();
  const bool hasSize = type->containedTypes().empty() || type->kind() == c10::TypeKind::ListType ||
                       type->kind() == c10::TypeKind::DictType;
  pin(hasSize ? used[0] : ConstantPool::listIn(graph), node);
}

}  // namespace

void keepLoopsInPlace(Graph& graph) {
  for (Node* node : allNodes(graph.block())) {
    if (holdsLoop(node)) keepLoopInPlace(node, graph);
  }
}

void keepChecks(Graph& graph) {
  for (Node* node : allNodes(graph.block())) {
    // Saving takes a nameless fork for a part of its user, and puts earlier operands after it.
    if (node->kind() == c10::prim::fork) node->output()->setDebugName("future");
    if (node->hasUses() || node->outputs().empty() || !node->blocks().empty()) continue;
    // What removeDeadCode() left unused may raise, and torch would drop it. So it would a write to
    // a tensor that it wrongly takes for unused, as after a loop of no trips.
    if (!hasEffect(node) ||
        ((node->kind().is_aten() || hasTrait(node, kRepairs)) && isTensor(node->output(0))))
      pin(node->output(0), node);
  }
}

}  // namespace recfuse
