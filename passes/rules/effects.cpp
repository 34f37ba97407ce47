#include "passes/rules/effects.h"

#include <algorithm>

namespace recfuse {
namespace {

const c10::AliasInfo* aliasInfoOf(const Node* node, size_t input) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema != nullptr && input < schema->arguments().size()
             ? schema->arguments()[input].alias_info()
             : nullptr;
}

}  // namespace

bool writesTo(Node* node, size_t input) {
  const Rule* rule = ruleOf(node);
  if (rule == nullptr || (rule->writes != nullptr && rule->writes(node, input))) return true;
  const c10::AliasInfo* info = aliasInfoOf(node, input);
  return info != nullptr && (info->isWrite() || writesToItems(node, input));
}

bool writesToItems(Node* node, size_t input) {
  const c10::AliasInfo* info = aliasInfoOf(node, input);
  return info != nullptr && std::ranges::any_of(info->containedTypes(), &c10::AliasInfo::isWrite);
}

bool reshapes(Node* node, size_t input) {
  if (!holdsTensor(node->input(input)->type())) return false;
  if (hasTrait(node, kReshapes)) return input == 0;
  // They run code that is not in this graph.
  static const Names kCalls{"prim::fork", "prim::awaitable", "prim::PythonOp"};
  if (kCalls.contains(nameOf(node))) return true;
  const c10::AliasInfo* info = aliasInfoOf(node, input);
  if (info == nullptr || !info->isWrite()) return false;
  if (!node->kind().is_aten()) return !hasTrait(node, kRepairs);
  return !isTrusted(node) || node->schema().arguments()[input].kwarg_only();
}

bool mayReturnPartOf(Node* node, size_t input) {
  const Rule* rule = ruleOf(node);
  if (rule != nullptr && rule->returns != nullptr) return rule->returns(node, input);
  if (!node->kind().is_aten() || aliasInfoOf(node, input) != nullptr) return true;
  // The list and dict ops carry no annotation, but are generic in their elements.
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema == nullptr ||
         std::ranges::any_of(schema->returns(), [](const c10::Argument& result) {
           return result.type()->hasFreeVariables();
         });
}

bool onlyReads(Node* node, size_t input) {
  if (node->kind() == c10::prim::ListUnpack) return true;
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema == nullptr || hasTrait(node, kStructural) || writesTo(node, input) ||
      readsLayout(node))
    return false;
  const c10::AliasInfo* info = aliasInfoOf(node, input);
  if (info == nullptr) return !nameOf(node).ends_with("_unwrap_optional");
  return !info->isWildcardAfter() &&
         std::ranges::none_of(schema->returns(), [&](const c10::Argument& result) {
           return result.alias_info() != nullptr &&
                  result.alias_info()->beforeSets() == info->beforeSets();
         });
}

bool readsLayout(const Node* node) {
  const bool testsForNone =
      nameOf(node).starts_with("aten::__is") && std::ranges::any_of(node->inputs(), isNone);
  return (hasTrait(node, kReadsLayout) && !testsForNone) ||
         (node->kind().is_aten() && !isTrusted(node));
}

bool drawsRandom(Node* node) {
  if (!node->isNondeterministic()) return false;
  const Value* rate = argument(node, "dropout_p");
  const auto known = rate != nullptr ? jit::toIValue(rate) : std::nullopt;
  return constantBool(argument(node, "train")) != false && !(known && known->toDouble() == 0);
}

bool hasEffect(Node* node) {
  if (node->hasSideEffects() || !isTrusted(node)) return true;
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    if (writesTo(node, i)) return true;
  }
  return false;
}

bool isRepeatable(Node* node) {
  return !hasEffect(node) && node->blocks().empty() && !node->inputs().empty() &&
         !readsLayout(node) && !hasTrait(node, kAmbient) && !node->isNondeterministic();
}

Node* unpackedFrom(Value* piece) {
  Node* unpack = piece->node();
  return unpack->kind() == c10::prim::ListUnpack ? makerOfList(unpack->input(), unpack) : nullptr;
}

Node* makerOfList(Value* list, Node* reader) {
  const bool stable = list->node()->owningBlock() == reader->owningBlock() &&
                      std::ranges::all_of(list->uses(), [](const jit::Use& use) {
                        return onlyReads(use.user, use.offset);
                      });
  return stable ? list->node() : nullptr;
}

std::optional<int64_t> lengthAt(const Call& call, Value* list) {
  if (const auto elements = listElements(list)) return elements->size();
  // A list of the request is fixed too, or has no length to give.
  const bool mayChange = isOp(list->node(), "prim::tolist")
                             ? makerOfList(list, call.node) == nullptr
                             : !call.facts.assumePresent(list);
  return mayChange ? std::nullopt : call.facts.listLength(list);
}

}  // namespace recfuse
