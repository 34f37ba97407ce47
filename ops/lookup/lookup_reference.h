// recfuse::pooled_lookup in ATen calls: the unfused chain, with errors that name the feature.
#pragma once

#include "ops/core/tensors.h"
#include "ops/lookup/lookup_plan.h"

namespace recfuse {

// A tensor for each feature, followed by the inputs that are not bags. Without `withData`, only
// the shapes are right.
std::vector<at::Tensor> poolEachFeature(const LookupPlan& plan, TensorSpan tables,
                                        TensorSpan inputs, bool withData);

}  // namespace recfuse
