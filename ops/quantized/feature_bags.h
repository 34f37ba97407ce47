// Finds each feature's bags where the request has them.
#pragma once

#include "ops/quantized/batch_arguments.h"

namespace recfuse {

struct BatchBags {
  std::vector<FeatureBags> features;
  // Of the result.
  int64_t rows = 0;
  // What the features point at once they are pruned.
  std::vector<int64_t> prunedIds;
};

// Empty unless the bags are regular: FBGEMM would neither refuse them nor repair their bounds, and
// no key lies across two parts. The ids are left for the kernel to check.
std::optional<BatchBags> findBags(const TableBatch& batch, const BatchArguments& arguments);

// Replaces the ids by the rows that `map` gives them. False if one is out of its range.
bool pruneIds(const TableBatch& batch, const at::Tensor& map, BatchBags& bags);

}  // namespace recfuse
