// Weights in the form that the kernels read.
#pragma once

#include "ops/rows/cpu/schedule/schedule.h"
#include "ops/rows/ir/binding.h"

namespace recfuse::rows {

at::Tensor makePack(const Pack& pack, SourceValues values);
// The same for packs that are equal, on this instruction set.
std::string keyOf(const Pack& pack);

}  // namespace recfuse::rows
