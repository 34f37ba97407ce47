#include "ops/request/guard_words.h"
#include "passes/module/guards.h"

namespace recfuse {

std::vector<std::string> describeGuard(const Assumptions::Guard& guard,
                                       const c10::FunctionSchema& schema) {
  std::vector<std::string> lines = guardInWords(
      guard.plan, [&](int64_t index) { return schema.arguments()[index + 1].name(); },
      [&](size_t part) {
        return withoutOptional(guard.partTypes[part])->kind() == c10::TypeKind::ClassType;
      });
  std::erase(lines, "");
  return lines;
}

}  // namespace recfuse
