// [d["a"], d["b"], ...] becomes one node, so that a tensor for each feature costs no node for each.
#include <algorithm>

#include "ops/request/request_plan.h"
#include "passes/passes.h"

namespace recfuse {

void gatherDictReads(PassContext& context) {
  constexpr size_t kMinReads = 4;
  std::vector<Node*> replaced;
  for (Node* list : allNodes(context.graph.block())) {
    const auto items = list->outputs().size() == 1 ? listElements(list->output()) : std::nullopt;
    if (!items || items->size() < kMinReads ||
        *list->output()->type() != *c10::ListType::ofTensors())
      continue;
    KeysPlan plan;
    Value* dict = nullptr;
    const bool allRead = std::ranges::all_of(*items, [&](Value* item) {
      Node* read = item->node();
      const auto key =
          read->kind() == c10::aten::__getitem__ ? constantString(read->input(1)) : std::nullopt;
      if (!key || (dict != nullptr && read->input(0) != dict)) return false;
      dict = read->input(0);
      plan.keys.push_back(*key);
      // A guarded read cannot raise, and its dict never changes.
      return context.aliases.canMove(read, list) || context.facts.cannotRaise(read);
    });
    if (!allRead) continue;
    const Builder here(list);
    list->output()->replaceAllUsesWith(here.op(
        "recfuse::dict_values", {here.constant(encodePlan(plan)), dict}, list->output()->type()));
    context.remarks.applied(list, "gathered {} reads of a dict", items->size());
    replaced.push_back(list);
    for (Value* item : *items) replaced.push_back(item->node());
  }
  destroyUnused(replaced);
}

}  // namespace recfuse
