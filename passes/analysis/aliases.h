// Which values may share memory, and what happens to that memory anywhere in the graph.
//
// torch's AliasDb puts every attribute and every tensor out of a list into one set, so one write
// to a request taints all the weights. Here a constant is apart until the graph mixes it with
// others.
#pragma once

#include <unordered_map>

#include "passes/ir/graph.h"

namespace recfuse {

class Aliases {
 public:
  explicit Aliases(Graph& graph);

  bool isWritten(Value* tensor) const { return groupOf(tensor).written; }
  // Also for a list of tensors.
  bool holdsWritten(Value* value) const;
  bool isReshaped(Value* tensor) const { return groupOf(tensor).reshaped; }
  bool layoutIsRead(Value* tensor) const { return groupOf(tensor).layoutRead; }
  // By view(), which refuses some strides.
  bool isViewed(Value* tensor) const { return groupOf(tensor).viewed; }
  bool mayAlias(Value* a, Value* b) const { return find(a) == find(b); }
  const std::vector<Node*>& writersOf(Value* tensor) const { return groupOf(tensor).writers; }
  // It may belong to the request or the module.
  bool isShared(Value* value) const { return find(value) == root(kOutside); }
  // It may outlive the call.
  bool escapes(Value* value) const { return isShared(value) || groupOf(value).returned; }
  // The graph may store it in the module or the request, where any method could write to it.
  bool mayBeStored(Value* value) const { return isShared(value) && !writtenSharedTypes_.empty(); }
  // Whether the graph may change a value of this type that the request or the module holds, in a
  // way that the specializer took no note of.
  bool writesShared(const TypePtr& type) const;

  // Nothing that the caller could notice happens between two nodes of one block, so an error may
  // move from one to the other.
  bool nothingVisibleBetween(Node* a, Node* b) const;
  bool isUnchangedBetween(Value* value, Node* a, Node* b) const;
  // The work of `node` may be done at `place` instead.
  bool canMove(Node* node, Node* place) const;

  // Redirects the uses of `old`. Values made after the analysis are otherwise taken to be shared.
  void replace(Value* old, Value* fresh);

 private:
  struct Group {
    size_t parent = 0;
    bool written = false;
    bool reshaped = false;
    bool layoutRead = false;
    bool viewed = false;
    bool returned = false;
    std::vector<Node*> writers;  // of tensors and containers, in order
  };
  static constexpr size_t kOutside = 0;

  size_t root(size_t group) const;
  size_t find(Value* value) const;
  const Group& groupOf(Value* value) const { return groups_[find(value)]; }
  void define(Value* value);
  void join(size_t group, Value* value);
  void joinOutputs(Node* node);
  void joinBlocks(Node* node);
  void noteEffects(Node* node);

  mutable std::vector<Group> groups_{1};
  std::unordered_map<size_t, size_t> groupByValue_;
  std::unordered_map<const void*, size_t> groupByStorage_;
  std::vector<TypePtr> writtenSharedTypes_;
  std::vector<Node*> visibleEffects_;  // in order
};

// The identity of the memory under a tensor.
const void* storageOf(const at::Tensor& tensor);

}  // namespace recfuse
