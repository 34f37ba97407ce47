#include "passes/analysis/writes.h"

#include <algorithm>

#include "ops/quantized/quantized_plan.h"

namespace recfuse {
namespace {

bool hasOneReader(const Value* tensor) {
  return std::ranges::count_if(tensor->uses(), [](const jit::Use& use) {
           return !hasTrait(use.user, kMeasures);
         }) == 1;
}

bool isViewOfRequest(Value* tensor, Facts& facts) {
  if (facts.partOf(tensor)) return true;
  Node* maker = tensor->node();
  const bool hasOneSource = (maker->kind().is_aten() || maker->kind() == c10::prim::ListUnpack) &&
                            isTrusted(maker) && !maker->inputs().empty() &&
                            std::ranges::none_of(maker->inputs().slice(1), [](const Value* each) {
                              return holdsTensor(each->type());
                            });
  return hasOneSource && isViewOfRequest(maker->input(0), facts);
}

}  // namespace

bool isTemporary(Value* tensor) {
  constexpr int kLongestChain = 1000;
  // The elements of an expanded tensor overlap, and torch refuses to write to it.
  static const Names kKeepsElementsApart{"aten::contiguous", "aten::to",      "aten::flatten",
                                         "aten::reshape",    "aten::squeeze", "aten::transpose",
                                         "aten::unsqueeze",  "aten::view"};
  for (int step = 0; step < kLongestChain; ++step) {
    Node* maker = tensor->node();
    if (!isTensor(tensor) || maker->kind().is_prim() || !isTrusted(maker) ||
        maker->outputs().size() != 1)
      return false;
    const auto mayReturn = [&](size_t i) {
      return holdsTensor(maker->input(i)->type()) && mayReturnPartOf(maker, i);
    };
    for (size_t i = 1; i < maker->inputs().size(); ++i) {
      if (mayReturn(i)) return false;
    }
    if (maker->inputs().empty() || !mayReturn(0)) return true;
    tensor = maker->input(0);
    const bool passesOn = writesTo(maker, 0) || kKeepsElementsApart.contains(nameOf(maker));
    if (!passesOn || !hasOneReader(tensor) || tensor->node()->owningBlock() != maker->owningBlock())
      return false;
  }
  return false;
}

bool isUnseenTemporary(Value* target, Node* write, const Aliases& aliases) {
  const auto mayKeepView = [&](const jit::Use& use) {
    return use.user != write && use.user->isBefore(write) &&
           (writesTo(use.user, use.offset) ||
            (mayReturnPartOf(use.user, use.offset) && !hasTrait(use.user, kMeasures)));
  };
  return target->node()->owningBlock() == write->owningBlock() && isTemporary(target) &&
         !aliases.layoutIsRead(target) && std::ranges::none_of(target->uses(), mayKeepView);
}

bool writesOnlyTemporary(Node* node) {
  if (!node->kind().is_aten() || !isTrusted(node) || node->inputs().empty() || !writesTo(node, 0) ||
      reshapes(node, 0) || node->isNondeterministic() || node->hasSideEffects())
    return false;
  for (size_t i = 1; i < node->inputs().size(); ++i) {
    if (writesTo(node, i)) return false;
  }
  Value* target = node->input(0);
  return hasOneReader(target) && target->node()->owningBlock() == node->owningBlock() &&
         isTemporary(target);
}

std::vector<Value*> repairedBy(Node* node) {
  if (isOp(node, "fbgemm::bounds_check_indices"))
    return {argument(node, "indices"), argument(node, "offsets")};
  if (isOp(node, "recfuse::clear_warning")) return {};
  const auto given = listElements(node->input(2));
  if (!given || !constantString(node->input(0))) return {node->input(2)};
  // Of several parts, only their cat is mended.
  std::vector<Value*> repaired;
  auto bags = *given;
  for (const TableBatch& batch : planOf<QuantizedPlan>(node).batches) {
    if (bags.size() < batch.partCount()) return given->vec();
    if (batch.checkCount() > 0 && !batch.permute && batch.idParts == 1) repaired.push_back(bags[0]);
    if (batch.checkCount() > 0 && !batch.scan) repaired.push_back(bags[batch.idParts]);
    bags = bags.slice(batch.partCount());
  }
  return repaired;
}

bool mayRepair(Node* node, Value* tensor, const Aliases& aliases, Facts& facts) {
  const auto isTensorItself = [&](Value* each) {
    return !isTensor(each) || aliases.mayAlias(each, tensor);
  };
  if (std::ranges::any_of(repairedBy(node), isTensorItself)) return true;
  // The count is the module's, which the aliases do not tell from the request.
  return std::ranges::count(aliases.writersOf(tensor), node) > 0 &&
         (aliases.isShared(tensor)
              ? !isViewOfRequest(tensor, facts)
              : !nameOf(node).starts_with("recfuse::quantized_lookup") || constantTensor(tensor) ||
                    std::ranges::any_of(node->input(3)->node()->inputs(), isTensorItself));
}

bool keepsElements(Value* tensor, const Aliases& aliases, Facts& facts) {
  return std::ranges::all_of(aliases.writersOf(tensor), [&](Node* writer) {
    return hasTrait(writer, kRepairs) && !mayRepair(writer, tensor, aliases, facts);
  });
}

}  // namespace recfuse
