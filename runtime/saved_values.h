// Reads what torch.save wrote, without Python.
#pragma once

#include <ATen/core/ivalue.h>

#include <filesystem>

namespace recfuse {

// Tensors come onto the CPU, any dict as a dict, and a named tuple as a tuple. Raises Error, whose
// message says what the file is or holds instead, but does not name it.
c10::IValue loadSavedValue(const std::filesystem::path& path);

}  // namespace recfuse
