// Counts the calls that a fused op leaves to torch. recfuse::fallbacks() returns the counts.
#pragma once

#include <string_view>

namespace recfuse {

void countFallback(std::string_view reason);

}  // namespace recfuse
