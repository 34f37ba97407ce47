// Sample requests, as people save them. Part of librecfuse_rewrite.so.
#pragma once

#include <filesystem>

#include "passes/optimize.h"

namespace recfuse {

// Reads a torch.save file that holds a list of argument tuples for the module's forward, or a lone
// tuple, dict or tensor, or a list of dicts. Raises recfuse::Error if they do not fit its
// signature.
RECFUSE_API std::vector<Request> loadRequests(const std::filesystem::path& path,
                                              const torch::jit::Module& module);

// The same for a value in memory.
RECFUSE_API std::vector<Request> toRequests(const c10::IValue& saved,
                                            const torch::jit::Module& module);

// The request in new containers of the types that the module's forward takes, with its defaults
// filled in. With `copyTo`, the tensors are copies on that device.
RECFUSE_API Request fitRequest(const Request& request, const torch::jit::Module& module,
                               std::optional<c10::Device> copyTo = std::nullopt);

}  // namespace recfuse
