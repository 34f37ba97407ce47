#include "ops/rows/fallbacks.h"

#include <c10/util/Synchronized.h>
#include <torch/library.h>

#include <map>

namespace recfuse::rows {
namespace {

using FallbackCounts = std::map<std::string, int64_t, std::less<>>;

c10::Synchronized<FallbackCounts>& fallbackCounts() {
  static c10::Synchronized<FallbackCounts> counts;
  return counts;
}

c10::Dict<std::string, int64_t> readFallbacks() {
  c10::Dict<std::string, int64_t> copy;
  fallbackCounts().withLock([&](const FallbackCounts& counts) {
    for (const auto& [reason, count] : counts) copy.insert(reason, count);
  });
  return copy;
}

}  // namespace

void countInProcess(std::string_view reason) {
  constexpr size_t kMostReasons = 1024;
  fallbackCounts().withLock([&](FallbackCounts& counts) {
    const auto found = counts.find(reason);
    ++(found != counts.end()
           ? found->second
           : counts[counts.size() < kMostReasons ? std::string(reason) : "other reasons"]);
  });
}

TORCH_LIBRARY_FRAGMENT(recfuse, library) {
  library.def(torch::schema("fallbacks() -> Dict(str, int)", c10::AliasAnalysisKind::CONSERVATIVE),
              readFallbacks);
}

}  // namespace recfuse::rows
