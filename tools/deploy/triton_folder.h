// A model's folder in Triton's repository, which a running server may be watching.
#pragma once

#include <filesystem>

#include "runtime/model_file.h"
#include "tools/deploy/triton_config.h"

namespace recfuse {

// One more than the highest that is there.
int64_t nextVersionIn(const std::filesystem::path& folder);

struct Deployed {
  // What the wrapper does.
  std::vector<std::string> adaptations;
  std::vector<std::string> notes;
};

// Checks all before it writes, and the new version appears whole and last. Raises Error.
Deployed writeTritonFolder(const std::filesystem::path& folder, int64_t version,
                           const ModelFile& model, const std::vector<Request>& samples,
                           const TritonSettings& settings);

}  // namespace recfuse
