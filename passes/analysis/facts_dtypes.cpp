// Dtypes. Matrix products have no rule here, since autocast changes what they return.
#include <algorithm>
#include <bit>

#include "ops/offsets/scan_plan.h"
#include "passes/analysis/facts.h"

namespace recfuse {
namespace {

// The index of the input whose dtype the value has.
std::optional<size_t> dtypeSource(const Node* node, size_t output) {
  static const Names kKeepers{"aten::chunk",
                              "aten::clone",
                              "aten::contiguous",
                              "aten::constant_pad_nd",
                              "aten::cpu",
                              "aten::detach",
                              "aten::embedding",
                              "aten::expand",
                              "aten::flatten",
                              "aten::index_select",
                              "aten::narrow",
                              "aten::pad",
                              "aten::relu",
                              "aten::repeat",
                              "aten::reshape",
                              "aten::select",
                              "aten::slice",
                              "aten::squeeze",
                              "aten::t",
                              "aten::tile",
                              "aten::transpose",
                              "aten::unbind",
                              "aten::unsqueeze",
                              "fb::clip_ranges",
                              "fb::lengths_to_offsets"};
  const std::string_view name = nameOf(node);
  const bool keeps = kKeepers.contains(name) || isSplit(node) || isFbgemmScan(node) ||
                     isPooledPermute(node) || (name == "aten::view" && !isInt(node->input(1))) ||
                     (name == "aten::embedding_bag" && output == 0) ||
                     (name == "aten::diff" && isNone(node->input(3)) && isNone(node->input(4)));
  if (keeps) return 0;
  if (name == "aten::type_as") return 1;
  if (name == "fb::gather_ranges") return output;
  return isJaggedPermute(node) ? std::optional(output + 1) : std::nullopt;
}

bool isIntegerArithmetic(Node* node) {
  static const Names kOps{"aten::add",       "aten::clamp",        "aten::clamp_max",
                          "aten::clamp_min", "aten::floor_divide", "aten::fmod",
                          "aten::mul",       "aten::remainder",    "aten::sub"};
  return kOps.contains(nameOf(node)) && isTensor(node->input(0)) &&
         std::ranges::all_of(node->inputs().slice(1),
                             [](const Value* input) { return isInt(input) || isNone(input); });
}

std::optional<c10::ScalarType> tableBatchedDtype(Node* node) {
  // FBGEMM's SparseType.
  switch (constantInt(argument(node, "output_dtype")).value_or(-1)) {
    case 0: return c10::kFloat;
    case 1: return c10::kHalf;
    case 5: return c10::kBFloat16;
    default: return std::nullopt;
  }
}

}  // namespace

std::optional<Facts::Dtype> Facts::dtypeNamedBy(Value* value) {
  if (isTensor(value)) return dtype(value);
  if (isOp(value->node(), "prim::dtype")) return dtype(value->node()->input());
  const int64_t code = constantInt(value).value_or(-1);
  if (code < 0 || code > static_cast<int64_t>(c10::kBFloat16) ||
      !isPlanDtype(static_cast<c10::ScalarType>(code)))
    return std::nullopt;
  return Dtype{static_cast<c10::ScalarType>(code), {}};
}

std::optional<Facts::Dtype> Facts::computeDtype(Value* tensor) {
  if (const auto constant = constantTensor(tensor)) {
    return constant->defined() && isPlanDtype(constant->scalar_type())
               ? std::optional(Dtype{constant->scalar_type(), {}})
               : std::nullopt;
  }
  Node* node = unpackedFrom(tensor) != nullptr ? unpackedFrom(tensor) : tensor->node();
  if (const auto source = dtypeSource(node, tensor->offset());
      source && isTensor(node->input(*source))) {
    return dtype(node->input(*source));
  }
  if (node->kind() == c10::prim::unchecked_cast) return dtype(node->input());
  if (node->kind() == c10::prim::If && node == tensor->node()) {
    const Dtype first = dtype(node->blocks()[0]->outputs()[tensor->offset()]);
    return first == dtype(node->blocks()[1]->outputs()[tensor->offset()]) ? std::optional(first)
                                                                          : std::nullopt;
  }
  if (isOp(node, "recfuse::offsets_1")) {
    const ScanSpec scan = planOf<OffsetsPlan>(node).scans[0];
    const auto cast = scan.castAfter ? scan.castAfter : scan.castBefore;
    return cast ? Dtype{cast, {}} : dtype(node->input(1)->node()->input(0));
  }
  // Its lengths and values come from the lists after its plan and its order.
  const bool permutes =
      nameOf(node).starts_with("recfuse::permute_jagged_") && tensor->offset() < 2;
  if (isCat(node) || isOp(node, "fbgemm::permute_multi_embedding") || permutes) {
    const auto pieces = listElements(node->input(permutes ? 2 + tensor->offset() : 0));
    if (!pieces || pieces->empty()) return std::nullopt;
    Dtype all;
    for (Value* piece : *pieces) {
      const Dtype each = dtype(piece);
      if (each.fixed) all.fixed = c10::promoteTypes(*each.fixed, all.fixed.value_or(*each.fixed));
      all.like.insert(all.like.end(), each.like.begin(), each.like.end());
    }
    std::ranges::sort(all.like, {}, &Value::unique);
    all.like.erase(std::unique(all.like.begin(), all.like.end()), all.like.end());
    return all;
  }
  if (isTableBatchedLookup(node)) {
    const auto fixed = tableBatchedDtype(node);
    return fixed ? std::optional(Dtype{fixed, {}}) : std::nullopt;
  }
  if (isIntegerArithmetic(node)) {
    const bool numeric =
        assumeDtype(node->input(0), kIndexDtypes | kFloatDtypes | dtypeBit(c10::kDouble));
    return numeric ? std::optional(dtype(node->input(0))) : std::nullopt;
  }
  const bool sums = isOp(node, "aten::sum") || isOp(node, "aten::cumsum");
  const bool casts = isOp(node, "aten::to") || isOp(node, "aten::new_zeros");
  if (!sums && !casts && !isOp(node, "aten::zeros")) return std::nullopt;
  for (const char* name : {"other", "dtype"}) {
    if (isGiven(argument(node, name))) return dtypeNamedBy(argument(node, name));
  }
  return casts ? std::optional(dtype(node->input(0))) : std::nullopt;
}

Facts::Dtype Facts::dtype(Value* tensor) {
  const auto unknown = [&] { return Dtype{std::nullopt, {tensor}}; };
  return remember(
      dtypes_, tensor, [&] { return computeDtype(tensor).value_or(unknown()); }, unknown);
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
    if ((isOp(node, "aten::sum") || isOp(node, "aten::cumsum")) && isNone(node->inputs().back())) {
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
  return castTarget(to) != nullptr ? settledDtype(to->output()) : std::nullopt;
}

}  // namespace recfuse
