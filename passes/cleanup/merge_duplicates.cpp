// Before:  a = f(x);  b = f(x);  g(a, b)
// After:   a = f(x);  g(a, a)   # so later passes can compare values by identity
// When:    f has no effect and is not random, x does not change in between, and nothing could tell
//          one result from two.
#include <algorithm>

#include "passes/cleanup/cleanup.h"
#include "passes/rules/effects.h"

namespace recfuse {
namespace {

class DuplicateMerger {
 public:
  explicit DuplicateMerger(Rewriter& rewriter)
      : facts_(rewriter.facts), aliases_(rewriter.aliases) {
    for (const Node* node : allNodes(rewriter.graph.block())) {
      if (node->kind() == c10::prim::SetAttr || !isTrusted(node)) attributesChange_ = true;
    }
  }

  void run(Block* block) {
    std::vector<std::string> added;
    for (Node* next = block->nodes().front(); next != block->return_node();) {
      Node* node = std::exchange(next, next->next());
      for (Block* inner : node->blocks()) run(inner);
      if (Value* list = listUnpackedInto(node)) {
        node->output()->replaceAllUsesWith(list);
        continue;
      }
      if (!isShareable(node)) continue;
      const auto [found, isNew] = seen_.try_emplace(keyOf(node), node);
      if (isNew) added.push_back(found->first);
      const auto isUnchanged = [&](Value* input) {
        return aliases_.isUnchangedBetween(input, found->second, node);
      };
      // A place in the request holds the same tensor, whatever is written into that tensor.
      if (isNew ||
          !(facts_.partOf(node->output(0)) || std::ranges::all_of(node->inputs(), isUnchanged)))
        continue;
      node->replaceAllUsesWith(found->second);
      node->destroy();
      ++merged_;
    }
    for (const std::string& key : added) seen_.erase(key);
  }

  size_t merged() const { return merged_; }

 private:
  static std::string keyOf(const Node* node) {
    std::string key(nameOf(node));
    if (node->kind() == c10::prim::GetAttr) key += node->s(c10::attr::name);
    for (const Value* input : node->inputs()) key += fmt::format(" {}", input->unique());
    return key +
           fmt::format(" -> {} {}", node->outputs().size(), node->output(0)->type()->repr_str());
  }

  // For `[a, b]` after `a, b = list`.
  static Value* listUnpackedInto(Node* node) {
    const auto items = node->outputs().size() == 1 ? listElements(node->output()) : std::nullopt;
    Node* maker = items && !items->empty() ? unpackedFrom(items->front()) : nullptr;
    if (maker == nullptr || maker->kind() != c10::prim::tolist ||
        items->front()->node()->outputs() != *items)
      return nullptr;
    // A sum is understood through its items.
    if (std::ranges::any_of(node->output()->uses(),
                            [](const jit::Use& use) { return isOp(use.user, "aten::sum"); }))
      return nullptr;
    return *maker->output()->type() == *node->output()->type() ? maker->output() : nullptr;
  }

  bool isShareable(Node* node) const {
    const c10::Symbol kind = node->kind();
    // The key leaves out attributes, such as the types of an isinstance or the mark on a mutable
    // list.
    if (node->outputs().empty() || !isRepeatable(node) ||
        (kind == c10::prim::GetAttr ? attributesChange_ : node->hasAttributes())) {
      return false;
    }
    const bool isView = hasTrait(node, kView);
    return std::ranges::all_of(node->outputs(), [&](Value* output) {
      if (kind == c10::prim::ListConstruct || kind == c10::prim::GetAttr) return true;
      if (isTensor(output)) {
        return !aliases_.isReshaped(output) && !aliases_.layoutIsRead(output) &&
               (isView || !(aliases_.isWritten(output) || aliases_.escapes(output)));
      }
      const bool isFlatList = output->type()->kind() == c10::TypeKind::ListType &&
                              !holdsContainer(output->type()->containedType(0));
      if (isFlatList)
        return makerOfList(output, node) != nullptr && (isView || !holdsTensor(output->type()));
      return !holdsContainer(output->type()) && !holdsTensor(output->type());
    });
  }

  Facts& facts_;
  const Aliases& aliases_;
  bool attributesChange_ = false;
  std::unordered_map<std::string, Node*> seen_;
  size_t merged_ = 0;
};

}  // namespace

void mergeDuplicates(Rewriter& rewriter) {
  DuplicateMerger merger(rewriter);
  merger.run(rewriter.graph.block());
  if (merger.merged() > 0)
    rewriter.remarks.applied(nullptr, "merged {} repeated nodes", merger.merged());
}

}  // namespace recfuse
