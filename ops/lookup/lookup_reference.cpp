#include "ops/lookup/lookup_reference.h"

#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_bag.h>

#include "ops/lookup/lookup_bags.h"
#include "ops/offsets/offsets.h"

namespace recfuse {
namespace {

// An entry for each key.
struct KeyBags {
  std::vector<at::Tensor> ids;
  std::vector<at::Tensor> offsets;
  std::vector<at::Tensor> weights;
};

KeyBags unpackBags(const BagSource& source, TensorSpan inputs, bool withData) {
  KeyBags bags{{inputs[0]},
               {at::Tensor()},
               {source.weighted ? inputs[source.weightsInput()] : at::Tensor()}};
  if (source.bounds == Bounds::OnePerBag) return bags;
  const at::Tensor& bounds = inputs[1];
  bags.offsets[0] = source.bounds == Bounds::Lengths ? scanReference(source.scan, bounds) : bounds;
  if (source.packedKeys == 0) return bags;

  TORCH_CHECK(bounds.dim() == 2 && bounds.sym_size(0) == static_cast<int64_t>(source.packedKeys) &&
                  c10::isIntegralType(bounds.scalar_type(), true),
              "recfuse::pooled_lookup: the lengths must be integers in ", source.packedKeys,
              " rows, but are ", bounds.dtype(), " of shape ", bounds.sym_sizes());
  bags.offsets = bags.offsets[0].unbind();
  if (!withData) return bags;
  const at::Tensor sums = source.sized ? inputs[source.sizesInput()] : bounds.sum(1).cpu();
  TORCH_CHECK(areKeySizes(sums, source), "recfuse::pooled_lookup: the sizes must be ",
              source.packedKeys, " int64 numbers on the CPU");
  const c10::IntArrayRef sizes(sums.const_data_ptr<int64_t>(), source.packedKeys);
  const auto total = sums.sum().item<int64_t>();
  TORCH_CHECK(inputs[0].dim() > 0 && total == inputs[0].size(0),
              "recfuse::pooled_lookup: the lengths sum to ", total, ", but the ids have shape ",
              inputs[0].sizes());
  bags.ids = inputs[0].split_with_sizes(sizes);
  if (source.weighted) bags.weights = bags.weights[0].split_with_sizes(sizes);
  return bags;
}

bool includesLastOffset(const BagSource& source) {
  return source.bounds == Bounds::Offsets ||
         (source.bounds == Bounds::Lengths && source.scan.kind == ScanKind::Complete);
}

at::Tensor poolFeature(const LookupFeature& feature, const BagSource& source, const KeyBags& bags,
                       const at::Tensor& table) {
  const at::Tensor& ids = bags.ids[feature.key];
  if (source.bounds == Bounds::OnePerBag) return at::embedding(table, ids);
  const at::Tensor& offsets = bags.offsets[feature.key];
  // aten::embedding_bag checks only the first and the last offset before it reads.
  TORCH_CHECK(!offsets.lt(0).logical_or(offsets.gt(ids.numel())).any().item<bool>(),
              "the lengths or offsets reach outside the ", ids.numel(), " ids");
  TORCH_CHECK(offsets.dim() != 1 || offsets.numel() < 2 || !offsets.diff().lt(0).any().item<bool>(),
              "a length is negative, or the offsets decrease");
  const auto weights = feature.weighted ? std::optional(bags.weights[feature.key]) : std::nullopt;
  return std::get<0>(at::embedding_bag(table, ids, offsets, false, feature.mean ? 1 : 0, false,
                                       weights, includesLastOffset(source)));
}

at::Tensor describeFeature(const LookupFeature& feature, const BagSource& source,
                           const KeyBags& bags, const at::Tensor& table) {
  const c10::SymInt rows =
      source.bounds == Bounds::OnePerBag
          ? bags.ids[0].sym_size(0)
          : bags.offsets[feature.key].sym_size(0) - (includesLastOffset(source) ? 1 : 0);
  return table.new_empty_symint({rows, table.sym_size(1)});
}

}  // namespace

std::vector<at::Tensor> poolEachFeature(const LookupPlan& plan, TensorSpan tables,
                                        TensorSpan inputs, bool withData) {
  std::vector<KeyBags> bags;
  for (const BagSource& source : plan.bags) {
    TORCH_CHECK(inputs.size() >= source.inputCount(),
                "recfuse::pooled_lookup: too few inputs for the plan");
    bags.push_back(unpackBags(source, inputs, withData));
    inputs = inputs.from(source.inputCount());
  }
  std::vector<at::Tensor> pooled;
  for (const LookupFeature& feature : plan.features) {
    TORCH_CHECK(feature.table < tables.size(),
                "recfuse::pooled_lookup: too few tables for the plan");
    try {
      pooled.push_back((withData ? poolFeature : describeFeature)(
          feature, plan.bags[feature.bags], bags[feature.bags], tables[feature.table]));
    } catch (const c10::Error& error) {
      TORCH_CHECK(false, "recfuse::pooled_lookup: feature '", feature.name, "': ", error.msg());
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) pooled.push_back(inputs[i]);
  return pooled;
}

}  // namespace recfuse
