// What a guard checks, in words.
#pragma once

#include <functional>

#include "ops/request/request_plan.h"

namespace recfuse {

// A line for each part, and then one for each condition. That of part 0 is about the device. A line
// is empty if nothing is asked of its part.
std::vector<std::string> guardInWords(const RequestPlan& plan,
                                      const std::function<std::string(int64_t)>& argumentName,
                                      const std::function<bool(size_t part)>& isObject);

}  // namespace recfuse
