// Integers as linear sums of sizes, and tests as conditions on them.
#include <algorithm>

#include "passes/analysis/facts.h"

namespace recfuse {
namespace {

// Aspects of an unknown value. A tensor's sizes take 0 and up.
constexpr int64_t kItself = -3;
constexpr int64_t kIsNone = -4;

bool isBool(const Value* value) { return value->type()->kind() == c10::TypeKind::BoolType; }

}  // namespace

LinearSum Facts::integer(Value* value) {
  if (const auto constant = constantInt(value)) return number(*constant);
  if (const auto constant = constantBool(value)) return number(*constant ? 1 : 0);
  const auto unknown = [&] {
    return assumptions_.unknown(value->unique(), kItself, isBool(value));
  };
  const auto compute = [&] {
    const auto sum = computeInteger(value);
    return sum && isModest(*sum) ? *sum : unknown();
  };
  return assumptions_.resolve(remember(integers_, value, compute, unknown));
}

std::optional<LinearSum> Facts::computeInteger(Value* value) {
  Node* node = value->node();
  if (const auto part = partOf(value)) return assumptions_.measure(Measure::Kind::Scalar, *part);
  if (Node* sizes = unpackedFrom(value);
      sizes != nullptr && isOp(sizes, "aten::size") && !distrust_.shapes) {
    return size(sizes->input(0), static_cast<int64_t>(value->offset()));
  }
  if (const auto outcome = requestTest(node)) return number(*outcome ? 1 : 0);
  if (const auto outcome = tensorTest(node)) return number(*outcome ? 1 : 0);
  if (node->inputs().empty() || !isInt(value)) return std::nullopt;
  if (auto item = requestItem(node)) return item;
  Value* first = node->input(0);
  if (!isTensor(first)) return computeArithmetic(node);

  // Traced models pass each size through a tensor.
  if (isOp(node, "aten::Int") && isOp(first->node(), "prim::NumToTensor") &&
      isInt(first->node()->input()) &&
      std::ranges::all_of(first->uses(),
                          [](const jit::Use& use) { return isOp(use.user, "aten::Int"); }) &&
      first->node()->owningBlock() == node->owningBlock()) {
    return integer(first->node()->input());
  }
  if (isOp(node, "prim::dtype")) {
    const auto dtype = knownDtype(first);
    return dtype ? std::optional(number(static_cast<int64_t>(*dtype))) : std::nullopt;
  }
  if (distrust_.shapes) return std::nullopt;
  if (isOp(node, "aten::dim")) return shape(first).rank;
  if (isOp(node, "aten::numel")) return shape(first).numel;
  if (isOp(node, "aten::len")) return size(first, 0);
  const auto index = isOp(node, "aten::size") ? dimension(first, node->input(1)) : std::nullopt;
  return index ? std::optional(size(first, *index)) : std::nullopt;
}

std::optional<LinearSum> Facts::computeArithmetic(Node* node) {
  Value* first = node->input(0);
  if (isOp(node, "aten::len")) {
    const auto part =
        distrust_.requestContainers || !isContainer(first->type()) ? std::nullopt : partOf(first);
    if (!part) return assumptions_.unknown(node->output()->unique(), kItself, true);
    return assumptions_.measure(Measure::Kind::Length, *part);
  }
  if (const auto items = isOp(node, "aten::sum") ? listElements(first) : std::nullopt) {
    LinearSum total;
    for (Value* item : *items) total = total + integer(item);
    return total;
  }
  if (!std::ranges::all_of(node->inputs(), isInt)) return std::nullopt;
  if (isOp(node, "aten::neg")) return integer(first) * -1;
  if (node->inputs().size() != 2) return std::nullopt;
  const LinearSum a = integer(first);
  const LinearSum b = integer(node->input(1));
  if (!isModest(a) || !isModest(b)) return std::nullopt;
  if (isOp(node, "aten::add")) return a + b;
  if (isOp(node, "aten::sub")) return a - b;
  if (isOp(node, "aten::mul") && (asNumber(a) || asNumber(b)))
    return asNumber(a) ? b * a.constant : a * b.constant;
  if (asNumber(b).value_or(0) <= 0 || !assumptions_.assumeNoWrap(a)) return std::nullopt;
  if (isOp(node, "aten::floordiv")) return assumptions_.quotient(a, b.constant);
  if (isOp(node, "aten::remainder")) return a - assumptions_.quotient(a, b.constant) * b.constant;
  return std::nullopt;
}

std::optional<int64_t> Facts::knownInt(Value* value) {
  return value != nullptr && isInt(value) ? asNumber(integer(value)) : std::nullopt;
}

std::optional<int64_t> Facts::settledInt(Value* value) {
  if (value == nullptr || !isInt(value)) return std::nullopt;
  if (isOp(value->node(), "prim::dtype")) {
    const auto dtype = settledDtype(value->node()->input());
    return dtype ? std::optional(static_cast<int64_t>(*dtype)) : std::nullopt;
  }
  return asNumber(assumptions_.settle(integer(value)));
}

std::optional<std::vector<int64_t>> Facts::settledInts(Value* list) {
  const auto elements = listElements(list);
  if (!elements) return std::nullopt;
  std::vector<int64_t> numbers;
  for (Value* element : *elements) {
    const auto value = settledInt(element);
    if (!value) return std::nullopt;
    numbers.push_back(*value);
  }
  return numbers;
}

std::optional<Condition> Facts::comparison(Node* node) {
  static const Names kComparisons{"aten::eq", "aten::ne", "aten::gt",
                                  "aten::lt", "aten::ge", "aten::le"};
  if (!kComparisons.contains(nameOf(node)) || !std::ranges::all_of(node->inputs(), isInt))
    return std::nullopt;
  const auto side = [&](Value* value) {
    const auto dtype = isOp(value->node(), "prim::dtype") ? settledInt(value) : std::nullopt;
    return dtype ? number(*dtype) : integer(value);
  };
  const LinearSum a = side(node->input(0));
  const LinearSum b = side(node->input(1));
  if (!isModest(a) || !isModest(b)) return std::nullopt;
  if (isOp(node, "aten::eq")) return equal(a, b);
  if (isOp(node, "aten::ne")) return negate(equal(a, b));
  // A lone number that no guard computes is compared as it is, with no arithmetic to wrap.
  const bool isPlain = asNumber(b) && a.constant == 0 && a.terms.size() == 1 &&
                       a.terms[0].second == 1 && !assumptions_.canMeasure(a);
  if (!isPlain && !(assumptions_.assumeNoWrap(a) && assumptions_.assumeNoWrap(b)))
    return std::nullopt;
  if (isOp(node, "aten::gt")) return greater(a, b);
  if (isOp(node, "aten::lt")) return greater(b, a);
  return isOp(node, "aten::ge") ? atLeast(a, b) : atLeast(b, a);
}

// `a.size() != b.size()`, where the two are known to be equal.
std::optional<Condition> Facts::sizesTest(Node* node) {
  const bool asksEqual = isOp(node, "aten::eq");
  if ((!asksEqual && !isOp(node, "aten::ne")) ||
      *node->input(0)->type() != *c10::ListType::ofInts())
    return std::nullopt;
  const auto known =
      listElements(node->input(0)) ? listElements(node->input(0)) : listElements(node->input(1));
  const auto sizesIn = [&](Value* list) -> std::optional<std::vector<LinearSum>> {
    if (const auto items = listElements(list))
      return c10::fmap(*items, [&](Value* item) { return integer(item); });
    Node* size = makerOfList(list, node);
    // With nothing to go by, ids and their weights are guessed to be 1-D.
    const bool ranked = size != nullptr && isOp(size, "aten::size") &&
                        assumeRank(size->input(0), known ? std::ssize(*known) : 1);
    return ranked ? std::optional(shape(size->input(0)).sizes) : std::nullopt;
  };
  const auto a = sizesIn(node->input(0));
  const auto b = a ? sizesIn(node->input(1)) : std::nullopt;
  if (!a || !b || a->size() != b->size()) return std::nullopt;
  if (a->size() == 1)
    return asksEqual ? equal(a->front(), b->front()) : negate(equal(a->front(), b->front()));
  return *a == *b ? std::optional(Condition{number(asksEqual ? 1 : 0), Relation::NonZero})
                  : std::nullopt;
}

Condition Facts::condition(Value* test) {
  Node* node = test->node();
  if (isOp(node, "aten::__not__")) return negate(condition(node->input()));
  if (isOp(node, "aten::Bool") && isInt(node->input()))
    return {integer(node->input()), Relation::NonZero};
  if (const auto compared = comparison(node)) return *compared;
  if (const auto tested = dtypeTest(node)) return *tested;
  if (const auto tested = sizesTest(node)) return *tested;
  const LinearSum value = assumptions_.settle(integer(test));
  const bool asksForNone = node->kind() == c10::aten::__is__;
  if (!asNumber(value) && (asksForNone || node->kind() == c10::aten::__isnot__) &&
      isNone(node->input(1))) {
    return {assumptions_.unknown(node->input(0)->unique(), kIsNone, true),
            asksForNone ? Relation::NonZero : Relation::Zero};
  }
  return {value, Relation::NonZero};
}

std::optional<bool> Facts::assumeNotEmpty(Value* test) {
  Node* node = test->node();
  // The size itself may be computed, as that of diff(offsets) is.
  if (comparison(node) && constantInt(node->input(1)) == 0 &&
      isOp(node->input(0)->node(), "aten::numel") &&
      assume(greater(integer(node->input(0)), number(0)))) {
    return assumptions_.decide(condition(test));
  }
  return assumptions_.assumeNotEmpty(condition(test));
}

std::optional<bool> Facts::holdsValue(Value* optional) {
  if (!isJaggedPermute(optional->node()) || optional->offset() != 2) return std::nullopt;
  const Value* weights = optional->node()->input(3);
  return isNone(weights) || isTensor(weights) ? std::optional(isTensor(weights)) : std::nullopt;
}

std::optional<int64_t> Facts::listLength(Value* list) {
  Node* node = list->node();
  if (const auto part = distrust_.requestContainers ? std::nullopt : partOf(list)) {
    return asNumber(assumptions_.settle(assumptions_.measure(Measure::Kind::Length, *part)));
  }
  return ask(&Rule::length, node, list);
}

}  // namespace recfuse
