// Reads the constant arguments of FBGEMM's table-batched lookup: where its rows are, and their
// types.
#pragma once

#include "ops/quantized/quantized_plan.h"
#include "passes/specializer/recipes.h"

namespace recfuse {

// Says what the kernel does not cover.
struct UnknownLayout : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Fills in the features, alignment and pooling.
void readFeatures(Node* lookup, Recipes& recipes, TableBatch& batch);
// The dtype too, if the kernel covers the call. Returns the tensor that holds the rows.
Value* readTableLayout(Node* lookup, Recipes& recipes, TableBatch& batch);

}  // namespace recfuse
