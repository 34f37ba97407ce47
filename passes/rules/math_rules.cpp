// torch's ops that make, copy or compute.
#include <algorithm>

#include "passes/rules/effects.h"

namespace recfuse {
namespace {

bool takesNoTensor(const Call& call) { return std::ranges::none_of(call.node->inputs(), isTensor); }

bool takesTwoNumbers(const Call& call) {
  return takesNoTensor(call) && call.node->inputs().size() == 2;
}

bool dividesNumbers(const Call& call) {
  return takesNoTensor(call) && constantInt(call.input(1)) > 0;
}

// An int does not promote a tensor of numbers.
std::optional<Dtype> dtypeWithInts(const Call& call) {
  const auto isPlainInt = [](const Value* input) { return isInt(input) || isNone(input); };
  const bool keeps =
      isTensor(call.input(0)) && std::ranges::all_of(call.node->inputs().slice(1), isPlainInt) &&
      call.facts.assumeDtype(call.input(0), kIndexDtypes | kFloatDtypes | dtypeBit(c10::kDouble));
  return keeps ? dtypeOfFirst(call) : std::nullopt;
}

std::optional<Dtype> dtypeOfFloats(const Call& call) {
  const auto known = isTensor(call.input(0)) ? call.facts.knownDtype(call.input(0)) : std::nullopt;
  return known && c10::isFloatingType(*known) ? std::optional(Dtype{known}) : std::nullopt;
}

// Nothing promotes floats but wider floats.
std::optional<Dtype> dtypeOfArithmetic(const Call& call) {
  if (call.node->inputs().size() < 2 || !isTensor(call.input(0))) return std::nullopt;
  if (!isTensor(call.input(1))) {
    const bool isReal = call.input(1)->type()->kind() == c10::TypeKind::FloatType;
    return isReal ? dtypeOfFloats(call) : dtypeWithInts(call);
  }
  const auto other = call.facts.knownDtype(call.input(1));
  if (!other) return std::nullopt;
  if (other == call.facts.knownDtype(call.input(0))) return Dtype{other};
  return c10::isIntegralType(*other, true) ? dtypeOfFloats(call) : std::nullopt;
}

std::optional<Dtype> dtypeOfComparison(const Call& /*call*/) { return Dtype{c10::kBool}; }

// It raises for an input of any other.
std::optional<Dtype> dtypeOfWeights(const Call& call) { return call.dtype(1); }

std::optional<Shape> shapeOfCount(const Call& call) {
  const Value* start = call.named("start");
  const bool isPlain = isInt(call.named("end")) && call.named("step") == nullptr &&
                       (start == nullptr || constantInt(start) == 0);
  return call.ranked({isPlain ? call.facts.integer(call.named("end")) : call.unknownSize(0)});
}

std::optional<Shape> shapeOfInterleave(const Call& call) {
  const auto count = constantInt(call.named("repeats"));
  const auto along = count && isGiven(call.named("dim")) ? call.dimension(2) : std::nullopt;
  return along ? std::optional(call.resized(call.shape(0), along,
                                            call.facts.size(call.input(0), *along) * *count))
               : std::nullopt;
}

std::optional<Shape> shapeOfAttention(const Call& call) {
  const Shape queries = call.shape(0);
  const Shape values = call.shape(2);
  const auto rank = queries.knownRank();
  if (rank < 2 || values.rank != queries.rank || call.shape(1).rank != queries.rank)
    return std::nullopt;
  Sizes sizes = queries.sizes;
  for (size_t i = 0; i + 2 < sizes.size(); ++i) {
    if (sizes[i] != values.sizes[i] || sizes[i] != call.shape(1).sizes[i])
      sizes[i] = call.unknownSize(i);
  }
  sizes.back() = values.sizes.back();
  return call.ranked(sizes);
}

std::optional<Shape> shapeOfFirstResult(const Call& call) {
  return call.resultIndex() == 0 ? std::optional(call.shape(0)) : std::nullopt;
}

bool isOneDimensional(const Call& call) { return call.facts.shape(call.result).knownRank() == 1; }

std::optional<Dtype> dtypeIfNamed(const Call& call) {
  return isGiven(call.named("dtype")) ? call.dtypeNamedBy(call.named("dtype")) : std::nullopt;
}

std::optional<Dtype> dtypeOfCast(const Call& call) {
  if (isGiven(call.named("other"))) return call.dtypeNamedBy(call.named("other"));
  return isGiven(call.named("dtype")) ? dtypeIfNamed(call) : dtypeOfFirst(call);
}

bool castKeepsOrder(const Call& call) {
  return !isGiven(call.named("memory_format")) && firstIsContiguous(call);
}

bool onlyCasts(const Call& call) { return call.facts.castTarget(call.node) != nullptr; }

template <size_t Input>
std::optional<Shape> shapeGiven(const Call& call) {
  return call.ofSizes(call.input(Input));
}

template <size_t Input>
bool sizesAreValid(const Call& call) {
  return call.areSizes(call.input(Input));
}

std::optional<Shape> shapeOfSum(const Call& call) {
  const auto keeps = constantBool(call.named("keepdim"));
  const auto dims = keeps ? listElements(call.input(1)) : std::nullopt;
  if (!dims || dims->size() != 1 || !call.shape(0).knownRank()) return std::nullopt;
  const auto along = call.facts.dimension(call.input(0), dims->front());
  return *keeps ? call.resized(call.shape(0), along, number(1))
                : call.without(call.shape(0), along);
}

std::optional<Shape> shapeOfBatchedProduct(const Call& call) {
  return call.ranked({call.facts.size(call.input(0), 0), call.facts.size(call.input(0), 1),
                      call.facts.size(call.input(1), 2)});
}

std::optional<Dtype> dtypeOfSum(const Call& call) {
  if (!isNone(call.node->inputs().back())) return dtypeIfNamed(call);
  const auto summed = call.facts.knownDtype(call.input(0));
  return summed && c10::isIntegralType(*summed, true) ? std::optional(Dtype{c10::kLong})
                                                      : std::nullopt;
}

bool sumsKnownDimensions(const Call& call) {
  if (takesNoTensor(call) || call.node->inputs().size() == 2) return true;
  const auto dims = constantInts(call.input(1));
  if (!dims || dims->size() != 1) return false;
  const int64_t along = dims->front();
  return call.facts.assume(greater(call.shape(0).rank, number(along < 0 ? -(along + 1) : along)));
}

bool scansKnownDimension(const Call& call) { return call.hasDimension(1); }

bool isPlainDiff(const Call& call) { return isNone(call.input(3)) && isNone(call.input(4)); }

bool diffOfOrderZero(Node* node, size_t /*input*/) {
  return constantInt(node->input(1)).value_or(0) == 0;
}

std::optional<Shape> shapeOfDiff(const Call& call) {
  if (constantInt(call.input(1)) != 1 || constantInt(call.input(2)) != -1 || !isPlainDiff(call))
    return std::nullopt;
  call.facts.assumeRank(call.input(0), 1);
  const Shape base = call.shape(0);
  if (base.sizes.empty()) return call.resized(base, {}, {});
  const bool filled = call.facts.assume(greater(base.sizes.back(), number(0)));
  return call.resized(base, std::ssize(base.sizes) - 1,
                      filled ? std::optional(base.sizes.back() - number(1)) : std::nullopt);
}

std::optional<Dtype> dtypeOfDiff(const Call& call) {
  return isPlainDiff(call) ? dtypeOfFirst(call) : std::nullopt;
}

bool diffsIntegers(const Call& call) {
  return call.facts.shape(call.node->output()).knownRank() == 1 &&
         call.facts.assumeDtype(call.input(0), kIndexDtypes);
}

std::optional<Shape> shapeOfGather(const Call& call) {
  return isInt(call.input(1)) ? std::optional(call.shape(2)) : std::nullopt;
}

std::optional<Shape> shapeOfLinear(const Call& call) {
  const Shape base = call.shape(0);
  if (call.shape(1).knownRank() != 2) return std::nullopt;
  if (base.sizes.empty()) return call.resized(base, {}, {});
  return call.resized(base, std::ssize(base.sizes) - 1, call.shape(1).sizes[0]);
}

std::optional<Shape> shapeOfEmbedding(const Call& call) {
  Shape ids = call.shape(1);
  if (!ids.knownRank()) return std::nullopt;
  ids.sizes.push_back(call.facts.size(call.input(0), 1));
  return call.ranked(ids.sizes);
}

std::optional<Shape> shapeOfBags(const Call& call) {
  if (call.resultIndex() != 0) return std::nullopt;
  const auto hasLast = constantBool(call.named("include_last_offset"));
  const LinearSum offsets = call.facts.size(call.input(2), 0);
  return call.ranked({hasLast ? offsets - number(*hasLast ? 1 : 0) : call.unknownSize(0),
                      call.facts.size(call.input(0), 1)});
}

std::optional<Dtype> dtypeOfBags(const Call& call) {
  return call.resultIndex() == 0 ? dtypeOfFirst(call) : std::nullopt;
}

bool updatesStatistics(Node* node, size_t input) {
  const Value* training =
      argument(node, isOp(node, "aten::instance_norm") ? "use_input_stats" : "training");
  return constantBool(training) != false &&
         node->schema().arguments()[input].name().starts_with("running_");
}

// For a vector of weights that one tensor of integers picks from.
Value* placesInVector(const Call& call) {
  const auto table = constantTensor(call.input(0));
  const auto indices = listElements(call.input(1));
  if (!table || table->dim() != 1 || !indices || indices->size() != 1 ||
      !isTensor(indices->front()))
    return nullptr;
  const auto dtype = call.facts.knownDtype(indices->front());
  return dtype == c10::kLong || dtype == c10::kInt ? indices->front() : nullptr;
}

std::optional<Shape> shapeOfIndex(const Call& call) {
  Value* places = placesInVector(call);
  return places != nullptr ? std::optional(call.facts.shape(places)) : std::nullopt;
}

std::optional<Shape> shapeOfSearch(const Call& call) {
  Value* keys = call.named("self");
  return isTensor(keys) ? std::optional(call.facts.shape(keys)) : std::nullopt;
}

std::optional<Dtype> dtypeOfSearch(const Call& call) {
  const auto narrows = constantBool(call.named("out_int32"));
  return narrows ? std::optional(Dtype{*narrows ? c10::kInt : c10::kLong}) : std::nullopt;
}

std::optional<Dtype> dtypeOfChoice(const Call& call) {
  if (call.node->inputs().size() != 3 || !isTensor(call.input(1)) || !isTensor(call.input(2)))
    return std::nullopt;
  const auto known = call.facts.knownDtype(call.input(1));
  const bool agree =
      call.dtype(1) == call.dtype(2) || (known && known == call.facts.knownDtype(call.input(2)));
  return agree ? std::optional(call.dtype(1)) : std::nullopt;
}

std::optional<Shape> shapeOfNumber(const Call& call) {
  return isContainer(call.input(0)->type()) ? std::nullopt : std::optional(call.ranked({}));
}

bool holdsPlainInts(const Call& call) {
  const auto items = listElements(call.input(0));
  return items && std::ranges::all_of(*items, isInt) && !isGiven(call.named("dtype")) &&
         !isGiven(call.named("device")) && constantBool(call.named("requires_grad")) == false;
}

const RuleRows kMathRules{
    // Most of these also take plain numbers, strings or lists.
    {{"aten::Bool", "aten::Float", "aten::__and__", "aten::__or__", "aten::neg"},
     {.traits = kAnyFirstInput, .shape = pointwiseShape, .safe = takesNoTensor}},
    {{"aten::eq", "aten::ge", "aten::le", "aten::lt", "aten::ne"},
     {.traits = kAnyFirstInput,
      .shape = pointwiseShape,
      .dtype = dtypeOfComparison,
      .safe = takesNoTensor}},
    {{"aten::bitwise_not"}, {.shape = pointwiseShape, .dtype = dtypeOfFirst}},
    {{"aten::masked_fill"}, {.shape = pointwiseShape, .dtype = dtypeOfFirst}},
    {{"aten::masked_fill_", "aten::tril", "aten::triu"},
     {.shape = shapeOfFirst, .dtype = dtypeOfFirst}},
    {{"aten::gt"},
     {.traits = kAnyFirstInput,
      .shape = pointwiseShape,
      .dtype = dtypeOfComparison,
      .safe = takesNoTensor,
      .vetted = {"Scalar", "Tensor"}}},
    {{"aten::add", "aten::mul", "aten::sub"},
     {.traits = kAnyFirstInput,
      .shape = pointwiseShape,
      .dtype = dtypeOfArithmetic,
      .safe = takesNoTensor,
      .vetted = {"Scalar", "Tensor"}}},
    {{"aten::div", "aten::floordiv"},
     {.traits = kAnyFirstInput, .shape = pointwiseShape, .safe = dividesNumbers}},
    {{"aten::remainder"},
     {.traits = kAnyFirstInput,
      .shape = pointwiseShape,
      .dtype = dtypeWithInts,
      .safe = dividesNumbers}},
    {{"prim::max", "prim::min"}, {.traits = kAnyFirstInput, .safe = takesTwoNumbers}},
    {{"aten::clamp"},
     {.shape = pointwiseShape,
      .dtype = dtypeWithInts,
      .contiguous = isOneDimensional,
      .vetted = {""}}},
    {{"aten::clamp_max", "aten::clamp_min", "aten::floor_divide", "aten::fmod"},
     {.shape = pointwiseShape, .dtype = dtypeWithInts}},
    {{"aten::relu"},
     {.shape = pointwiseShape,
      .dtype = dtypeOfFirst,
      .contiguous = firstIsContiguous,
      .vetted = {""}}},
    {{"aten::sigmoid", "aten::tanh"},
     {.traits = kStaticRounds, .shape = pointwiseShape, .vetted = {""}}},
    {{"aten::addcdiv", "aten::addcmul", "aten::gelu", "aten::lerp"},
     {.traits = kCancels, .shape = pointwiseShape}},
    {{"aten::gelu_"}, {.traits = kHasPlainForm | kCancels, .shape = pointwiseShape}},
    {{"aten::elu_", "aten::hardsigmoid_", "aten::hardswish_", "aten::hardtanh_",
      "aten::leaky_relu_", "aten::mish_", "aten::relu6_", "aten::relu_", "aten::selu_",
      "aten::silu_"},
     {.traits = kHasPlainForm, .shape = pointwiseShape}},
    {{"aten::exp_", "aten::sigmoid_", "aten::tanh_"},
     {.traits = kHasPlainFormForFloats, .shape = pointwiseShape}},

    {{"aten::to"},
     {.shape = shapeOfFirst,
      .dtype = dtypeOfCast,
      .contiguous = castKeepsOrder,
      .safe = onlyCasts,
      .vetted = {"device", "dtype", "other", "prim_Device"}}},
    {{"aten::type_as"}, {.returns = anyInput, .shape = shapeOfFirst, .dtype = dtypeOfCast}},
    {{"aten::cpu"},
     {.traits = kAsksDevice | kToHost, .shape = shapeOfFirst, .dtype = dtypeOfFirst}},
    {{"aten::cuda"}, {.traits = kAsksDevice | kToGpu}},
    {{"aten::clone"}, {.shape = shapeOfFirst, .dtype = dtypeOfFirst, .vetted = {""}}},
    {{"aten::contiguous"}, {.shape = shapeOfFirst, .dtype = dtypeOfFirst}},
    {{"aten::detach"}, {.shape = shapeOfFirst, .dtype = dtypeOfFirst, .safe = always}},
    {{"aten::pin_memory"}, {.shape = shapeOfFirst, .safe = always}},

    {{"aten::zeros"},
     {.traits = kAnyFirstInput,
      .shape = shapeGiven<0>,
      .dtype = dtypeIfNamed,
      .safe = sizesAreValid<0>}},
    {{"aten::full", "aten::ones"},
     {.traits = kAnyFirstInput, .shape = shapeGiven<0>, .dtype = dtypeIfNamed}},
    {{"aten::arange"}, {.traits = kAnyFirstInput, .shape = shapeOfCount}},
    {{"aten::empty"}, {.traits = kAnyFirstInput, .shape = shapeGiven<0>, .safe = sizesAreValid<0>}},
    {{"aten::new_zeros"},
     {.traits = kMeasures, .shape = shapeGiven<1>, .dtype = dtypeOfCast, .safe = sizesAreValid<1>}},
    {{"aten::tensor"},
     {.traits = kAnyFirstInput,
      .shape = shapeOfNumber,
      .dtype = dtypeIfNamed,
      .safe = holdsPlainInts}},
    {{"aten::empty_like", "aten::full_like", "aten::ones_like", "aten::zeros_like"},
     {.traits = kMeasures, .shape = shapeOfFirst, .dtype = dtypeOfCast}},
    {{"aten::new_empty", "aten::new_full", "aten::new_ones"}, {.traits = kMeasures}},

    {{"aten::sum"},
     {.traits = kWidensIntegers | kAnyFirstInput | kStaticRounds,
      .shape = shapeOfSum,
      .dtype = dtypeOfSum,
      .safe = sumsKnownDimensions,
      .vetted = {"", "dim_IntList"}}},
    {{"aten::cumsum"},
     {.traits = kWidensIntegers,
      .shape = shapeOfFirst,
      .dtype = dtypeOfSum,
      .contiguous = always,
      .safe = scansKnownDimension}},
    {{"aten::diff"},
     {.returns = diffOfOrderZero,
      .shape = shapeOfDiff,
      .dtype = dtypeOfDiff,
      .contiguous = isOneDimensional,
      .safe = diffsIntegers}},
    {{"aten::constant_pad_nd", "aten::index_select", "aten::pad"}, {.dtype = dtypeOfFirst}},
    {{"aten::repeat_interleave"}, {.shape = shapeOfInterleave, .dtype = dtypeOfFirst}},
    {{"aten::gather"}, {.shape = shapeOfGather}},
    {{"aten::bucketize", "aten::searchsorted"}, {.shape = shapeOfSearch, .dtype = dtypeOfSearch}},
    {{"aten::where"},
     {.shape = pointwiseShape, .dtype = dtypeOfChoice, .contiguous = isOneDimensional}},
    {{"aten::item"}, {.vetted = {""}}},
    {{"aten::max"}, {.traits = kRanks, .shape = pointwiseShape, .vetted = {""}}},
    {{"aten::index"},
     {.shape = shapeOfIndex, .dtype = dtypeOfFirst, .vetted = {"Tensor", "Tensor_hacked_twin"}}},
    {{"aten::argmax", "aten::argmin", "aten::argsort", "aten::kthvalue", "aten::median",
      "aten::min", "aten::sort", "aten::topk"},
     {.traits = kRanks, .shape = pointwiseShape}},

    {{"aten::linear"},
     {.traits = kLayer | kStaticRounds | kAutocasts,
      .shape = shapeOfLinear,
      .dtype = dtypeOfWeights,
      .contiguous = always,
      .vetted = {""}}},
    {{"aten::addmm", "aten::matmul", "aten::mm"}, {.traits = kStaticRounds, .vetted = {""}}},
    {{"aten::bmm"}, {.traits = kStaticRounds, .shape = shapeOfBatchedProduct, .vetted = {""}}},
    {{"aten::hardswish", "aten::log_softmax", "aten::prelu"}, {.shape = shapeOfFirst}},
    {{"aten::softmax"}, {.traits = kStaticRounds, .shape = shapeOfFirst, .vetted = {"int"}}},
    {{"aten::layer_norm"},
     {.traits = kNeedsFloats | kAutocasts, .shape = shapeOfFirst, .dtype = dtypeOfFloats}},
    {{"aten::scaled_dot_product_attention"},
     {.traits = kAutocasts, .shape = shapeOfAttention, .dtype = dtypeOfFloats}},
    {{"aten::_native_multi_head_attention", "aten::_transformer_encoder_layer_fwd"},
     {.traits = kAutocasts, .shape = shapeOfFirstResult, .dtype = dtypeOfFloats}},
    {{"aten::batch_norm"},
     {.traits = kNeedsFloats, .writes = updatesStatistics, .shape = shapeOfFirst}},
    {{"aten::mean"}, {.traits = kStaticRounds, .shape = shapeOfSum, .vetted = {"", "dim"}}},
    {{"aten::dropout"}, {.returns = anyInput, .shape = shapeOfFirst}},
    {{"aten::embedding"}, {.shape = shapeOfEmbedding, .dtype = dtypeOfFirst, .contiguous = always}},
    {{"aten::embedding_bag"}, {.shape = shapeOfBags, .dtype = dtypeOfBags, .contiguous = always}},
    // The private ops that ordinary modules use, and that do no more than their schemas say.
    {{"aten::_addmm_activation", "aten::_convolution", "aten::_convolution_mode",
      "aten::_infer_size", "aten::_int_mm", "aten::_log_softmax", "aten::_size_if_not_equal",
      "aten::_softmax", "aten::_to_copy", "aten::_unique2", "aten::_weight_norm"},
     {}},
    {{"aten::batch_norm_gather_stats", "aten::batch_norm_gather_stats_with_counts",
      "aten::batch_norm_update_stats", "aten::cudnn_batch_norm", "aten::instance_norm",
      "aten::miopen_batch_norm", "aten::native_batch_norm"},
     {.writes = updatesStatistics}},
    {{"aten::_no_grad_embedding_renorm_", "aten::_no_grad_fill_", "aten::_no_grad_normal_",
      "aten::_no_grad_uniform_", "aten::_no_grad_zero_"},
     {.writes = firstInput}},
};

}  // namespace
}  // namespace recfuse
