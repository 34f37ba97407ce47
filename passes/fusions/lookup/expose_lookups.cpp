// Respells two ways to join lookups as a cat of lookups alone, which the next passes fuse: a stack,
// and a cat in which they stand beside pieces of unknown width.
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

void respellStack(Node* stack, c10::ArrayRef<Value*> pieces, PassContext& context) {
  const auto first = describeLookup(pieces[0], context.facts);
  if (!first || !std::ranges::all_of(pieces, [&](Value* piece) {
        return describeLookup(piece, context.facts) == first;
      }))
    return;
  const Builder here(stack);
  Value* flat = catColumns(here, pieces);
  context.aliases.replace(
      stack->output(),
      here.op("aten::view", {flat, here.integers({-1, std::ssize(pieces), first->first})},
              c10::TensorType::get()));
  context.remarks.applied(stack, "respelled a stack of {} lookups as a cat", pieces.size());
  destroyUnused({stack});
}

void respellCat(Node* cat, c10::ArrayRef<Value*> pieces, PassContext& context) {
  const auto dtypeOf = [&](Value* piece) {
    const auto lookup = describeLookup(piece, context.facts);
    return lookup ? std::optional(lookup->second) : std::nullopt;
  };
  // With every width known, the whole cat is fused as it is.
  if (std::ranges::none_of(pieces, [&](Value* piece) { return dtypeOf(piece).has_value(); }) ||
      std::ranges::all_of(pieces, [&](Value* piece) {
        return dtypeOf(piece) || context.facts.settledSize(piece, 1);
      })) {
    return;
  }
  const Builder here(cat);
  std::vector<Value*> shorter;
  for (size_t begin = 0, end = 1; begin < pieces.size(); begin = end++) {
    const auto dtype = dtypeOf(pieces[begin]);
    while (dtype && end < pieces.size() && dtypeOf(pieces[end]) == dtype) ++end;
    shorter.push_back(end - begin == 1 ? pieces[begin]
                                       : catColumns(here, pieces.slice(begin, end - begin)));
  }
  if (shorter.size() == pieces.size()) return;
  Node* list = cat->input(0)->node();
  cat->replaceInput(0, here.tensors(shorter));
  destroyUnused({list});
  context.remarks.applied(cat, "gave the lookups of a cat a cat of their own");
}

}  // namespace

void exposeLookups(PassContext& context) {
  for (Node* node : allNodes(context.graph.block())) {
    const bool stacks = isOp(node, "aten::stack") && node->inputs().size() == 2;
    const auto pieces = stacks || isCat(node) ? listElements(node->input(0)) : std::nullopt;
    if (!pieces || pieces->size() < 2) continue;
    const auto dimension = constantInt(node->input(1));
    if (stacks && (dimension == 1 || dimension == -2)) respellStack(node, pieces->vec(), context);
    if (!stacks && (dimension == 1 || dimension == -1)) respellCat(node, pieces->vec(), context);
  }
}

}  // namespace recfuse
