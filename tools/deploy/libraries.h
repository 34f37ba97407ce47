// Which libraries a process that knows nothing of recfuse must preload for a model.
#pragma once

#include <filesystem>
#include <vector>

#include "tools/inspect/json.h"

namespace recfuse {

// The values of LD_LIBRARY_PATH and LD_PRELOAD, by those names. The model must have been loaded
// into this process, with `opLibraries`.
Json environmentFor(const std::filesystem::path& model,
                    const std::vector<std::string>& opLibraries);

}  // namespace recfuse
