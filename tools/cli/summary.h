// What optimize says last: what was fused, and what that gained.
#pragma once

#include "tools/inspect/profile.h"

namespace recfuse::cli {

// A profile on one thread, with a request of each batch size, or {"skipped": reason}.
Json measureGain(const torch::jit::Module& original, const torch::jit::Module& rewritten,
                 const std::vector<Request>& samples, const ProfileOptions& options);

// From a report, with any such measurement under "profile".
void printSummary(const Json& result);

}  // namespace recfuse::cli
