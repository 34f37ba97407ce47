#include "passes/analysis/aliases.h"

#include <algorithm>

#include "passes/rules/effects.h"

namespace recfuse {
namespace {

bool isMutable(const Value* value) {
  return holdsTensor(value->type()) || holdsContainer(value->type());
}

// A tuple, or a list or dict built only to be read. It stands for its elements, and joins nothing:
// the inputs of a cat stay apart.
bool isBundle(const Node* node) {
  const c10::Symbol kind = node->kind();
  return (kind == c10::prim::TupleConstruct || kind == c10::prim::ListConstruct ||
          kind == c10::prim::DictConstruct) &&
         !hasMark(node, Mark::Mutable);
}

void forEachMutable(Value* value, const std::function<void(Value*)>& visit) {
  if (!isMutable(value)) return;
  if (!isBundle(value->node())) return visit(value);
  for (Value* element : value->node()->inputs()) forEachMutable(element, visit);
}

// As allNodes() orders them. Node::isBefore() leaves the two branches of an `if` unordered.
bool precedes(Node* a, Node* b) {
  const Block* blockOfA = nullptr;
  while (a->owningBlock() != b->owningBlock()) {
    if (a->blocksFromGraphBlock() < b->blocksFromGraphBlock()) {
      b = b->owningBlock()->owningNode();
    } else {
      blockOfA = a->owningBlock();
      a = a->owningBlock()->owningNode();
    }
  }
  // They are in two blocks of one node, or `a` is that node itself.
  return a != b ? a->isBefore(b) : blockOfA == nullptr || blockOfA == a->blocks()[0];
}

// `nodes` are in graph order.
bool anyBetween(const std::vector<Node*>& nodes, Node* a, Node* b) {
  if (b->isBefore(a)) std::swap(a, b);
  const auto next = std::ranges::partition_point(
      nodes, [&](Node* node) { return node == a || precedes(node, a); });
  return next != nodes.end() && *next != b && precedes(*next, b);
}

}  // namespace

const void* storageOf(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return tensor.unsafeGetTensorImpl();
  return tensor.storage().unsafeGetStorageImpl();
}

Aliases::Aliases(Graph& graph) {
  const std::vector<Node*> nodes = allNodes(graph.block());
  for (Node* node : nodes) {
    for (Value* output : node->outputs()) define(output);
    for (Block* block : node->blocks()) {
      for (Value* input : block->inputs()) define(input);
    }
  }
  for (Node* node : nodes) node->blocks().empty() ? joinOutputs(node) : joinBlocks(node);
  for (Node* node : nodes) noteEffects(node);
  for (Value* output : graph.outputs()) {
    forEachMutable(output, [&](Value* part) { groups_[find(part)].returned = true; });
  }
}

size_t Aliases::root(size_t group) const {
  while (groups_[group].parent != group) {
    group = groups_[group].parent = groups_[groups_[group].parent].parent;
  }
  return group;
}

size_t Aliases::find(Value* value) const {
  const auto found = groupByValue_.find(value->unique());
  return root(found == groupByValue_.end() ? kOutside : found->second);
}

void Aliases::define(Value* value) {
  if (!isMutable(value)) return;
  size_t group = groups_.size();
  groups_.push_back({.parent = group});
  if (const auto tensor = constantTensor(value)) {
    group = groupByStorage_.try_emplace(storageOf(*tensor), group).first->second;
  }
  groupByValue_[value->unique()] = group;
}

void Aliases::join(size_t group, Value* value) {
  forEachMutable(value, [&](Value* part) { groups_[find(part)].parent = root(group); });
}

void Aliases::joinOutputs(Node* node) {
  if (isBundle(node)) return;
  if (!isTrusted(node)) {
    for (Value* input : node->inputs()) join(kOutside, input);
    for (Value* output : node->outputs()) join(kOutside, output);
    return;
  }
  const bool returnsMutable = std::ranges::any_of(node->outputs(), isMutable);
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    Value* input = node->input(i);
    if (!isMutable(input)) continue;
    // A container that is written takes in the other inputs.
    const bool takesIn =
        holdsContainer(input->type()) ? !hasTrait(node, kRepairs) : hasTrait(node, kTakesMemory);
    if (takesIn && writesTo(node, i)) {
      for (Value* other : node->inputs()) join(find(input), other);
    }
    if (!returnsMutable || !mayReturnPartOf(node, i)) continue;
    for (Value* output : node->outputs()) {
      if (isMutable(output)) join(find(output), input);
    }
  }
}

void Aliases::joinBlocks(Node* node) {
  const bool loop = node->kind() == c10::prim::Loop;
  for (size_t i = 0; i < node->outputs().size(); ++i) {
    if (!isMutable(node->output(i))) continue;
    const size_t group = find(node->output(i));
    for (Block* block : node->blocks()) join(group, block->outputs()[loop ? i + 1 : i]);
    if (!loop) continue;
    join(group, node->input(i + 2));
    join(group, node->blocks()[0]->inputs()[i + 1]);
  }
}

void Aliases::noteEffects(Node* node) {
  if (readsLayout(node)) {
    for (Value* input : node->inputs()) {
      forEachMutable(input, [&](Value* part) { groups_[find(part)].layoutRead = true; });
    }
  }
  if (hasTrait(node, kNeedsStrides)) groups_[find(node->input(0))].viewed = true;
  // One error may stand in for another.
  if (node->kind() == c10::prim::RaiseException || !hasEffect(node)) return;
  const bool trusted = isTrusted(node);
  bool visible = !trusted || (node->hasSideEffects() && node->kind() != c10::prim::SetAttr);
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    if (!writesTo(node, i)) continue;
    const TypePtr& type = node->input(i)->type();
    const bool onlyContainer = trusted && isContainer(type) && !writesToItems(node, i);
    forEachMutable(node->input(i), [&](Value* part) {
      const size_t index = find(part);
      groups_[index].writers.push_back(node);
      visible |= isShared(part) || part->node()->kind() == c10::prim::Constant;
      groups_[index].written |= !onlyContainer;
      groups_[index].reshaped |= !onlyContainer && reshapes(node, i);
      if (!isShared(part) || hasMark(node, Mark::KnownWrite)) return;
      holdsType(type, [&](const TypePtr& inner) {
        const auto isSame = [&](const TypePtr& known) { return *known == *inner; };
        if (isContainer(inner) && std::ranges::none_of(writtenSharedTypes_, isSame))
          writtenSharedTypes_.push_back(inner);
        return onlyContainer;
      });
    });
  }
  if (visible) visibleEffects_.push_back(node);
}

bool Aliases::holdsWritten(Value* value) const {
  bool written = false;
  forEachMutable(value, [&](Value* part) { written |= isWritten(part); });
  return written;
}

bool Aliases::writesShared(const TypePtr& type) const {
  if (type->kind() == c10::TypeKind::TensorType) return groups_[root(kOutside)].written;
  return std::ranges::any_of(writtenSharedTypes_,
                             [&](const TypePtr& written) { return type->isSubtypeOf(*written); });
}

bool Aliases::nothingVisibleBetween(Node* a, Node* b) const {
  return a->owningBlock() == b->owningBlock() && !anyBetween(visibleEffects_, a, b);
}

bool Aliases::isUnchangedBetween(Value* value, Node* a, Node* b) const {
  bool unchanged = true;
  forEachMutable(value, [&](Value* part) {
    // Across blocks there may be a loop, which brings later writes in between.
    const std::vector<Node*>& writers = groupOf(part).writers;
    unchanged = unchanged && (a->owningBlock() == b->owningBlock() ? !anyBetween(writers, a, b)
                                                                   : writers.empty());
  });
  return unchanged;
}

bool Aliases::canMove(Node* node, Node* place) const {
  return nothingVisibleBetween(node, place) &&
         std::ranges::all_of(node->inputs(),
                             [&](Value* input) { return isUnchangedBetween(input, node, place); });
}

void Aliases::replace(Value* old, Value* fresh) {
  groupByValue_.try_emplace(fresh->unique(), find(old));
  old->replaceAllUsesWith(fresh);
}

}  // namespace recfuse
