#pragma once

#include <optional>
#include <vector>

#include "tools/cli/memory_file.h"

namespace recfuse::cli {

// A torch.export archive as TorchScript. Only Python reads those, so the package does the work.
class LoweredModel {
 public:
  LoweredModel(const std::string& path, const std::vector<std::string>& opLibraries);

  std::filesystem::path model() const { return model_.path(); }
  // The archive's example, as a file of requests.
  std::optional<std::filesystem::path> example() const;

 private:
  MemoryFile model_;
  MemoryFile example_;
};

}  // namespace recfuse::cli
