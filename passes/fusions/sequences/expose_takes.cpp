// Before:  return encoder(x)[:, -1]
// After:   return encoder(x)[:, -1].clone()
// When:    nothing else reads the encoder's result. A view of a row program's result would stay
//          outside it, and the program would compute all positions.
#include "passes/fusions/fusions.h"
#include "passes/fusions/rows/region.h"

namespace recfuse {
namespace {

constexpr int64_t kMostTaken = 16;

bool takesFew(Node* node) {
  if (isOp(node, "aten::select")) return isTensor(node->input(0));
  if (isOp(node, "aten::narrow"))
    return constantInt(node->input(3)).value_or(INT64_MAX) <= kMostTaken;
  if (!isOp(node, "aten::slice") || !isTensor(node->input(0))) return false;
  const auto start = isNone(node->input(2)) ? 0 : constantInt(node->input(2));
  const auto end = isNone(node->input(3)) ? INT64_MAX : constantInt(node->input(3));
  return start && end &&
         (*start < 0 ? *start >= -kMostTaken : *end >= 0 && *end - *start <= kMostTaken);
}

// Through views, to a call that a row program computes.
bool isComputedOn(Value* value, const Rewriter& rewriter) {
  return std::ranges::any_of(value->uses(), [&](const jit::Use& use) {
    if (computesRows(use.user, rewriter)) return true;
    const bool passesOn =
        opRowOf(use.user) != nullptr || use.user->kind() == c10::prim::ListConstruct;
    return passesOn && !hasTrait(use.user, kMeasures) &&
           isComputedOn(use.user->output(0), rewriter);
  });
}

bool readsAcrossPositions(Node* node, std::unordered_set<Node*>& visited) {
  constexpr size_t kMostVisited = 200;
  if (visited.size() > kMostVisited || !visited.insert(node).second || opRowOf(node) == nullptr)
    return false;
  const auto isWeight = [](Value* input) { return constantTensor(input).has_value(); };
  const bool hasLayers = hasTrait(node, kLayer) || (node->inputs().size() <= 5 &&
                                                    std::ranges::any_of(node->inputs(), isWeight));
  return (isProduct(node) && !hasLayers) || std::ranges::any_of(node->inputs(), [&](Value* input) {
           return isTensor(input) && readsAcrossPositions(makerOf(input), visited);
         });
}

bool isAllThatIsRead(Node* view) {
  Value* whole = view->input(0);
  const auto isOther = [&](const jit::Use& use) {
    return use.user != view && !hasTrait(use.user, kMeasures);
  };
  if (std::ranges::any_of(whole->uses(), isOther) || opRowOf(whole->node()) == nullptr)
    return false;
  std::unordered_set<Node*> visited;
  return hasRowTrait(whole->node(), rows::kPrepares)
             ? isTensor(whole->node()->input(0)) && isAllThatIsRead(whole->node())
             : readsAcrossPositions(whole->node(), visited);
}

}  // namespace

void exposeTakes(Rewriter& rewriter) {
  if (!rewriter.settings.makesRowPrograms() || !rewriter.settings.skipsPadding) return;
  rewriter.tryEach([&](Node* node) {
    if (!takesFew(node) || isComputedOn(node->output(), rewriter) ||
        rewriter.aliases.layoutIsRead(node->output()) ||
        rewriter.aliases.isReshaped(node->output()) || !isAllThatIsRead(node))
      return false;
    const Builder after(node->next());
    Value* copy = after.op(
        "aten::clone",
        {node->output(), after.constant(static_cast<int64_t>(c10::MemoryFormat::Contiguous))},
        c10::TensorType::get());
    rewriter.replace(node->output(), copy);
    copy->node()->replaceInput(0, node->output());
    return true;
  });
}

}  // namespace recfuse
