// Before:  items = [d["a"], d["b"], ...]
// After:   items = recfuse::dict_values(plan, d)   # no node for each feature
// When:    there are at least four, all with constant keys and from one dict, and either the guard
//          has seen the keys or nothing is written between the reads and the list.
#include <algorithm>

#include "ops/request/request_plan.h"
#include "passes/fusions/rewriter.h"

namespace recfuse {

void gatherDictReads(Rewriter& rewriter) {
  constexpr size_t kMinReads = 4;
  rewriter.tryEach([&](Node* list) {
    const auto items = list->outputs().size() == 1 ? listElements(list->output()) : std::nullopt;
    if (!items || items->size() < kMinReads ||
        *list->output()->type() != *c10::ListType::ofTensors())
      return false;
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
      return rewriter.aliases.canMove(read, list) || rewriter.facts.cannotRaise(read);
    });
    if (!allRead) return false;
    const Builder here(list);
    rewriter.replace(list->output(),
                     here.op("recfuse::dict_values", {here.constant(encodePlan(plan)), dict},
                             list->output()->type()));
    rewriter.remarks.applied(list, "gathered {} reads of a dict", items->size());
    rewriter.retire(list);
    for (Value* item : *items) rewriter.retire(item->node());
    return true;
  });
}

}  // namespace recfuse
