// Before:  longest = max(tile(lengths, [n]))
// After:   longest = max(lengths)   # so that a row program can take the tile, and never write it
// When:    the guard can see integers and positive counts, and nothing is written in between.
#include <algorithm>

#include "passes/analysis/writes.h"
#include "passes/fusions/fusions.h"

namespace recfuse {

void sinkRepeats(Rewriter& rewriter) {
  Facts& facts = rewriter.facts;
  rewriter.tryEach([&](Node* node) {
    const bool isExtreme =
        (isOp(node, "aten::max") || isOp(node, "aten::min")) && node->inputs().size() == 1;
    Node* tile = isExtreme ? node->input()->node() : nullptr;
    const auto counts =
        tile != nullptr && isOp(tile, "aten::tile") ? listElements(tile->input(1)) : std::nullopt;
    if (!counts || !facts.assumeDtype(tile->input(0), kIndexDtypes) ||
        !keepsElements(tile->input(0), rewriter.aliases, facts) ||
        !keepsElements(tile->output(), rewriter.aliases, facts) ||
        !std::ranges::all_of(*counts, [&](Value* count) {
          return facts.assume(greater(facts.integer(count), number(0)));
        }))
      return false;
    node->replaceInput(0, tile->input(0));
    rewriter.remarks.applied(node, "took {} of a tensor instead of its repeats", nameOf(node));
    rewriter.retire(tile);
    return true;
  });
}

}  // namespace recfuse
