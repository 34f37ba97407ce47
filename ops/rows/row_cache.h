// The packed weights of a model's row programs.
//
// They hang on an empty tensor, which recfuse::row_cache(weights) makes. That call is one of the
// model's weight steps, so an update of those weights replaces the cache, and no file holds it.
#pragma once

#include "ops/rows/program.h"
#include "ops/rows/row_arguments.h"

namespace recfuse::rows {

// One tensor for each of the program's packs. Null if `cache` is no cache, or the weights do not
// suit the program. `programId` is never used for another program.
const std::vector<at::Tensor>* packsFor(const at::Tensor& cache, const Program& program,
                                        uint64_t programId, const SourceValues& values);

}  // namespace recfuse::rows
