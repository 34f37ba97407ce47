// Dtypes, and the casts between them.
#include <algorithm>
#include <bit>

#include "passes/analysis/facts.h"

namespace recfuse {

Dtype Facts::dtype(Value* tensor) {
  const auto unknown = [&] { return Dtype{std::nullopt, {tensor}}; };
  const auto compute = [&] {
    const auto constant = constantTensor(tensor);
    if (distrust_.autocast && hasTrait(tensor->node(), kAutocasts)) return unknown();
    if (!constant) return askMaker(&Rule::dtype, tensor).value_or(unknown());
    return constant->defined() && isPlanDtype(constant->scalar_type())
               ? Dtype{constant->scalar_type()}
               : unknown();
  };
  return remember(dtypes_, tensor, compute, unknown);
}

std::optional<c10::ScalarType> Facts::knownDtype(Value* tensor) {
  auto [result, like] = dtype(tensor);
  for (Value* root : like) {
    const auto part = partOf(root);
    if (!part || !std::has_single_bit(assumptions_.dtypesOf(*part))) return std::nullopt;
    const auto own = static_cast<c10::ScalarType>(std::countr_zero(assumptions_.dtypesOf(*part)));
    result = c10::promoteTypes(own, result.value_or(own));
  }
  return result;
}

std::optional<c10::ScalarType> Facts::settledDtype(Value* tensor) {
  for (Value* root : dtype(tensor).like) {
    const auto part = partOf(root);
    if (!part) return std::nullopt;
    assumptions_.settleDtype(*part);
  }
  return knownDtype(tensor);
}

bool Facts::assumeDtype(Value* tensor, DtypeSet dtypes) {
  if (const auto known = knownDtype(tensor)) return (dtypeBit(*known) & dtypes) != 0;
  const auto [fixed, like] = dtype(tensor);
  if (fixed && (dtypeBit(*fixed) & dtypes) == 0) return false;
  return std::ranges::all_of(like, [&](Value* root) {
    // Sums of integers are int64, which is known only once their input is known to be integers.
    const Node* node = root->node();
    if (hasTrait(node, kWidensIntegers) && isNone(node->inputs().back())) {
      return (dtypes & dtypeBit(c10::kLong)) != 0 &&
             assumeDtype(root->node()->input(0), kIndexDtypes);
    }
    const auto part = partOf(root);
    return part && assumptions_.assumeDtype(*part, dtypes);
  });
}

// `tensor.dtype in [...]`, which libraries use to check their input.
std::optional<Condition> Facts::dtypeTest(Node* node) {
  const bool testsDtype =
      node->kind() == c10::aten::__contains__ && isOp(node->input(1)->node(), "prim::dtype");
  const auto codes = testsDtype ? constantInts(node->input(0)) : std::nullopt;
  if (!codes) return std::nullopt;
  DtypeSet dtypes = 0;
  for (const int64_t code : *codes) {
    if (code < 0 || code > static_cast<int64_t>(c10::kBFloat16)) return std::nullopt;
    dtypes |= dtypeBit(static_cast<c10::ScalarType>(code));
  }
  Value* tensor = node->input(1)->node()->input();
  if ((dtypes & kIndexDtypes) == kIndexDtypes && assumeDtype(tensor, kIndexDtypes))
    return Condition{number(1), Relation::NonZero};
  if (const auto known = settledDtype(tensor))
    return Condition{number(dtypes & dtypeBit(*known)), Relation::NonZero};
  // All the views of one tensor give the same answer, so the first test settles the others.
  const Dtype source = dtype(tensor);
  constexpr int64_t kFirstAspect = -16;
  if (source.fixed || source.like.size() != 1) return std::nullopt;
  return Condition{assumptions_.unknown(source.like[0]->unique(), kFirstAspect - dtypes, true),
                   Relation::NonZero};
}

// What torch's attention modules ask before they choose a way.
std::optional<bool> Facts::tensorTest(Node* node) {
  if (isOp(node, "aten::is_autocast_enabled") && !distrust_.autocast) return false;
  if (node->inputs().empty() || !std::ranges::all_of(node->inputs(), isTensor)) return std::nullopt;
  Value* first = node->input(0);
  if (isOp(node, "aten::is_floating_point")) {
    const auto known = settledDtype(first);
    return known ? std::optional(c10::isFloatingType(*known)) : std::nullopt;
  }
  // Only dense tensors have a shape.
  if (isOp(node, "prim::is_nested") && shape(first).knownRank() && settledDtype(first))
    return false;
  if (node->kind() != c10::aten::__is__ && node->kind() != c10::aten::__isnot__)
    return std::nullopt;
  const auto [earlier, later] = std::minmax({first, node->input(1)}, [](Value* a, Value* b) {
    return a->node() != b->node() && a->node()->isBefore(b->node());
  });
  Node* maker = later->node();
  bool isNew = maker->kind().is_aten() && isTrusted(maker) && maker != earlier->node();
  // A transpose is another tensor, on the same memory.
  for (size_t i = 0; isNew && !isOp(maker, "aten::transpose") && i < maker->inputs().size(); ++i)
    isNew = !holdsTensor(maker->input(i)->type()) || !mayReturnPartOf(maker, i);
  if (earlier != later && !isNew) return std::nullopt;
  return (earlier == later) == (node->kind() == c10::aten::__is__);
}

bool Facts::haveSameDtype(Value* a, Value* b) {
  if (dtype(a) == dtype(b)) return true;
  const auto first = settledDtype(a);
  return first && first == settledDtype(b);
}

Value* Facts::castTarget(Node* to) {
  if ((!isOp(to, "aten::to") && !isOp(to, "aten::type_as")) ||
      isGiven(argument(to, "memory_format")))
    return nullptr;
  const auto isDefault = [&](const char* name) {
    const Value* value = argument(to, name);
    return !isGiven(value) || constantInt(value) == 0 || constantBool(value) == false;
  };
  if (!isDefault("layout") || !isDefault("pin_memory")) return nullptr;
  Value* other = argument(to, "other");
  Value* place = other != nullptr ? other : argument(to, "device");
  if (isGiven(place) && !(isOnModelDevice(place) && isOnModelDevice(to->input(0)))) return nullptr;
  if (other != nullptr) return other;
  return isGiven(argument(to, "dtype")) ? argument(to, "dtype") : to->input(0);
}

bool Facts::keepsDtype(Node* to) {
  const auto before = knownDtype(to->input(0));
  return dtype(to->input(0)) == dtype(to->output()) ||
         (before && before == knownDtype(to->output()));
}

std::optional<c10::ScalarType> Facts::settledCast(Node* to) {
  return tentatively(
      [&] { return castTarget(to) != nullptr ? settledDtype(to->output()) : std::nullopt; });
}

}  // namespace recfuse
