// Weights in the form that the kernels read.
#pragma once

#include "ops/rows/cpu/schedule/schedule.h"
#include "ops/rows/import/rows_plan.h"
#include "ops/rows/ir/binding.h"

namespace recfuse::rows {

// Undefined for a rounded matrix that is to be multiplied in float32.
at::Tensor makePack(const Pack& pack, const RowsPlan& plan, SourceValues values);
// The same for packs that are equal, on this instruction set.
std::string keyOf(const Pack& pack, SourceValues values);
// Some may be kNone.
std::vector<int> sourcesOf(const Pack& pack);

// It has a row for each input.
at::Tensor packMatrix(const at::Tensor& matrix);

}  // namespace recfuse::rows
