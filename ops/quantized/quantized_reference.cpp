#include "ops/quantized/quantized_reference.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "ops/core/op_family.h"
#include "ops/jagged/joined_tensor.h"
#include "ops/offsets/scan_reference.h"

namespace recfuse {
namespace {

// By name, so that a release of FBGEMM with more parameters fills in its defaults.
torch::jit::Stack callFbgemm(const char* name, torch::jit::Stack stack,
                             const torch::jit::Kwargs& named = {}) {
  const auto op = c10::Dispatcher::singleton().findSchema({name, ""});
  TORCH_CHECK(op, "recfuse::quantized_lookup: this request needs ", name,
              ", and FBGEMM is not loaded");
  op->schema().checkAndNormalizeInputs<c10::Type>(stack, named);
  op->callBoxed(stack);
  return stack;
}

at::Tensor tensorOfNumbers(const std::vector<int64_t>& numbers, c10::ScalarType dtype) {
  return at::tensor(numbers, c10::kLong).to(dtype);
}

struct JoinedBags {
  at::Tensor ids;
  at::Tensor bounds;
  c10::IValue weights;
};

at::Tensor joinTiled(const TableBatch& batch, const BatchArguments& arguments, TensorSpan parts) {
  if (batch.tiled.empty()) return join(parts);
  std::vector<at::Tensor> all = parts.vec();
  for (size_t i = 0; i < all.size(); ++i) {
    if (batch.tiled[i]) all[i] = all[i].tile({*arguments.size});
  }
  return at::cat(all);
}

JoinedBags joinBags(const TableBatch& batch, const BatchArguments& arguments) {
  if (!batch.permute) {
    return {joinTiled(batch, arguments, arguments.ids),
            joinTiled(batch, arguments, arguments.bounds),
            arguments.weights.empty() ? c10::IValue() : join(arguments.weights)};
  }
  const torch::jit::Stack stack{tensorOfNumbers(batch.order, c10::kInt), arguments.bounds.vec(),
                                arguments.ids.vec(), arguments.weights.vec(), arguments.size};
  const auto results = OpFamily::named("permute_jagged")
                           .kernel(encodePlan(*batch.permute))
                           ->runToList(Arguments(stack));
  return {results[1], results[0],
          batch.permute->weighted ? c10::IValue(results[2]) : c10::IValue()};
}

at::Tensor poolWithFbgemm(const TableBatch& batch, const at::Tensor& rows, const JoinedBags& bags) {
  constexpr int64_t kOnHost = 3;
  std::vector<int64_t> starts;
  std::vector<int64_t> types;
  std::vector<int64_t> columns{0};
  for (const QuantizedFeature& feature : batch.features) {
    starts.push_back(feature.start);
    types.push_back(fbgemmNumberOf(feature.rowType));
    columns.push_back(columns.back() + feature.width);
  }
  // The CPU reads the widest of each row type only as the width of a sequence.
  const int64_t widest = batch.features[0].width;
  const int64_t sparseType =
      std::ranges::find(kResultTypes, batch.dtype, &std::pair<c10::ScalarType, int64_t>::first)
          ->second;
  return callFbgemm("fbgemm::int_nbit_split_embedding_codegen_lookup_function",
                    {rows, rows.new_empty({0}),
                     tensorOfNumbers(std::vector(starts.size(), kOnHost), c10::kInt),
                     tensorOfNumbers(starts, c10::kLong), tensorOfNumbers(types, c10::kByte),
                     tensorOfNumbers(columns, c10::kInt), columns.back(), widest, widest, widest,
                     widest, widest, bags.ids, bags.bounds, fbgemmNumberOf(batch.pooling),
                     bags.weights, sparseType},
                    {{"row_alignment", batch.rowAlignment}})[0]
      .toTensor();
}

}  // namespace

at::Tensor lookUpWithFbgemm(const TableBatch& batch, const BatchArguments& arguments) {
  JoinedBags bags = joinBags(batch, arguments);
  if (batch.scan) bags.bounds = scanReference(*batch.scan, bags.bounds);
  TensorSpan warnings = arguments.warnings;
  const auto run = [&](const std::optional<BoundsCheck>& check) {
    if (!check) return;
    callFbgemm("fbgemm::bounds_check_indices",
               {tensorOfNumbers(check->rows, c10::kLong), bags.ids, bags.bounds, check->mode,
                warnings.take(1)[0], check->seesWeights ? bags.weights : c10::IValue()});
  };
  run(batch.checkBeforePruning);
  if (batch.pruning != Pruning::None) {
    const char* name = batch.pruning == Pruning::Array ? "fbgemm::pruned_array_lookup"
                                                       : "fbgemm::pruned_hashmap_lookup";
    bags.ids = callFbgemm(name, {bags.ids, bags.bounds, arguments.tables[1],
                                 tensorOfNumbers(batch.mapStarts, c10::kLong)})[0]
                   .toTensor();
  }
  run(batch.check);
  return poolWithFbgemm(batch, arguments.tables[0], bags);
}

bool rowsDependOnData(const TableBatch& batch) {
  return batch.pooling == Pooling::None && batch.permute && !batch.sized &&
         !batch.permute->sizeIsInputSize;
}

at::Tensor outlineBatch(const TableBatch& batch, const BatchArguments& arguments) {
  const at::Tensor bounds = joinTiled(batch, arguments, arguments.bounds);
  c10::SymInt rows = 0;
  if (batch.pooling == Pooling::None) {
    if (!rowsDependOnData(batch))
      rows = arguments.size ? *arguments.size : join(arguments.ids).sym_numel();
  } else if (batch.permute) {
    rows = batch.permute->keys > 0 ? bounds.sym_numel() / batch.permute->keys : bounds.sym_size(1);
  } else {
    rows = (bounds.sym_numel() - (batch.scan ? 0 : 1)) / std::ssize(batch.features);
  }
  return bounds.new_empty_symint({rows, batch.width()}, batch.dtype);
}

}  // namespace recfuse
