// Counts the calls that the row programs of the process leave to torch, for recfuse::fallbacks().
#pragma once

#include <string_view>

namespace recfuse::rows {

void countInProcess(std::string_view reason);

}  // namespace recfuse::rows
