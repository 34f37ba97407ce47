// FBGEMM's ops and the fb:: ops. Their schemas leave out some writes and views, so only those
// listed here are trusted.
#include <algorithm>

#include "ops/quantized/quantized_plan.h"
#include "passes/rules/effects.h"

namespace recfuse {
namespace {

std::optional<Shape> shapeOfCompleteScan(const Call& call) {
  const Shape base = call.shape(0);
  if (base.sizes.empty()) return call.resized(base, {}, {});
  return call.resized(base, std::ssize(base.sizes) - 1, base.sizes.back() + number(1));
}

bool scansIntegers(const Call& call) {
  return call.facts.assumeDtype(call.input(0), kIndexDtypes) &&
         (call.shape(0).knownRank() == 2 || call.facts.assumeRank(call.input(0), 1));
}

std::optional<Shape> shapeOfRange(const Call& call) { return call.ranked({call.integer(1)}); }

// The results are lengths, values and weights, as the inputs after the order.
template <bool ByRows>
std::optional<Shape> shapeOfJaggedPermute(const Call& call) {
  if (call.resultIndex() == 2 && call.shape(3).knownRank() != 1) return std::nullopt;
  if (call.resultIndex() > 0) return call.ranked({call.unknownSize(0)});
  Sizes sizes{call.shape(0).numel};
  if (ByRows) sizes.push_back(call.facts.size(call.input(1), 1));
  return call.ranked(sizes);
}

template <size_t Shift>
std::optional<Dtype> dtypeOfMatchingInput(const Call& call) {
  const size_t input = call.resultIndex() + Shift;
  return isTensor(call.input(input)) ? std::optional(call.dtype(input)) : std::nullopt;
}

std::optional<Shape> shapeOfPooledPermute(const Call& call) {
  return call.resized(call.shape(0), 1, {});
}

std::optional<Shape> shapeOfGroup(const Call& call) {
  const auto inputs = listElements(call.input(0));
  const auto widths = listElements(call.node->inputs().back());
  if (!inputs || inputs->empty() || !widths || call.resultIndex() >= widths->size())
    return std::nullopt;
  return call.ranked(
      {call.facts.size(inputs->front(), 0), call.facts.integer((*widths)[call.resultIndex()])});
}

std::optional<Dtype> dtypeOfGroup(const Call& call) {
  const auto inputs = listElements(call.input(0));
  return inputs && !inputs->empty() ? std::optional(call.promoted(*inputs)) : std::nullopt;
}

std::optional<int64_t> countOfGroups(const Call& call) {
  Node* planner = call.node->inputs().back()->node();
  return lengthAt(
      call, (isOp(planner, "fbgemm::kt_regroup_arguments") ? planner : call.node)->inputs().back());
}

std::optional<Dtype> dtypeOfTableBatched(const Call& call) {
  const auto dtype = dtypeOfSparseType(constantInt(call.named("output_dtype")).value_or(-1));
  return dtype ? std::optional(Dtype{dtype}) : std::nullopt;
}

std::optional<Shape> shapeOfTableBatched(const Call& call) {
  constexpr int64_t kMean = 1;
  const auto mode = constantInt(call.named("pooling_mode"));
  const auto tables = asNumber(call.facts.shape(call.named("D_offsets")).numel - number(1));
  // A quantized result, whose dtype has no rule, has extra columns.
  if (!mode || *mode > kMean || !dtypeOfTableBatched(call) || tables.value_or(0) <= 0)
    return std::nullopt;
  const LinearSum bags = call.facts.size(call.named("offsets"), 0) - number(1);
  // With no offsets at all, FBGEMM rounds up to no rows.
  const bool roundsDown = call.facts.assume(atLeast(bags, number(0)));
  return call.ranked(
      {roundsDown ? call.facts.quotient(bags, tables.value_or(1)) : call.unknownSize(0),
       call.facts.integer(call.named("total_D"))});
}

std::optional<Shape> shapeOfPadded(const Call& call) {
  const auto offsets = listElements(call.input(1));
  const auto lengths = listElements(call.input(2));
  if (!offsets || !lengths || offsets->size() != 1 || lengths->size() != 1 ||
      call.shape(0).knownRank() != 2)
    return std::nullopt;
  return call.ranked({call.facts.shape(offsets->front()).numel - number(1),
                      call.facts.integer(lengths->front()), call.shape(0).sizes[1]});
}

const RuleRows kFbgemmRules{
    {{"fbgemm::jagged_to_padded_dense"}, {.shape = shapeOfPadded, .dtype = dtypeOfFirst}},
    {{"fbgemm::asynchronous_complete_cumsum"},
     {.returns = noInput,
      .shape = shapeOfCompleteScan,
      .dtype = dtypeOfFirst,
      .contiguous = always,
      .safe = scansIntegers}},
    {{"fbgemm::asynchronous_exclusive_cumsum", "fbgemm::asynchronous_inclusive_cumsum"},
     {.returns = noInput,
      .shape = shapeOfFirst,
      .dtype = dtypeOfFirst,
      .contiguous = always,
      .safe = scansIntegers}},
    {{"fbgemm::offsets_range"}, {.shape = shapeOfRange}},
    {{"fb::clip_ranges", "fb::lengths_to_offsets"}, {.returns = noInput, .dtype = dtypeOfFirst}},
    {{"fb::gather_ranges"}, {.returns = noInput, .dtype = dtypeOfMatchingInput<0>}},

    {{"fbgemm::permute_1D_sparse_data"},
     {.returns = noInput,
      .shape = shapeOfJaggedPermute<false>,
      .dtype = dtypeOfMatchingInput<1>,
      .contiguous = always}},
    {{"fbgemm::permute_2D_sparse_data", "fbgemm::permute_sparse_data"},
     {.returns = noInput,
      .shape = shapeOfJaggedPermute<true>,
      .dtype = dtypeOfMatchingInput<1>,
      .contiguous = always}},

    // They hand an empty input back.
    {{"fbgemm::permute_duplicate_pooled_embs", "fbgemm::permute_duplicate_pooled_embs_auto_grad",
      "fbgemm::permute_duplicate_pooled_embs_auto_grad_split",
      "fbgemm::permute_duplicate_pooled_embs_split", "fbgemm::permute_pooled_embs",
      "fbgemm::permute_pooled_embs_auto_grad", "fbgemm::permute_pooled_embs_auto_grad_split",
      "fbgemm::permute_pooled_embs_split"},
     {.returns = firstInput, .shape = shapeOfPooledPermute, .dtype = dtypeOfFirst}},
    {{"fbgemm::permute_multi_embedding"},
     {.traits = kAnyFirstInput,
      .returns = noInput,
      .shape = shapeOfGroup,
      .dtype = dtypeOfGroup,
      .contiguous = always,
      .length = countOfGroups}},
    {{"fbgemm::regroup_keyed_tensor"},
     {.traits = kAnyFirstInput, .returns = noInput, .length = countOfGroups}},

    {{"fbgemm::bounds_check_indices"}, {.traits = kRepairs}},
    {{"fbgemm::int_nbit_split_embedding_codegen_lookup_function"},
     {.returns = noInput,
      .shape = shapeOfTableBatched,
      .dtype = dtypeOfTableBatched,
      .contiguous = always}},

    {{"fbgemm::kt_regroup_arguments", "fbgemm::pruned_array_lookup",
      "fbgemm::pruned_hashmap_lookup", "fbgemm::segment_sum_csr"},
     {.returns = noInput}},
    // The other ops of TorchRec's inference code that write to no input.
    {{"fbgemm::all_to_one_device", "fbgemm::batch_index_select_dim0",
      "fbgemm::block_bucketize_sparse_features",
      "fbgemm::block_bucketize_sparse_features_inference", "fbgemm::dense_to_jagged",
      "fbgemm::expand_into_jagged_permute", "fbgemm::group_index_select_dim0",
      "fbgemm::invert_permute", "fbgemm::jagged_1d_to_dense", "fbgemm::jagged_2d_to_dense",
      "fbgemm::jagged_dense_elementwise_add_jagged_output", "fbgemm::jagged_index_select",
      "fbgemm::jagged_index_select_2d_forward_v2", "fbgemm::keyed_jagged_index_select_dim1",
      "fbgemm::merge_pooled_embeddings", "fbgemm::permute_2D_sparse_data_input1D",
      "fbgemm::sum_reduce_to_one"},
     {}},
};

}  // namespace
}  // namespace recfuse
