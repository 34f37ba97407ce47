// Before:  stack([e1, e2], 1)                     cat([x, e1, e2], 1)
// After:   cat([e1, e2], 1).view(-1, 2, width)    cat([x, cat([e1, e2], 1)], 1)
// When:    e1 and e2 are matrices out of lookups, of one dtype. In a stack they have one width. In
// a
//          cat, the width of x is not known. The next passes fuse the new cat.
#include <algorithm>

#include "passes/fusions/regroup/regroupings.h"

namespace recfuse {
namespace {

// Its width and dtype, if the piece is a matrix out of a lookup.
std::optional<std::pair<int64_t, c10::ScalarType>> describeLookup(Value* piece, Facts& facts) {
  Node* lookup = lookupBehind(piece);
  if (lookup == nullptr ||
      (isOp(lookup, "aten::embedding") && !facts.assumeRank(lookup->input(1), 1)))
    return std::nullopt;
  const auto width = facts.settledSize(piece, 1);
  const auto dtype = facts.knownDtype(piece);
  return width > 0 && dtype ? std::optional(std::pair(*width, *dtype)) : std::nullopt;
}

Value* catColumns(const Builder& here, c10::ArrayRef<Value*> pieces) {
  return here.op("aten::cat", {here.tensors(pieces), here.constant(1)}, c10::TensorType::get());
}

bool respellStack(Node* stack, c10::ArrayRef<Value*> pieces, Rewriter& rewriter) {
  const auto first = describeLookup(pieces[0], rewriter.facts);
  if (!first || !std::ranges::all_of(pieces, [&](Value* piece) {
        return describeLookup(piece, rewriter.facts) == first;
      }))
    return false;
  const Builder here(stack);
  Value* flat = catColumns(here, pieces);
  rewriter.replace(
      stack->output(),
      here.op("aten::view", {flat, here.integers({-1, std::ssize(pieces), first->first})},
              c10::TensorType::get()));
  rewriter.remarks.applied(stack, "respelled a stack of {} lookups as a cat", pieces.size());
  rewriter.retire(stack);
  return true;
}

bool respellCat(Node* cat, c10::ArrayRef<Value*> pieces, Rewriter& rewriter) {
  const auto dtypeOf = [&](Value* piece) {
    const auto lookup = describeLookup(piece, rewriter.facts);
    return lookup ? std::optional(lookup->second) : std::nullopt;
  };
  // With every width known, the whole cat is fused as it is.
  if (std::ranges::none_of(pieces, [&](Value* piece) { return dtypeOf(piece).has_value(); }) ||
      std::ranges::all_of(pieces, [&](Value* piece) {
        return dtypeOf(piece) || rewriter.facts.settledSize(piece, 1);
      })) {
    return false;
  }
  const Builder here(cat);
  std::vector<Value*> shorter;
  for (size_t begin = 0, end = 1; begin < pieces.size(); begin = end++) {
    const auto dtype = dtypeOf(pieces[begin]);
    while (dtype && end < pieces.size() && dtypeOf(pieces[end]) == dtype) ++end;
    shorter.push_back(end - begin == 1 ? pieces[begin]
                                       : catColumns(here, pieces.slice(begin, end - begin)));
  }
  if (shorter.size() == pieces.size()) return false;
  Node* list = cat->input(0)->node();
  cat->replaceInput(0, here.tensors(shorter));
  rewriter.retire(list);
  rewriter.remarks.applied(cat, "gave the lookups of a cat a cat of their own");
  return true;
}

}  // namespace

void exposeLookups(Rewriter& rewriter) {
  rewriter.tryEach([&](Node* node) {
    const bool stacks = isOp(node, "aten::stack") && node->inputs().size() == 2;
    const auto pieces = stacks || isCat(node) ? listElements(node->input(0)) : std::nullopt;
    if (!pieces || pieces->size() < 2) return false;
    const auto dimension = constantInt(node->input(1));
    if (stacks)
      return (dimension == 1 || dimension == -2) && respellStack(node, pieces->vec(), rewriter);
    return (dimension == 1 || dimension == -1) && respellCat(node, pieces->vec(), rewriter);
  });
}

}  // namespace recfuse
