#include "passes/rules/rule.h"

#include <algorithm>
#include <unordered_map>

#include "ops/core/fused_op.h"

namespace recfuse {
namespace {

std::unordered_map<c10::Symbol, Rule>& ruleTable() {
  static std::unordered_map<c10::Symbol, Rule> table;
  return table;
}

bool schemaIsTrue(const Node* node) {
  const jit::Operator* op = node->maybeOperator();
  return op != nullptr && op->aliasAnalysisKind() != c10::AliasAnalysisKind::CONSERVATIVE &&
         (node->kind().is_aten() || !node->hasSideEffects());
}

// Many of these return or read more than their schemas say. Python's operators are not private.
bool isPrivate(const Node* node) {
  return nameOf(node).starts_with("aten::_") && !nameOf(node).ends_with("__");
}

}  // namespace

RuleRows::RuleRows(std::initializer_list<RuleRow> rows) {
  for (const RuleRow& row : rows) {
    for (const std::string& op : row.ops) {
      const bool added = ruleTable().emplace(c10::Symbol::fromQualString(op), row.rule).second;
      TORCH_INTERNAL_ASSERT(added, op, " has two rules");
    }
  }
}

std::vector<std::string> fusedNames(std::string_view family) {
  std::vector<std::string> names{"recfuse::" + std::string(family)};
  for (size_t count = 1; count <= kMaxFixedOutputs; ++count)
    names.push_back(fixedOpName(family, count));
  return names;
}

const Rule* ruleOf(const Node* node) {
  static const Rule kBySchema{.shape = pointwiseShape};
  const c10::Symbol kind = node->kind();
  const auto found = ruleTable().find(kind);
  const Rule* row = found != ruleTable().end() ? &found->second : nullptr;
  const bool isTorchs = kind.is_aten() || kind.is_prim() || nameOf(node).starts_with("quantized::");
  if (!isTorchs || (row != nullptr && (row->traits & kStructural) != 0)) return row;
  if (!schemaIsTrue(node)) return nullptr;
  return row != nullptr || isPrivate(node) ? row : &kBySchema;
}

bool hasTrait(c10::Symbol op, Traits anyOf) {
  const auto found = ruleTable().find(op);
  return found != ruleTable().end() && (found->second.traits & anyOf) != 0;
}

std::optional<Shape> pointwiseShape(const Call& call) {
  const jit::Operator* op = call.node->maybeOperator();
  if (op == nullptr || std::ranges::count(op->getTags(), at::Tag::pointwise) == 0 ||
      !isTensor(call.input(0)))
    return std::nullopt;
  Shape shape = call.shape(0);
  for (Value* input : call.node->inputs().slice(1)) {
    if (!holdsTensor(input->type())) continue;
    const Shape other = isTensor(input) ? call.facts.shape(input) : Shape{};
    if (!isTensor(input) || !shape.knownRank() || !other.knownRank()) return std::nullopt;
    const auto [shorter, longer] =
        std::minmax(shape.sizes, other.sizes,
                    [](const Sizes& a, const Sizes& b) { return a.size() < b.size(); });
    Sizes sizes = longer;
    for (size_t i = longer.size() - shorter.size(), at = 0; i < longer.size(); ++i, ++at) {
      if (shorter[at] != sizes[i] && asNumber(shorter[at]) != 1)
        sizes[i] = asNumber(sizes[i]) == 1 ? shorter[at] : call.unknownSize(i);
    }
    shape = call.ranked(sizes);
  }
  return shape;
}

bool isSplit(const Node* node) {
  return (isOp(node, "aten::split") || isOp(node, "aten::split_with_sizes")) &&
         isTensor(node->input(0));
}

bool isCat(const Node* node) {
  static const Names kCats{"aten::cat", "aten::concat", "aten::concatenate"};
  return kCats.contains(nameOf(node)) && node->inputs().size() == 2 && isInt(node->input(1));
}

bool isFbgemmScan(const Node* node) {
  static const Names kScans{"fbgemm::asynchronous_complete_cumsum",
                            "fbgemm::asynchronous_exclusive_cumsum",
                            "fbgemm::asynchronous_inclusive_cumsum"};
  return kScans.contains(nameOf(node));
}

bool isPooledPermute(const Node* node) {
  return nameOf(node).starts_with("fbgemm::permute_pooled_embs") ||
         nameOf(node).starts_with("fbgemm::permute_duplicate_pooled_embs");
}

bool isJaggedPermute(const Node* node) {
  static const Names kPermutes{"fbgemm::permute_1D_sparse_data", "fbgemm::permute_2D_sparse_data",
                               "fbgemm::permute_sparse_data"};
  return kPermutes.contains(nameOf(node));
}

bool isTableBatchedLookup(const Node* node) {
  return isOp(node, "fbgemm::int_nbit_split_embedding_codegen_lookup_function");
}

}  // namespace recfuse
