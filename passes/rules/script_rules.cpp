// The language itself: containers, numbers, control flow, and questions about tensors.
#include <algorithm>

#include "passes/rules/effects.h"

namespace recfuse {
namespace {

bool unpacksExactly(const Call& call) {
  Node* node = call.node;
  const bool stable = node->outputs().empty() || unpackedFrom(node->output(0)) != nullptr ||
                      call.facts.assumePresent(node->input());
  return stable && call.facts.listLength(node->input()) == std::ssize(node->outputs());
}

bool itemIsPresent(const Call& call) {
  Value* item = call.node->output();
  return !c10::NoneType::get()->isSubtypeOf(*item->type()) && call.facts.assumePresent(item);
}

bool indexIsInTuple(const Call& call) {
  const int64_t size = std::ssize(call.input(0)->type()->containedTypes());
  const auto index = constantInt(call.input(1));
  return index && *index >= -size && *index < size;
}

Value* branchResult(const Call& call, size_t branch) {
  return call.node->blocks()[branch]->outputs()[call.resultIndex()];
}

std::optional<Shape> shapeOfBranches(const Call& call) {
  const Shape a = call.facts.shape(branchResult(call, 0));
  const Shape b = call.facts.shape(branchResult(call, 1));
  if (a.rank != b.rank) return std::nullopt;
  if (!a.knownRank()) return call.resized(a, {}, {});
  Sizes sizes = a.sizes;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] != b.sizes[i]) sizes[i] = call.unknownSize(i);
  }
  return call.ranked(sizes);
}

std::optional<Dtype> dtypeOfBranches(const Call& call) {
  const Dtype first = call.facts.dtype(branchResult(call, 0));
  return first == call.facts.dtype(branchResult(call, 1)) ? std::optional(first) : std::nullopt;
}

std::optional<int64_t> lengthOfSizes(const Call& call) { return call.shape(0).knownRank(); }

bool sizeExists(const Call& call) {
  return call.node->inputs().size() == 1 || call.hasDimension(1);
}

bool hasLength(const Call& call) {
  return !isTensor(call.input(0)) || call.facts.assume(greater(call.shape(0).rank, number(0)));
}

bool holdsInt(const Call& call) {
  Node* maker = call.input(0)->node();
  return isOp(maker, "prim::NumToTensor") && isInt(maker->input());
}

std::optional<int64_t> lengthOfRows(const Call& call) {
  return asNumber(call.facts.size(call.input(0), 0));
}

bool listsIntegers(const Call& call) {
  Value* self = call.input(0);
  return constantInt(call.input(1)) == 1 && constantInt(call.input(2)) == 0 &&
         call.facts.assumeRank(self, 1) && call.facts.assumeDtype(self, kIndexDtypes) &&
         call.facts.isOnModelDevice(self);
}

const RuleRows kScriptRules{
    {{"prim::Constant", "prim::CreateObject", "prim::DictConstruct", "prim::ListConstruct",
      "prim::TupleConstruct", "prim::TupleUnpack", "prim::Uninitialized", "prim::isinstance"},
     {.traits = kStructural | kAnyFirstInput, .safe = always}},
    {{"prim::TupleIndex"}, {.traits = kStructural | kAnyFirstInput, .safe = indexIsInTuple}},
    {{"aten::_set_item", "aten::_unwrap_optional"}, {}},
    {{"prim::EnumName", "prim::EnumValue", "prim::Loop", "prim::Print", "prim::RaiseException",
      "prim::Return", "prim::TupleSlice", "aten::warn"},
     {.traits = kStructural}},
    {{"prim::If"},
     {.traits = kStructural | kAnyFirstInput,
      .shape = shapeOfBranches,
      .dtype = dtypeOfBranches,
      .safe = always}},
    {{"prim::unchecked_cast"},
     {.traits = kStructural | kView | kAnyFirstInput,
      .shape = shapeOfFirst,
      .dtype = dtypeOfFirst,
      .safe = always}},
    {{"prim::GetAttr"}, {.traits = kStructural | kView | kAnyFirstInput, .safe = always}},
    {{"prim::SetAttr"}, {.traits = kStructural, .writes = firstInput}},
    {{"prim::ListUnpack"},
     {.traits = kStructural | kView | kAnyFirstInput, .safe = unpacksExactly}},
    {{"prim::tolist"},
     {.traits = kStructural, .returns = noInput, .length = lengthOfRows, .safe = listsIntegers}},
    {{"aten::__getitem__"}, {.traits = kView | kAnyFirstInput, .safe = itemIsPresent}},
    {{"aten::__contains__", "aten::__not__", "aten::format", "aten::items", "aten::keys",
      "aten::list", "prim::type"},
     {.traits = kAnyFirstInput, .safe = always}},
    {{"aten::__is__", "aten::__isnot__"},
     {.traits = kReadsLayout | kAnyFirstInput, .safe = always}},
    {{"prim::NumToTensor"}, {.traits = kToHost | kAnyFirstInput, .safe = always}},
    {{"aten::Int"}, {.safe = holdsInt}},

    {{"aten::dim", "aten::numel"}, {.traits = kMeasures, .safe = always, .vetted = {""}}},
    {{"aten::is_floating_point", "prim::dtype", "prim::is_nested", "prim::layout"},
     {.traits = kMeasures, .safe = always}},
    {{"aten::_shape_as_tensor", "aten::element_size", "aten::is_complex", "prim::is_mkldnn",
      "prim::is_quantized", "prim::is_sparse", "prim::shape"},
     {.traits = kMeasures}},
    {{"aten::size"},
     {.traits = kMeasures, .length = lengthOfSizes, .safe = sizeExists, .vetted = {"", "int"}}},
    {{"aten::len"},
     {.traits = kMeasures | kAnyFirstInput, .safe = hasLength, .vetted = {"Tensor"}}},
    {{"prim::device", "prim::is_cpu", "prim::is_cuda", "prim::is_meta"},
     {.traits = kMeasures | kAsksDevice, .safe = always}},
    {{"aten::_autocast_to_full_precision", "aten::_autocast_to_reduced_precision",
      "aten::get_device", "aten::is_pinned"},
     {.traits = kAsksDevice}},
    {{"aten::as_strided", "aten::as_strided_copy", "aten::as_strided_scatter", "aten::hash",
      "aten::is_contiguous", "aten::is_non_overlapping_and_dense", "aten::is_set_to",
      "aten::is_strides_like_format", "aten::resize", "aten::resize_as", "aten::set",
      "aten::slice_inverse", "aten::storage_offset", "aten::stride", "aten::sym_is_contiguous",
      "aten::sym_storage_offset", "aten::sym_stride", "prim::id"},
     {.traits = kReadsLayout}},
    {{"aten::_get_tracing_state", "aten::get_autocast_dtype", "aten::is_autocast_enabled",
      "aten::is_autocast_cpu_enabled", "aten::is_grad_enabled", "prim::TimePoint", "prim::grad",
      "prim::requires_grad"},
     {.traits = kAmbient}},
};

}  // namespace
}  // namespace recfuse
