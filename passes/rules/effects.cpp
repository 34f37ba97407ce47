#include "passes/rules/effects.h"

#include <algorithm>

namespace recfuse {
namespace {

// These have no schema, and only build or take apart their inputs.
const Names kStructural{"prim::Constant",
                        "prim::CreateObject",
                        "prim::DictConstruct",
                        "prim::EnumName",
                        "prim::EnumValue",
                        "prim::GetAttr",
                        "prim::If",
                        "prim::ListConstruct",
                        "prim::ListUnpack",
                        "prim::Loop",
                        "prim::Return",
                        "prim::SetAttr",
                        "prim::TupleConstruct",
                        "prim::TupleIndex",
                        "prim::TupleSlice",
                        "prim::TupleUnpack",
                        "prim::Uninitialized",
                        "prim::isinstance",
                        "prim::tolist",
                        "prim::unchecked_cast",
                        "prim::Print",
                        "prim::RaiseException",
                        "aten::warn"};

// These may return an input, though their schemas do not say so.
const Names kHiddenViews{"aten::_unsafe_view",
                         "aten::alpha_dropout",
                         "aten::atleast_1d",
                         "aten::atleast_2d",
                         "aten::atleast_3d",
                         "aten::broadcast_tensors",
                         "aten::cartesian_prod",
                         "aten::conj_physical",
                         "aten::dequantize",
                         "aten::dropout",
                         "aten::einsum",
                         "aten::feature_alpha_dropout",
                         "aten::feature_dropout",
                         "aten::meshgrid",
                         "aten::sum_to_size",
                         "aten::to_dense",
                         "aten::type_as",
                         "aten::unsafe_chunk",
                         "aten::unsafe_split",
                         "aten::unsafe_split_with_sizes",
                         "prim::data"};

// Outside aten, any op may return an input unless it is one of these.
const Names kFreshResults{"fb::clip_ranges",
                          "fb::gather_ranges",
                          "fb::lengths_to_offsets",
                          "fbgemm::asynchronous_complete_cumsum",
                          "fbgemm::asynchronous_exclusive_cumsum",
                          "fbgemm::asynchronous_inclusive_cumsum",
                          "fbgemm::int_nbit_split_embedding_codegen_lookup_function",
                          "fbgemm::kt_regroup_arguments",
                          "fbgemm::permute_1D_sparse_data",
                          "fbgemm::permute_2D_sparse_data",
                          "fbgemm::permute_multi_embedding",
                          "fbgemm::permute_sparse_data",
                          "fbgemm::regroup_keyed_tensor",
                          "fbgemm::segment_sum_csr"};

const Names kUpdatesStatistics{"aten::batch_norm", "aten::instance_norm",
                               "aten::native_batch_norm"};

const Names kReshaping{"aten::as_strided_", "aten::resize_",   "aten::resize_as_",
                       "aten::set_",        "aten::set_data",  "aten::squeeze_",
                       "aten::swapaxes_",   "aten::swapdims_", "aten::t_",
                       "aten::transpose_",  "aten::unsqueeze_"};

const Names kLayoutQueries{"aten::__is__",         "aten::__isnot__",     "aten::as_strided",
                           "aten::hash",           "aten::is_contiguous", "aten::is_set_to",
                           "aten::storage_offset", "aten::stride",        "prim::id"};

// These read the state of the process.
const Names kAmbient{
    "aten::get_autocast_dtype", "aten::is_autocast_enabled", "aten::is_autocast_cpu_enabled",
    "aten::is_grad_enabled",    "prim::TimePoint",           "prim::grad",
    "prim::requires_grad"};

bool isFused(const Node* node) {
  return nameOf(node).starts_with("recfuse::") && !isOp(node, "recfuse::call_method");
}

const c10::AliasInfo* aliasInfoOf(const Node* node, size_t input) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  return schema != nullptr && input < schema->arguments().size()
             ? schema->arguments()[input].alias_info()
             : nullptr;
}

bool updatesStatistics(Node* node, size_t input) {
  if (!kUpdatesStatistics.contains(nameOf(node))) return false;
  const Value* training =
      argument(node, isOp(node, "aten::instance_norm") ? "use_input_stats" : "training");
  return constantBool(training) != false &&
         node->schema().arguments()[input].name().starts_with("running_");
}

}  // namespace

bool isTrusted(const Node* node) {
  const std::string_view name = nameOf(node);
  if (kStructural.contains(name) || kFreshResults.contains(name) || isFused(node)) return true;
  const jit::Operator* op = node->maybeOperator();
  return op != nullptr && op->aliasAnalysisKind() != c10::AliasAnalysisKind::CONSERVATIVE &&
         (node->kind().is_aten() || node->kind().is_prim() || name.starts_with("fbgemm::") ||
          name.starts_with("quantized::")) &&
         (node->kind().is_aten() || !node->hasSideEffects());
}

bool writesTo(Node* node, size_t input) {
  if (node->kind() == c10::prim::SetAttr) return input == 0;
  if (!isTrusted(node)) return true;
  const c10::AliasInfo* info = aliasInfoOf(node, input);
  if (info == nullptr)
    return updatesStatistics(node, input) ||
           (input == 0 && nameOf(node).starts_with("aten::_no_grad_"));
  return info->isWrite() || std::ranges::any_of(info->containedTypes(), &c10::AliasInfo::isWrite);
}

bool reshapes(Node* node, size_t input) {
  const c10::AliasInfo* info = aliasInfoOf(node, input);
  if (info == nullptr || !info->isWrite() || !holdsTensor(node->input(input)->type())) return false;
  if (!node->kind().is_aten()) return !isOp(node, "fbgemm::bounds_check_indices");
  return kReshaping.contains(nameOf(node)) || node->schema().arguments()[input].kwarg_only();
}

bool mayReturnPartOf(Node* node, size_t input) {
  const std::string_view name = nameOf(node);
  if (kFreshResults.contains(name) || (isFused(node) && name != "recfuse::dict_values") ||
      name == "prim::tolist")
    return false;
  if (name.starts_with("fbgemm::permute_") && name.find("pooled_embs") != std::string_view::npos)
    return input == 0;
  if (name == "aten::diff") return constantInt(node->input(1)).value_or(0) == 0;
  if (!node->kind().is_aten() || kHiddenViews.contains(name) || aliasInfoOf(node, input) != nullptr)
    return true;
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
  if (schema == nullptr || kStructural.contains(nameOf(node)) || writesTo(node, input) ||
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
  return kLayoutQueries.contains(nameOf(node)) && !testsForNone;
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
         !readsLayout(node) && !kAmbient.contains(nameOf(node)) && !node->isNondeterministic();
}

}  // namespace recfuse
